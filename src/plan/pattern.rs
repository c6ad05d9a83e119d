//! Regular expressions that a user gives to pick tensors or nodes.

use std::cell::Cell;
use std::fmt;

use regress::Regex;

use crate::error::{Error, Result};

/// An unanchored search in ECMAScript's syntax, as in llama-quantize. It remembers whether it has
/// matched, since one that never does is probably a mistake.
pub struct Pattern {
    text: String,
    regex: Regex,
    has_matched: Cell<bool>,
}

impl Pattern {
    /// Ignores letter case.
    pub fn new(text: &str) -> Result<Self> {
        Self::compile(text, text, "i")
    }

    /// Matches one name, whatever characters it has.
    pub fn exact(name: &str) -> Result<Self> {
        Self::compile(name, &format!("^{}$", regress::escape(name)), "")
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

    pub fn warning_if_unused(&self, origin: &str) -> Option<String> {
        (!self.has_matched.get()).then(|| format!("{origin} '{}' matches nothing", self.text))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(formatter)
    }
}

/// Splits the argument of `--tensor-type`. No type has an `=` in it, but a lookahead does.
pub fn split_override(argument: &str) -> Result<(Pattern, &str)> {
    let parts = argument.rsplit_once('=').filter(|(pattern, _)| !pattern.is_empty());
    let (pattern, type_name) = parts
        .ok_or_else(|| Error::Usage(format!("--tensor-type '{argument}' is not REGEX=TYPE")))?;
    Ok((Pattern::new(pattern)?, type_name))
}
