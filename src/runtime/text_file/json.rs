//! Finds the records in the start of a JSONL file or of a JSON array, one at a time.

use std::path::Path;

use serde_json::{Deserializer, Value};

use super::chat::is_message;

const EXTENSIONS: [&str; 3] = ["json", "jsonl", "ndjson"];
/// A file without a JSON extension counts as JSON if its first records, up to this many, parse.
const SNIFFED_RECORDS: usize = 8;

pub struct Located {
    /// The line on which the record starts, counted from one.
    pub line: usize,
    pub value: Value,
}

#[derive(Debug, thiserror::Error)]
pub enum SyntaxError {
    #[error("line {line}: the file ends inside this record")]
    CutShort { line: usize },
    #[error("line {line}: it is not JSON ({cause})")]
    NotJson { line: usize, cause: String },
}

/// An iterator over the records of a text, which ends after its first error.
pub struct Records<'a> {
    rest: &'a str,
    line: usize,
    /// Whether the text is the whole file. If not, a last record that is cut short is skipped
    /// silently.
    is_whole: bool,
}

/// Whether the file holds JSON records. A plain text does not, even if it starts with a brace or a
/// bracket.
pub fn has_records(path: &Path, text: &str) -> bool {
    let extension = path.extension().unwrap_or_default();
    if EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
        return true;
    }
    if !text.trim_start().starts_with(['{', '[']) {
        return false;
    }
    let is_sound = |record| match record {
        Ok(Located { value, .. }) => value.is_object() || value.is_array() || value.is_string(),
        Err(SyntaxError::CutShort { .. }) => true,
        Err(SyntaxError::NotJson { .. }) => false,
    };
    // Two good lines of the first three are enough, so that JSONL with a damaged line gets an error
    // and is not read as plain text.
    let is_object =
        |line: &&str| serde_json::from_str(line).is_ok_and(|value: Value| value.is_object());
    Records::new(text, true).take(SNIFFED_RECORDS).all(is_sound)
        || text.lines().take(3).filter(is_object).count() >= 2
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, is_whole: bool) -> Self {
        Self { rest: text, line: 1, is_whole }
    }

    fn advance(&mut self, len: usize) {
        let (passed, rest) = self.rest.split_at(len);
        self.line += passed.matches('\n').count();
        self.rest = rest;
    }

    /// Skips the brackets, commas and whitespace between records. An array of messages is itself a
    /// record, so its opening bracket is not skipped.
    fn skip_punctuation(&mut self) {
        while let Some(next) = self.rest.chars().next() {
            let is_punctuation = match next {
                '[' => !starts_with_message(&self.rest[1..]),
                // Concatenated files may have a byte order mark in the middle.
                ']' | ',' | '\u{feff}' => true,
                _ => next.is_whitespace(),
            };
            if !is_punctuation {
                break;
            }
            self.advance(next.len_utf8());
        }
    }
}

impl Iterator for Records<'_> {
    type Item = Result<Located, SyntaxError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.skip_punctuation();
        let line = self.line;
        let mut values = Deserializer::from_str(self.rest).into_iter();
        let error = match values.next()? {
            Ok(value) => {
                self.advance(values.byte_offset());
                return Some(Ok(Located { line, value }));
            }
            Err(error) => error,
        };
        self.rest = "";
        if error.is_eof() {
            return self.is_whole.then_some(Err(SyntaxError::CutShort { line }));
        }
        // serde_json's line number is relative to the record, so it is cut from the message.
        let cause = error.to_string();
        let cause = cause.split(" at line ").next().unwrap_or_default().into();
        Some(Err(SyntaxError::NotJson { line, cause }))
    }
}

fn starts_with_message(text: &str) -> bool {
    if !text.trim_start().starts_with('{') {
        return false;
    }
    let first = Deserializer::from_str(text).into_iter().next();
    matches!(first, Some(Ok(value)) if is_message(&value))
}
