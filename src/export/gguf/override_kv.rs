//! A metadata key that the user sets, in llama-quantize's syntax: `KEY=TYPE:VALUE`.

use crate::container::gguf::Value;
use crate::error::terms::OVERRIDE_KV;
use crate::error::{Error, Result};

pub fn parse(argument: &str) -> Result<(&str, Value)> {
    let mistake = |problem: &str| Error::Usage(format!("{OVERRIDE_KV} '{argument}' {problem}"));
    let parts = argument.split_once('=').and_then(|(key, rest)| Some((key, rest.split_once(':')?)));
    let (key, (kind, text)) =
        parts.filter(|(key, _)| !key.is_empty()).ok_or_else(|| mistake("is not KEY=TYPE:VALUE"))?;
    if key == "general.alignment" || key.starts_with("split.") {
        return Err(mistake("would change the layout of the file"));
    }
    let value = match &*kind.to_lowercase() {
        // llama-quantize stores every integer override as this one type, whatever type the key had.
        "int" => text
            .parse::<i64>()
            .ok()
            .and_then(|it| it.unsigned_abs().try_into().ok())
            .map(Value::u32),
        "float" => text.parse::<f64>().ok().map(|it| Value::f32(it as f32)),
        "bool" => text.to_lowercase().parse().ok().map(Value::bool),
        "str" => Some(Value::string(text.as_bytes())),
        _ => return Err(mistake("has a TYPE other than int, float, bool and str")),
    };
    let misfit = || mistake(&format!("has a value that does not fit the type {kind}"));
    Ok((key, value.ok_or_else(misfit)?))
}
