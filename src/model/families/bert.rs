//! BERT, as sentence-transformers uses it: an encoder that gives embeddings and no logits.

use serde_json::json;

use super::gpt2::{GELU, GPT2};
use super::{Family, Layout};
use crate::container::gguf::Value;
use crate::model::Role;

pub const BERT: Family = Family {
    name: "BERT",
    model_type: "bert",
    architecture: "bert",
    is_plain: false,
    stack: "encoder.layer",
    modules: &[&[
        (Role::Embedding, "embeddings.word_embeddings"),
        (Role::Positions, "embeddings.position_embeddings"),
        (Role::TokenTypes, "embeddings.token_type_embeddings"),
        (Role::EmbeddingNorm, "embeddings.LayerNorm"),
        (Role::Query, "attention.self.query"),
        (Role::Key, "attention.self.key"),
        (Role::Value, "attention.self.value"),
        (Role::AttentionOutput, "attention.output.dense"),
        (Role::AttentionSumNorm, "attention.output.LayerNorm"),
        (Role::Up, "intermediate.dense"),
        (Role::Down, "output.dense"),
        (Role::FfnSumNorm, "output.LayerNorm"),
    ]],
    layout: Layout::Plain,
    biases: &[Role::Query, Role::Key, Role::Value, Role::AttentionOutput, Role::Up, Role::Down],
    defaults: || json!({ "num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_epsilon": 1e-12 }),
    built_in: || json!({ "hidden_act": GELU, "position_embedding_type": "absolute", "is_decoder": false }),
    configure: |_, model| {
        model.set("attention.causal", Value::bool(false));
        Ok(())
    },
    ..GPT2
};
