//! JSON as Python writes it, with each number kept as it was spelt.
//!
//! serde_json refuses `NaN`, `Infinity` and `1e999`, rounds long integers, and may change the last
//! digit of a float. Its Cargo features that fix some of this would affect every crate of a
//! program. So in a [`Value`] from here, any number but a plain 64-bit integer is a string: NUL and
//! then its spelling. A real string that starts with NUL gets a second one.

use std::path::Path;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};

use crate::container::explain_non_model;
use crate::error::{Error, Result};
use crate::io::read_text;

/// The index of a model with 100,000 tensors takes about 10 MB.
const LARGEST: usize = 100 << 20;

/// The only way that JSON can start a string with NUL.
const ZERO_FIRST: &str = r#""\u0000"#;

pub fn read(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path, LARGEST)?;
    parse(&text).map_err(|error| match explain_non_model(text.as_bytes()) {
        Some(problem) => Error::input(path, problem),
        None => Error::input(path, format!("it is not a JSON object: {error}")),
    })
}

pub fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    // Check the syntax on a copy of the same length, so that errors report the right column.
    let blank =
        |token: &str| keeps_spelling(token).then(|| format!("0{}", " ".repeat(token.len() - 1)));
    serde_json::from_str::<IgnoredAny>(&replace_tokens(text, blank))?;
    serde_json::from_str(&replace_tokens(text, |token| match token.strip_prefix(ZERO_FIRST) {
        Some(rest) => Some(format!(r"{ZERO_FIRST}\u0000{rest}")),
        None => keeps_spelling(token).then(|| format!("{ZERO_FIRST}{token}\"")),
    }))
}

pub fn to_text(document: &Value) -> String {
    restore(&format!("{document:#}\n"))
}

pub fn to_line(value: &Value) -> String {
    restore(&value.to_string())
}

/// The nearest f64, if this is a number.
pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.strip_prefix('\0')?.parse().ok())
}

pub fn text(value: &Value) -> Option<&str> {
    let text = value.as_str()?;
    text.strip_prefix('\0').map_or(Some(text), |rest| rest.starts_with('\0').then_some(rest))
}

/// Converts to ordinary JSON numbers, for a report. NaN and infinities become strings.
pub fn to_standard(object: &Map<String, Value>) -> Map<String, Value> {
    fn unmarked(text: &str) -> String {
        text.strip_prefix('\0').unwrap_or(text).into()
    }
    fn convert(value: &Value) -> Value {
        match (value, number(value)) {
            (Value::String(_), Some(number)) if number.is_finite() => number.into(),
            (Value::String(text), _) => unmarked(text).into(),
            (Value::Array(items), _) => items.iter().map(convert).collect(),
            (Value::Object(object), _) => to_standard(object).into(),
            _ => value.clone(),
        }
    }
    object.iter().map(|(key, value)| (unmarked(key), convert(value))).collect()
}

/// Whether this is a number that serde_json might not write back as it is.
fn keeps_spelling(token: &str) -> bool {
    let is_plain =
        || token != "-0" && (token.parse::<u64>().is_ok() || token.parse::<i64>().is_ok());
    let is_number = || {
        token.starts_with(|it: char| it == '-' || it.is_ascii_digit())
            && serde_json::from_str::<IgnoredAny>(token).is_ok()
    };
    matches!(token, "NaN" | "Infinity" | "-Infinity") || (is_number() && !is_plain())
}

/// Undoes what [`parse`] did to numbers and strings.
fn restore(text: &str) -> String {
    replace_tokens(text, |token| {
        let rest = token.strip_prefix(ZERO_FIRST)?;
        Some(match rest.strip_suffix('"').filter(|it| keeps_spelling(it)) {
            Some(number) => number.into(),
            None => format!("{ZERO_FIRST}{}", rest.strip_prefix(r"\u0000")?),
        })
    })
}

/// Calls `replacement` on each quoted string and each bare word or number, in linear time.
fn replace_tokens(text: &str, replacement: impl Fn(&str) -> Option<String>) -> String {
    let is_in_word = |it: char| it.is_ascii_alphanumeric() || matches!(it, '+' | '-' | '.');
    let (mut result, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(start) = rest.find(|it| it == '"' || is_in_word(it)) {
        result += &rest[..start];
        rest = &rest[start..];
        let len =
            if rest.starts_with('"') { string_len(rest) } else { rest.find(|it| !is_in_word(it)) };
        let token;
        (token, rest) = rest.split_at(len.unwrap_or(rest.len()));
        result += replacement(token).as_deref().unwrap_or(token);
    }
    result + rest
}

/// The length of the quoted string at the start of `text`. None if it is never closed.
fn string_len(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate().skip(1);
    loop {
        match bytes.next()? {
            (index, b'"') => return Some(index + 1),
            (_, b'\\') => _ = bytes.next(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NUMBER: &str =
        r"NaN|-?Infinity|-?(0|[1-9][0-9]{0,25})(\.[0-9]{1,25})?([eE][+-]?[0-9]{1,4})?";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn numbers_keep_their_spelling_and_strings_that_resemble_them_stay_strings(
            spelling in NUMBER,
            start in r#"\x00{0,3}["\\é]{0,2}"#,
        ) {
            let string = format!("{start}{spelling}");
            let quoted = Value::from(&*string).to_string();
            let line = format!("{{{quoted}:[{spelling},{quoted}]}}");
            let document: Value = parse(&line).unwrap();
            prop_assert_eq!(to_line(&document), line);

            let items = document.as_object().unwrap().values().next().unwrap();
            let expected = spelling.parse::<f64>().unwrap().to_bits();
            prop_assert_eq!(number(&items[0]).map(f64::to_bits), Some(expected));
            prop_assert_eq!((text(&items[0]), number(&items[1])), (None, None));
            prop_assert_eq!(text(&items[1]), Some(&*string));
        }
    }

    #[test]
    fn what_python_refuses_is_refused() {
        for word in
            ["1.", ".5", "+1", "01.5", "1e", "-NaN", "nan", "Infinity1", "1.5.5", "{1.5: 2}"]
        {
            assert!(parse::<Value>(&format!("[{word}]")).is_err(), "{word}");
        }
    }

    #[test]
    fn an_error_has_its_true_column() {
        let text = "[1.5, NaN, 1e999 x]";
        assert_eq!(parse::<Value>(text).unwrap_err().column(), text.find('x').unwrap() + 1);
    }
}
