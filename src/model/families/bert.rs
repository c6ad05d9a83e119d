//! BERT, as sentence-transformers uses it: an encoder that gives embeddings and no logits.

use serde_json::json;

use super::common::{DECODER, GELU};
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{AttentionKind, AttentionMask, Ffn, Norm, NormPlacement, Positions};

const NAMES: ModuleNames = &[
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
];

pub const BERT: Family = Family {
    name: "BERT",
    model_type: "bert",
    architecture: "bert",
    norm: Norm::Layer,
    norm_placement: NormPlacement::AfterResidual,
    positions: Positions::Learned,
    mask: AttentionMask::Bidirectional,
    attention: AttentionKind::MultiHead,
    ffn: Ffn::Gelu,
    stack: "encoder.layer",
    modules: &[NAMES],
    biases: Biases::Required(&[
        Role::Query,
        Role::Key,
        Role::Value,
        Role::AttentionOutput,
        Role::Up,
        Role::Down,
    ]),
    epsilon_key: "layer_norm_eps",
    defaults: || json!({ "num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_eps": 1e-12 }),
    built_in: || json!({ "hidden_act": GELU, "position_embedding_type": "absolute", "is_decoder": false }),
    ..DECODER
};
