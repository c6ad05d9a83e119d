//! BERT, RoBERTa and XLM-RoBERTa, which GGUF stores as one architecture. They are encoders, and
//! give embeddings or a classifier's scores, but no logits.

use serde_json::json;

use super::common::{self, DECODER, GELU};
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{
    AttentionKind, AttentionMask, Classifier, Ffn, Norm, NormPlacement, Positions,
};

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

const POOLER_AND_CLASSIFIER: ModuleNames =
    &[(Role::ClassifierDense, "pooler.dense"), (Role::ClassifierOutput, "classifier")];

const ROBERTA_CLASSIFIER: ModuleNames =
    &[(Role::ClassifierDense, "classifier.dense"), (Role::ClassifierOutput, "classifier.out_proj")];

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
    classifier: Classifier::TanhOfFirst,
    stack: "encoder.layer",
    modules: &[NAMES, POOLER_AND_CLASSIFIER],
    biases: Biases::Required(&[
        Role::Query,
        Role::Key,
        Role::Value,
        Role::AttentionOutput,
        Role::Up,
        Role::Down,
        Role::ClassifierDense,
        Role::ClassifierOutput,
    ]),
    epsilon_key: "layer_norm_eps",
    defaults: || json!({ "num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_eps": 1e-12 }),
    built_in: || json!({ "hidden_act": GELU, "position_embedding_type": "absolute", "is_decoder": false }),
    ..DECODER
};

pub const ROBERTA: Family = Family {
    name: "RoBERTa",
    model_type: "roberta",
    modules: &[NAMES, ROBERTA_CLASSIFIER],
    defaults: || common::merged((BERT.defaults)(), json!({ "pad_token_id": 1 })),
    configure: |config, model| {
        model.unused_positions = config.need::<usize>("pad_token_id")?.saturating_add(1);
        Ok(())
    },
    ..BERT
};

pub const XLM_ROBERTA: Family =
    Family { name: "XLM-RoBERTa", model_type: "xlm-roberta", ..ROBERTA };
