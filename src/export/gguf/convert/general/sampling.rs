//! The publisher's sampling settings, which llama.cpp takes as its defaults.

use std::path::Path;

use crate::container::checkpoint::json::{self, Json};
use crate::container::gguf::Value;
use crate::error::Result;

pub const FILE: &str = "generation_config.json";

/// A key under `general.sampling`.
struct Sampler {
    key: &'static str,
    /// The setting's names in generation_config.json. The first one that the file has is used.
    names: &'static [&'static str],
    /// Gives None for a value that llama.cpp could not use.
    convert: fn(&Json) -> Option<Value>,
}

const SAMPLERS: [Sampler; 12] = [
    Sampler { key: "sequence", names: &["sequence"], convert: text },
    Sampler { key: "top_k", names: &["top_k"], convert: integer },
    Sampler { key: "top_p", names: &["top_p"], convert: real },
    Sampler { key: "min_p", names: &["min_p"], convert: real },
    Sampler { key: "xtc_probability", names: &["xtc_probability"], convert: real },
    Sampler { key: "xtc_threshold", names: &["xtc_threshold"], convert: real },
    Sampler { key: "temp", names: &["temperature"], convert: real },
    Sampler { key: "penalty_last_n", names: &["penalty_last_n"], convert: integer },
    Sampler {
        key: "penalty_repeat",
        names: &["penalty_repeat", "repetition_penalty"],
        convert: positive,
    },
    Sampler { key: "mirostat", names: &["mirostat"], convert: mirostat },
    Sampler { key: "mirostat_tau", names: &["mirostat_tau"], convert: real },
    Sampler { key: "mirostat_eta", names: &["mirostat_eta"], convert: real },
];

/// A setting that llama.cpp could not use is left out with a warning.
pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<(&'static str, Value)>> {
    let config = json::read(path)?;
    let mut settings = Vec::new();
    for Sampler { key, names, convert } in SAMPLERS {
        let mut present = names.iter().filter_map(|&name| config.get_key_value(name));
        let Some((name, value)) = present.find(|(_, value)| !value.is_null()) else { continue };
        match convert(value) {
            Some(value) => settings.push((key, value)),
            None => warnings.push(format!(
                "{}: llama.cpp cannot use its {name}, so the metadata leaves that out",
                path.display()
            )),
        }
    }
    Ok(settings)
}

fn text(value: &Json) -> Option<Value> {
    value.as_str().map(Value::text)
}

fn integer(value: &Json) -> Option<Value> {
    let number = value.as_f64()?;
    (f64::from(number as i32) == number).then(|| Value::i32(number as i32))
}

fn real(value: &Json) -> Option<Value> {
    Some(value.as_f64()? as f32).filter(|number| number.is_finite()).map(Value::f32)
}

/// Accepts only a positive number, since llama.cpp divides by this setting.
fn positive(value: &Json) -> Option<Value> {
    if value.as_f64()? > 0.0 { real(value) } else { None }
}

/// Accepts only the versions of Mirostat that llama.cpp has, since it aborts on any other.
fn mirostat(value: &Json) -> Option<Value> {
    if (0.0..=2.0).contains(&value.as_f64()?) { integer(value) } else { None }
}
