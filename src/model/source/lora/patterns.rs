//! PEFT's `alpha_pattern` and `rank_pattern`, which give another alpha or rank to each module whose
//! name ends in a match of a regex.

use fancy_regex::{Regex, RegexBuilder};

use super::refusal::cannot_merge;
use crate::container::Problem;
use crate::container::checkpoint::json::Object;

// With these limits no config can make the matching slow. Only lookarounds and backreferences
// backtrack at all.
const MOST_REGEXES: usize = 2000;
const MOST_BACKTRACKS: usize = 10_000;
const LONGEST_REGEX: usize = 2000;
const LARGEST_AUTOMATON: usize = 256 << 10;

pub struct ModulePatterns {
    setting: &'static str,
    /// In the config's order. The first entry that matches is used.
    entries: Vec<PatternEntry>,
}

struct PatternEntry {
    key: String,
    /// None if the key is a plain name, which needs no regex. An adapter initialised with EVA lists
    /// every module by name.
    regex: Option<Regex>,
    value: f64,
}

impl ModulePatterns {
    pub fn read(setting: &'static str, patterns: Option<&Object>) -> Result<Self, Problem> {
        let mut entries = Vec::new();
        let mut regexes = 0;
        for (key, value) in patterns.into_iter().flatten() {
            let damaged = || cannot_merge(format!("a damaged {setting} for '{key}'"));
            let value = value.as_f64().filter(|number| number.is_finite()).ok_or_else(damaged)?;
            let mut regex = None;
            let is_plain_name = key
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '.'));
            if !is_plain_name {
                regexes += 1;
                if regexes > MOST_REGEXES || key.len() > LONGEST_REGEX {
                    return Err(cannot_merge(format!("so large a {setting}")));
                }
                let built = RegexBuilder::new(&format!(r"^(?:.*\.)?(?:{key})$"))
                    .backtrack_limit(MOST_BACKTRACKS)
                    .delegate_size_limit(LARGEST_AUTOMATON)
                    .build();
                regex = Some(built.map_err(|_| damaged())?);
            }
            entries.push(PatternEntry { key: key.clone(), regex, value });
        }
        Ok(Self { setting, entries })
    }

    pub fn value_for(&self, module: &str) -> Result<Option<f64>, Problem> {
        for PatternEntry { key, regex, value } in &self.entries {
            let matches = match regex {
                None => ends_with_parts(module, key),
                Some(regex) => regex.is_match(module).map_err(|_| {
                    format!("its {} '{key}' takes too long to match; simplify it", self.setting)
                })?,
            };
            if matches {
                return Ok(Some(*value));
            }
        }
        Ok(None)
    }
}

/// Whether `end` is the whole name, or all that follows one of its dots.
pub fn ends_with_parts(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}
