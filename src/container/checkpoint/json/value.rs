//! A JSON value whose numbers keep their spelling.

use std::fmt::{self, Display, Formatter, Write};
use std::hash::RandomState;
use std::ops::Index;

use indexmap::IndexMap;

/// As `serde_json::Value`, but for its [`JsonNumber`]s.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Json {
    #[default]
    Null,
    Bool(bool),
    Number(JsonNumber),
    String(String),
    Array(Vec<Json>),
    Object(Object),
}

/// In the order of the file.
pub type Object = IndexMap<String, Json, RandomState>;

/// A number as its file spells it, which may also be Python's `NaN`, `Infinity` or `-Infinity`.
/// Two numbers are equal if they are spelt alike.
#[derive(Clone, Debug, PartialEq)]
pub struct JsonNumber(Box<str>);

impl JsonNumber {
    /// None unless Python's `json` would read the word as a number.
    pub fn parse(word: &str) -> Option<Self> {
        let is_standard = word.starts_with(|first: char| first == '-' || first.is_ascii_digit())
            && serde_json::from_str::<serde::de::IgnoredAny>(word).is_ok();
        let is_pythons = matches!(word, "NaN" | "Infinity" | "-Infinity");
        (is_standard || is_pythons).then(|| Self(word.into()))
    }

    /// Its spelling, or `null` for NaN and the infinities.
    pub fn standard_spelling(&self) -> &str {
        if self.0.ends_with(|last: char| last.is_ascii_digit()) { &self.0 } else { "null" }
    }

    /// The nearest standard number. NaN and the infinities become strings.
    fn to_standard(&self) -> serde_json::Value {
        if let Ok(integer) = self.0.parse::<u64>() {
            return integer.into();
        }
        // An i64 would lose the sign of -0.
        if let Ok(negative @ ..0) = self.0.parse::<i64>() {
            return negative.into();
        }
        match self.0.parse::<f64>() {
            Ok(float) if float.is_finite() => float.into(),
            _ => (*self.0).into(),
        }
    }
}

impl Json {
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn is_array(&self) -> bool {
        matches!(self, Self::Array(_))
    }

    pub fn is_object(&self) -> bool {
        matches!(self, Self::Object(_))
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(flag) = self { Some(*flag) } else { None }
    }

    /// The nearest f64, which may be NaN or infinite.
    pub fn as_f64(&self) -> Option<f64> {
        if let Self::Number(number) = self { number.0.parse().ok() } else { None }
    }

    /// None for a number that is spelt as a float, such as `4096.0`.
    pub fn as_u64(&self) -> Option<u64> {
        if let Self::Number(number) = self { number.0.parse().ok() } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    pub fn as_array(&self) -> Option<&Vec<Self>> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }

    pub fn as_object(&self) -> Option<&Object> {
        if let Self::Object(object) = self { Some(object) } else { None }
    }

    /// None if this is no object, or lacks the key.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.as_object()?.get(key)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        if let Self::Object(object) = self { object.get_mut(key) } else { None }
    }

    /// Standard JSON, for a report.
    pub fn to_standard(&self) -> serde_json::Value {
        match self {
            Self::Null => serde_json::Value::Null,
            Self::Bool(flag) => (*flag).into(),
            Self::Number(number) => number.to_standard(),
            Self::String(text) => text.as_str().into(),
            Self::Array(items) => items.iter().map(Self::to_standard).collect(),
            Self::Object(object) => {
                object.iter().map(|(key, value)| (key.as_str(), value.to_standard())).collect()
            }
        }
    }

    /// Converts a standard value. `number` gives the spelling of each of its numbers.
    pub(super) fn from_standard(
        value: serde_json::Value,
        number: &impl Fn(serde_json::Number) -> JsonNumber,
    ) -> Self {
        use serde_json::Value;
        let convert = |value| Self::from_standard(value, number);
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(flag),
            Value::Number(standard) => Self::Number(number(standard)),
            Value::String(text) => Self::String(text),
            Value::Array(items) => Self::Array(items.into_iter().map(convert).collect()),
            Value::Object(object) => {
                Self::Object(object.into_iter().map(|(key, value)| (key, convert(value))).collect())
            }
        }
    }

    /// `depth` is how many arrays and objects it is in.
    fn write(&self, output: &mut Formatter, depth: usize) -> fmt::Result {
        match self {
            Self::Null => output.write_str("null"),
            Self::Bool(flag) => write!(output, "{flag}"),
            Self::Number(number) => output.write_str(&number.0),
            Self::String(text) => write_string(output, text),
            Self::Array(items) => {
                output.write_char('[')?;
                write_members(output, depth, items.iter().map(|item| (None, item)))?;
                output.write_char(']')
            }
            Self::Object(object) => {
                output.write_char('{')?;
                let members = object.iter().map(|(key, value)| (Some(key.as_str()), value));
                write_members(output, depth, members)?;
                output.write_char('}')
            }
        }
    }
}

/// The items of an array, which have no keys, or the entries of an object.
fn write_members<'a>(
    output: &mut Formatter,
    depth: usize,
    members: impl Iterator<Item = (Option<&'a str>, &'a Json)>,
) -> fmt::Result {
    let mut is_empty = true;
    for (key, value) in members {
        if !is_empty {
            output.write_char(',')?;
        }
        is_empty = false;
        start_line(output, depth + 1)?;
        if let Some(key) = key {
            write_string(output, key)?;
            output.write_str(if output.alternate() { ": " } else { ":" })?;
        }
        value.write(output, depth + 1)?;
    }
    if is_empty { Ok(()) } else { start_line(output, depth) }
}

fn start_line(output: &mut Formatter, depth: usize) -> fmt::Result {
    if output.alternate() { write!(output, "\n{}", "  ".repeat(depth)) } else { Ok(()) }
}

fn write_string(output: &mut Formatter, text: &str) -> fmt::Result {
    write!(output, "{}", serde_json::Value::from(text))
}

/// On one line, or with `{:#}` indented as transformers indents a config.
impl Display for Json {
    fn fmt(&self, output: &mut Formatter) -> fmt::Result {
        self.write(output, 0)
    }
}

/// Null if this is no object, or lacks the key.
impl Index<&str> for Json {
    type Output = Self;

    fn index(&self, key: &str) -> &Self {
        self.get(key).unwrap_or(&Self::Null)
    }
}

/// Null if this is no array, or a shorter one.
impl Index<usize> for Json {
    type Output = Self;

    fn index(&self, index: usize) -> &Self {
        self.as_array().and_then(|items| items.get(index)).unwrap_or(&Self::Null)
    }
}

impl From<serde_json::Value> for Json {
    fn from(value: serde_json::Value) -> Self {
        Self::from_standard(value, &|number| JsonNumber(number.to_string().into()))
    }
}

impl From<bool> for Json {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<u64> for Json {
    fn from(integer: u64) -> Self {
        Self::Number(JsonNumber(integer.to_string().into()))
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<String> for Json {
    fn from(text: String) -> Self {
        Self::String(text)
    }
}

impl From<Object> for Json {
    fn from(object: Object) -> Self {
        Self::Object(object)
    }
}

impl PartialEq<str> for Json {
    fn eq(&self, text: &str) -> bool {
        self.as_str() == Some(text)
    }
}

impl PartialEq<&str> for Json {
    fn eq(&self, text: &&str) -> bool {
        self == *text
    }
}

impl PartialEq<bool> for Json {
    fn eq(&self, flag: &bool) -> bool {
        self.as_bool() == Some(*flag)
    }
}
