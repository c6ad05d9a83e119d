//! RoPE as a config.json gives it: `rope_theta` and `rope_scaling` on the hub's older models, and
//! one `rope_parameters` since transformers 5.

use std::f32::consts::TAU;

use super::checkpoint::Config;
use crate::container::Problem;
use crate::container::checkpoint::setting::{Object, setting_of};
use crate::model::{Hyperparameters, Pairs, Rope, RopeScaling};

/// The settings of YaRN that llama.cpp has built in. It works out those that have no value here.
const YARN_CONSTANTS: [(&str, Option<f64>); 5] = [
    ("beta_fast", Some(32.0)),
    ("beta_slow", Some(1.0)),
    ("attention_factor", None),
    ("mscale", None),
    ("mscale_all_dim", None),
];

pub fn from_config(
    config: &Config,
    &Hyperparameters { heads, context, .. }: &Hyperparameters,
) -> Result<Rope, Problem> {
    let none = Object::new();
    let parameters: &Object = config.get("rope_parameters")?.unwrap_or(&none);
    let scaling: Option<&Object> = config.get("rope_scaling")?;
    let scaling = scaling.filter(|it| !it.is_empty()).unwrap_or(parameters);
    if let Some((key, _)) = scaling.iter().find(|(_, value)| value.is_object()) {
        return Err(format!("RoPE settings of its own for {key}"));
    }
    let number = |key: &str| {
        let places = [setting_of(scaling, key), config.get(key), setting_of(parameters, key)];
        match places.into_iter().find_map(Result::transpose).transpose()? {
            Some(number) if number <= 0f64 => Err(format!("a {key} of {number}")),
            found => Ok(found),
        }
    };
    let needed = |key: &str| number(key)?.ok_or_else(|| format!("no {key} in its RoPE scaling"));
    let original_context = || number("original_max_position_embeddings");
    if number("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
        return Err("a partial_rotary_factor".into());
    }

    let base = number("rope_theta")?.unwrap_or(10_000.0);
    let mut rope = Rope::new(base, heads.len, heads, Pairs::Halves)?;
    rope.scaling = match setting_of(scaling, "rope_type")?.or(setting_of(scaling, "type")?) {
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear(needed("factor")?),
        Some("llama3") => {
            let (factor, original) =
                (needed("factor")?, needed("original_max_position_embeddings")?);
            let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
            llama3(&rope, [factor, original, low, high].map(|it| it as f32))
        }
        Some("yarn") => {
            for (key, usual) in YARN_CONSTANTS {
                if number(key)?.is_some_and(|it| Some(it) != usual) {
                    return Err(format!("a {key} of its own for YaRN"));
                }
            }
            if setting_of(scaling, "truncate")? == Some(false) {
                return Err("YaRN that does not truncate".into());
            }
            let original_context = original_context()?.map_or(context, |it| it as usize);
            RopeScaling::Yarn { factor: needed("factor")?, original_context }
        }
        Some(other) => return Err(format!("the RoPE scaling '{other}'")),
    };
    Ok(rope)
}

/// A pair that turns `high` times or more within the original context keeps its frequency, one that
/// turns `low` times or fewer is slowed by `factor`, and those in between get a blend.
fn llama3(rope: &Rope, [factor, original_context, low, high]: [f32; 4]) -> RopeScaling {
    let divisor = |frequency: f32| match original_context * frequency / TAU {
        turns if turns >= high => 1.0,
        turns if turns <= low => factor,
        turns => {
            let kept = (turns - low) / (high - low);
            1.0 / ((1.0 - kept) / factor + kept)
        }
    };
    RopeScaling::PerPair(rope.frequencies().map(divisor).collect())
}
