//! The publisher's sampling settings, which llama.cpp takes as its defaults.

use std::path::Path;

use crate::container::checkpoint::json;
use crate::container::gguf::Value;
use crate::error::Result;

pub const FILE: &str = "generation_config.json";

type Convert = fn(&serde_json::Value) -> Option<Value>;

/// The key under `general.sampling`, its names in the file, and its type.
const KEYS: [(&str, &[&str], Convert); 12] = [
    ("sequence", &["sequence"], text),
    ("top_k", &["top_k"], integer),
    ("top_p", &["top_p"], real),
    ("min_p", &["min_p"], real),
    ("xtc_probability", &["xtc_probability"], real),
    ("xtc_threshold", &["xtc_threshold"], real),
    ("temp", &["temperature"], real),
    ("penalty_last_n", &["penalty_last_n"], integer),
    ("penalty_repeat", &["penalty_repeat", "repetition_penalty"], positive),
    ("mirostat", &["mirostat"], mirostat),
    ("mirostat_tau", &["mirostat_tau"], real),
    ("mirostat_eta", &["mirostat_eta"], real),
];

/// A setting that llama.cpp could not use is left out with a warning.
pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<(&'static str, Value)>> {
    let (config, mut settings) = (json::read(path)?, Vec::new());
    for (key, names, convert) in KEYS {
        let mut present = names.iter().filter_map(|&name| config.get_key_value(name));
        if let Some((name, value)) = present.find(|(_, value)| !value.is_null()) {
            match convert(value) {
                Some(value) => settings.push((key, value)),
                None => warnings.push(format!(
                    "{}: llama.cpp cannot use its {name}, so the metadata leaves that out",
                    path.display()
                )),
            }
        }
    }
    Ok(settings)
}

fn text(value: &serde_json::Value) -> Option<Value> {
    json::text(value).map(Value::text)
}

fn integer(value: &serde_json::Value) -> Option<Value> {
    let number = json::number(value)?;
    (f64::from(number as i32) == number).then(|| Value::i32(number as i32))
}

fn real(value: &serde_json::Value) -> Option<Value> {
    Some(json::number(value)? as f32).filter(|number| number.is_finite()).map(Value::f32)
}

/// llama.cpp divides by it.
fn positive(value: &serde_json::Value) -> Option<Value> {
    if json::number(value)? > 0.0 { real(value) } else { None }
}

/// llama.cpp aborts on any other version.
fn mirostat(value: &serde_json::Value) -> Option<Value> {
    if (0.0..=2.0).contains(&json::number(value)?) { integer(value) } else { None }
}
