//! Cohere's Command R, Command R+ and Aya. Attention and the FFN run in parallel on one LayerNorm.

use serde_json::json;

use super::common::{ATTENTION, DECODER, INPUT_NORM, MLP, OUTER, QK_NORMS};
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Family, LmHead};
use crate::model::hyperparameters::Hyperparameters;
use crate::model::structure::{ForwardScaling, LogitScale, Norm, NormPlacement, Positions, QkNorm};

/// llama.cpp assumes that a model with at least this many layers is Command R+, the only Cohere
/// model with QK norms.
const PLUS_LAYERS: usize = 64;

pub const COHERE: Family = Family {
    name: "Cohere",
    model_type: "cohere",
    architecture: "command-r",
    norm: Norm::LayerWithoutBias,
    norm_placement: NormPlacement::Parallel,
    positions: Positions::INTERLEAVED_ROPE,
    qk_norm: QkNorm::PerHeadWithOwnGains { min_layers: PLUS_LAYERS },
    scaling: ForwardScaling { logits: LogitScale::StatedFactor, ..ForwardScaling::USUAL },
    modules: &[OUTER, INPUT_NORM, ATTENTION, QK_NORMS, MLP],
    lm_head: LmHead::Tied,
    allows_any_head_dim: false,
    epsilon_key: "layer_norm_eps",
    defaults: || {
        json!({
            "num_hidden_layers": 40, "num_attention_heads": 64, "max_position_embeddings": 8192,
            "layer_norm_eps": 1e-5, "rope_theta": 500_000, "logit_scale": 0.0625,
            "tie_word_embeddings": true,
        })
    },
    configure,
    ..DECODER
};

fn configure(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.scales.logits = Some(config.scale("logit_scale")?);
    // Command R states its whole context only here, and llama.cpp's converter prefers this key too.
    if let Some(context) = config.get("model_max_length")? {
        model.context = context;
    }
    let layers = model.layers.len();
    let has_qk_norm = config.is_on("use_qk_norm")?;
    model.use_qk_norm = Some(has_qk_norm);
    if has_qk_norm != (layers >= PLUS_LAYERS) {
        model.conversion_obstacles.push(format!(
            "its use_qk_norm is {has_qk_norm} with {layers} layers, and llama.cpp normalizes Q and K exactly when there are {PLUS_LAYERS} or more"
        ));
    }
    Ok(())
}
