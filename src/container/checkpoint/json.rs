//! JSON as Python writes it, where a number may be `Infinity` or `NaN`.

use std::path::Path;

use regress::Regex;
use serde_json::{Map, Value};

use crate::container::impostor;
use crate::error::{Error, Result};
use crate::source::read_text;

/// The index of a model with a hundred thousand tensors has about ten megabytes.
const LARGEST: usize = 100 << 20;

/// In memory, each of these is a string that starts with a zero, which no real one does.
const NOT_FINITE: [&str; 3] = ["Infinity", "-Infinity", "NaN"];

pub fn read(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path, LARGEST)?;
    let words =
        Regex::new(r#""[^"\\]*(?:\\.[^"\\]*)*"|-?Infinity|NaN"#).expect("the pattern is valid");
    let text = words.replace_all_with(&text, |found| match &text[found.range()] {
        word if NOT_FINITE.contains(&word) => disguised(word),
        string => string.into(),
    });
    serde_json::from_str(&text).map_err(|error| match impostor(text.as_bytes()) {
        Some(problem) => Error::input(path, problem),
        None => Error::input(path, format!("it is not a JSON object: {error}")),
    })
}

pub fn to_text(document: &Value) -> String {
    NOT_FINITE
        .iter()
        .fold(format!("{document:#}\n"), |text, word| text.replace(&disguised(word), word))
}

fn disguised(word: &str) -> String {
    format!(r#""\u0000{word}""#)
}
