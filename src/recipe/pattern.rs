//! Regular expressions that a user gives to pick tensors or nodes.

use std::cell::Cell;
use std::fmt;

use regress::Regex;

use super::{Override, read_typed};
use crate::error::terms::{TENSOR_TYPES, Term};
use crate::error::{Error, Result};

/// llama-quantize uses C++'s `std::regex`, which adds these classes to ECMAScript's syntax.
const POSIX_CLASSES: [(&str, &str); 9] = [
    ("alnum", "a-z0-9"),
    ("alpha", "a-z"),
    ("digit", "0-9"),
    ("d", "0-9"),
    ("lower", "a-z"),
    ("upper", "A-Z"),
    ("xdigit", "0-9a-f"),
    ("punct", r"!-/:-@\[-`{-~"),
    ("w", r"\w"),
];

/// A regular expression that is searched for anywhere in a name, in ECMAScript's syntax as in
/// llama-quantize. It remembers whether it has matched, since a pattern that never does is probably
/// a mistake.
pub struct Pattern {
    text: String,
    regex: Regex,
    has_matched: Cell<bool>,
}

impl Pattern {
    /// Compiles a pattern that ignores letter case.
    pub fn new(text: &str) -> Result<Self> {
        let mut expression = text.to_owned();
        for (class, range) in POSIX_CLASSES {
            expression = expression.replace(&format!("[:{class}:]"), range);
        }
        Self::compile(text, &expression, "i")
    }

    /// Matches one name, whatever characters it has.
    pub fn exact(name: &str) -> Result<Self> {
        Self::compile(name, &format!("^{}$", regress::escape(name)), "")
    }

    /// If the pattern was written by [`spell_exactly`], returns the one name that it matches,
    /// ignoring letter case.
    pub fn literal(&self) -> Option<String> {
        let cased = self.text.strip_prefix("(?-i:").and_then(|text| text.strip_suffix(')'));
        let mut rest = cased.unwrap_or(&self.text).strip_prefix('^')?.strip_suffix('$')?.chars();
        let mut name = String::new();
        while let Some(character) = rest.next() {
            name.push(match character {
                '\\' => rest.next().filter(char::is_ascii_punctuation)?,
                _ if r"^$.*+?()[]{}|".contains(character) => return None,
                _ => character,
            });
        }
        Some(name)
    }

    fn compile(text: &str, expression: &str, flags: &str) -> Result<Self> {
        let regex = Regex::with_flags(expression, flags).map_err(|error| {
            Error::Usage(format!("'{text}' is not a regular expression: {error}"))
        })?;
        Ok(Self { text: text.into(), regex, has_matched: Cell::new(false) })
    }

    pub fn matches(&self, name: &str) -> bool {
        let matches = self.regex.find(name).is_some();
        self.has_matched.set(self.has_matched.get() || matches);
        matches
    }

    pub fn warning_if_unused(&self, origin: Term) -> Option<String> {
        if self.has_matched.get() {
            return None;
        }
        Some(format!("{origin} '{}' matches nothing that is left to choose", self.text))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(formatter)
    }
}

/// A pattern for one name. Characters that could steer a terminal or an editor are escaped.
pub fn spell_exactly(name: &str, minds_case: bool) -> String {
    let mut escaped = String::new();
    for character in regress::escape(name).chars() {
        let is_bidi_control =
            matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || is_bidi_control {
            escaped += &format!("\\u{:04x}", character as u32);
        } else {
            escaped.push(character);
        }
    }
    if minds_case { format!("(?-i:^{escaped}$)") } else { format!("^{escaped}$") }
}

/// Splits an override, `REGEX=TYPE`, at its last `=`. A lookahead in the regex may contain `=`, but
/// no type's name does.
pub fn split_override(argument: &str) -> Result<(Pattern, &str)> {
    match argument.rsplit_once('=') {
        Some((pattern, type_name)) if !pattern.is_empty() => {
            Ok((Pattern::new(pattern)?, type_name))
        }
        _ => Err(Error::Usage(format!("{TENSOR_TYPES} '{argument}' is not REGEX=TYPE"))),
    }
}

/// Parses the overrides and those in files, in the order that they were given.
pub fn read_overrides<T>(
    overrides: &[Override],
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Vec<T>> {
    let mut parsed = Vec::new();
    for given in overrides {
        match given {
            Override::Item(item) => parsed.push(parse(item)?),
            Override::File(path) => {
                for (line, number) in read_typed(path)?.lines().zip(1..) {
                    let located = |error| Error::input(path, format!("line {number}: {error}"));
                    for item in line.split_whitespace() {
                        parsed.push(parse(item).map_err(located)?);
                    }
                }
            }
        }
    }
    Ok(parsed)
}
