//! JSON as Python writes it, with each number kept as it was spelt.
//!
//! serde_json refuses `NaN`, `Infinity` and `1e999`, rounds long integers, and may change the last
//! digit of a float. Its Cargo features that fix some of this would affect every crate of a
//! program. So a checkpoint's files are read into [`Json`], and serde_json never sees their numbers.

mod value;

use std::path::Path;

use serde::de::IgnoredAny;

use crate::container::explain_non_model;
use crate::error::{Error, Result};
use crate::io::read_text;
use value::JsonNumber;
pub use value::{Json, Object};

/// The index of a model with 100,000 tensors takes about 10 MB.
const LARGEST: usize = 100 << 20;

/// A file that holds one object.
pub fn read(path: &Path) -> Result<Object> {
    let text = read_text(path, LARGEST)?;
    let problem = match parse(&text) {
        Ok(Json::Object(object)) => return Ok(object),
        Ok(_) => "it is not a JSON object".into(),
        Err(error) => match explain_non_model(text.as_bytes()) {
            Some(problem) => problem.into(),
            None => format!("it is not a JSON object: {error}"),
        },
    };
    Err(Error::input(path, problem))
}

pub fn parse(text: &str) -> serde_json::Result<Json> {
    // The syntax is checked on a copy of the same length, so that an error has its true column.
    let blanked = replace_numbers(text, |_, len| format!("0{}", " ".repeat(len - 1)));
    serde_json::from_str::<IgnoredAny>(&blanked)?;

    // Then each number's place holds its index in a list of spellings.
    let mut numbers = Vec::new();
    let indexed = replace_numbers(text, |number, _| {
        numbers.push(number);
        (numbers.len() - 1).to_string()
    });
    let look_up = |index: serde_json::Number| {
        let index = index.as_u64().expect("every number has been replaced by an index");
        numbers[index as usize].clone()
    };
    Ok(Json::from_standard(serde_json::from_str(&indexed)?, &look_up))
}

/// Makes standard JSON of Python's. pandas writes an empty cell as NaN, so that becomes null.
pub fn with_nulls_for_nan(text: &str) -> String {
    replace_numbers(text, |number, _| number.standard_spelling().into())
}

/// The whole text of a file.
pub fn to_text(document: &Json) -> String {
    format!("{document:#}\n")
}

/// Standard JSON, for a report. NaN and the infinities become strings.
pub fn to_standard(object: &Object) -> serde_json::Map<String, serde_json::Value> {
    object.iter().map(|(key, value)| (key.clone(), value.to_standard())).collect()
}

/// `replacement` gets each number outside a string, and the length of its spelling. This takes linear
/// time, whatever the text.
fn replace_numbers(text: &str, mut replacement: impl FnMut(JsonNumber, usize) -> String) -> String {
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || "+-.".contains(letter);
    let mut result = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(start) = rest.find(|letter| letter == '"' || is_in_word(letter)) {
        result += &rest[..start];
        rest = &rest[start..];
        let len = if rest.starts_with('"') {
            string_len(rest)
        } else {
            rest.find(|letter| !is_in_word(letter))
        };
        let (token, after) = rest.split_at(len.unwrap_or(rest.len()));
        match JsonNumber::parse(token) {
            Some(number) => result += &replacement(number, token.len()),
            None => result += token,
        }
        rest = after;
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
    use serde_json::json;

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
            let quoted = json!(string).to_string();
            let line = format!("{{{quoted}:[{spelling},{quoted}]}}");
            let document = parse(&line).unwrap();
            prop_assert_eq!(document.to_string(), line);

            let items = &document[&*string];
            let expected = spelling.parse::<f64>().unwrap().to_bits();
            prop_assert_eq!(items[0].as_f64().map(f64::to_bits), Some(expected));
            prop_assert_eq!((items[0].as_str(), items[1].as_f64()), (None, None));
            prop_assert_eq!(items[1].as_str(), Some(&*string));
        }
    }

    #[test]
    fn standard_json_is_written_as_serde_json_writes_it() {
        let standard = json!({ "b": [1, -2, 0.5, [], {}, [null]], "a\n": { "é\"": true } });
        let document = parse(&standard.to_string()).unwrap();
        assert_eq!(document.to_string(), standard.to_string());
        assert_eq!(to_text(&document), format!("{standard:#}\n"));
        assert_eq!(document.to_standard(), standard);
        assert_eq!(document, Json::from(standard));
    }

    #[test]
    fn what_python_refuses_is_refused() {
        for word in
            ["1.", ".5", "+1", "01.5", "1e", "-NaN", "nan", "Infinity1", "1.5.5", "{1.5: 2}"]
        {
            assert!(parse(&format!("[{word}]")).is_err(), "{word}");
        }
    }

    #[test]
    fn an_error_has_its_true_column() {
        let text = "[1.5, NaN, 1e999 x]";
        assert_eq!(parse(text).unwrap_err().column(), text.find('x').unwrap() + 1);
    }
}
