//! Mamba-2's `time_step_limit`: the range to which transformers clamps each token's Δ.

use crate::container::Problem;
use crate::container::checkpoint::json::Json;
use crate::container::checkpoint::setting::Setting;
use crate::model::config::Config;

/// No Δ comes near this, so an upper bound above it is only a stand-in for infinity.
const OUT_OF_REACH: f64 = 1e4;

/// One end of the range, which unlike other settings may be infinite.
struct Bound(f64);

impl Setting<'_> for Bound {
    const KIND: &'static str = "a number";

    /// Python writes `Infinity`. transformers 5 wraps that, to keep its files standard JSON.
    fn from_json(value: &Json) -> Option<Self> {
        let is_wrapped_infinity = value.get("__float__").is_some_and(|word| *word == "Infinity");
        if is_wrapped_infinity { Some(Self(f64::INFINITY)) } else { value.as_f64().map(Self) }
    }
}

/// Refuses a range that would clamp Δ, since llama.cpp never does.
pub fn check_time_step_limit(config: &Config) -> Result<(), Problem> {
    match config.get::<Vec<Bound>>("time_step_limit")?.as_deref() {
        None => Ok(()),
        Some(&[Bound(least), Bound(most)]) if least <= 0.0 && most >= OUT_OF_REACH => Ok(()),
        Some(_) => {
            Err("its time_step_limit is not [0, Infinity], and llama.cpp has no limit".into())
        }
    }
}
