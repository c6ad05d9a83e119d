//! nomic-embed-text v1 and v1.5 (Nussbaum et al., 2024): BERT with RoPE, SwiGLU and no biases.

use serde_json::json;

use super::bert::BERT;
use super::common;
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::hyperparameters::Hyperparameters;
use crate::model::role::Role;
use crate::model::structure::{Classifier, Ffn, Positions};

const NAMES: ModuleNames = &[
    (Role::Embedding, "embeddings.word_embeddings"),
    (Role::TokenTypes, "embeddings.token_type_embeddings"),
    (Role::EmbeddingNorm, "emb_ln"),
    (Role::Qkv, "attn.Wqkv"),
    (Role::AttentionOutput, "attn.out_proj"),
    (Role::AttentionSumNorm, "norm1"),
    (Role::Up, "mlp.fc11"),
    (Role::Gate, "mlp.fc12"),
    (Role::Down, "mlp.fc2"),
    (Role::FfnSumNorm, "norm2"),
];

const TRAINED_CONTEXT: usize = 2048;

pub const NOMIC_BERT: Family = Family {
    name: "Nomic BERT",
    model_type: "nomic_bert",
    architecture: "nomic-bert",
    positions: Positions::NEOX_ROPE,
    ffn: Ffn::SwiGlu,
    classifier: Classifier::None,
    stack: "encoder.layers",
    modules: &[NAMES],
    biases: Biases::NONE,
    defaults: || {
        let own = json!({ "max_position_embeddings": TRAINED_CONTEXT, "rope_theta": 1000 });
        common::merged((BERT.defaults)(), own)
    },
    // Most of these are switches of Nomic's own code, which published configs still have.
    built_in: || {
        json!({
            "moe_every_n_layers": 0, "hidden_act": ["silu", "swiglu"], "causal": false,
            "prenorm": false, "parallel_block": false, "use_rms_norm": false,
            "partial_rotary_factor": 1, "rotary_emb_fraction": 1, "rotary_emb_interleaved": false,
            "rotary_emb_scale_base": null,
        })
    },
    configure: cut_context,
    ..BERT
};

/// Nomic's own configs have an `n_positions` of 8,192, which the model reaches only by dynamic NTK
/// scaling. llama.cpp has none, so the context is the one that the model was trained for.
fn cut_context(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    if config.get::<usize>("n_positions")?.is_some() {
        let trained = config.get("max_trained_positions")?.unwrap_or(TRAINED_CONTEXT);
        model.context = model.context.min(trained);
    }
    Ok(())
}
