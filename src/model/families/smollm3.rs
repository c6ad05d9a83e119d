//! SmolLM3: Llama with no RoPE in every fourth layer (NoPE).

use serde_json::json;

use super::llama::LLAMA;
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Biases, Family};
use crate::model::hyperparameters::Hyperparameters;
use crate::model::role::Role;
use crate::model::structure::LayerPattern;

const NOPE_PERIOD: usize = 4;

pub const SMOLLM3: Family = Family {
    name: "SmolLM3",
    model_type: "smollm3",
    architecture: "smollm3",
    layer_pattern: LayerPattern::Nope { period: NOPE_PERIOD },
    biases: Biases::ByConfig(&[Role::Query, Role::Key, Role::Value]),
    rope_types: &[],
    defaults: || {
        json!({
            "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "rope_theta": 2e6,
            "tie_word_embeddings": true, "no_rope_layer_interval": NOPE_PERIOD,
        })
    },
    configure: |config, model| {
        if config.is_on("use_sliding_window")? {
            model.ignored_window = config.get("sliding_window")?;
        }
        read_nope_layers(config, model)
    },
    ..LLAMA
};

fn read_nope_layers(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    // Despite its name, this list has 1 for a layer with RoPE and 0 for one without.
    let listed = config.get::<Vec<usize>>("no_rope_layers")?;
    let period: usize = config.need("no_rope_layer_interval")?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let has_no_entry = || format!("its no_rope_layers has no entry for layer {index}");
        layer.skips_rope = match &listed {
            Some(has_rope) => *has_rope.get(index).ok_or_else(has_no_entry)? == 0,
            None => (index + 1).is_multiple_of(period),
        };
    }
    let mut numbered = model.layers.iter().zip(1..);
    if numbered.any(|(layer, number)| layer.skips_rope != (number % NOPE_PERIOD == 0)) {
        let obstacle = "its no_rope_layers are not every fourth layer, which llama.cpp hard-codes";
        model.conversion_obstacles.push(obstacle.into());
    }
    Ok(())
}
