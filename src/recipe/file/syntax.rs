//! A recipe as TOML has it. Its keys may be in any letter case.

use std::mem;
use std::ops::{Range, RangeInclusive};

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, ValueDeserializer};

pub const VERSION: usize = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecipeToml {
    /// Ignored here, since [`check_version`] has checked it before the rest is parsed.
    #[serde(default, rename = "version")]
    _version: IgnoredAny,
    pub base: Option<Spanned<String>>,
    #[serde(default, rename = "rule")]
    pub rules: Vec<Spanned<RuleToml>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RuleToml {
    pub name: Option<Spanned<String>>,
    pub layers: Option<Spanned<LayerList>>,
    pub shape: Option<Vec<Dimension>>,
    pub min_weights: Option<Count>,
    pub max_weights: Option<Count>,
    #[serde(rename = "type")]
    pub type_name: Spanned<String>,
}

/// A number. It is wrapped in an untagged enum only because serde lets such an enum have its own
/// error message.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a whole number that is not negative")]
pub enum Count {
    Of(usize),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected a layer, or ranges such as "0-3,30-""#)]
pub enum LayerList {
    One(usize),
    Ranges(String),
    List(Vec<LayerList>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(expecting = r#"expected a length or "*", as in [4096, "*"]"#, untagged)]
pub enum Dimension {
    Len(usize),
    Any(Star),
}

#[derive(Clone, Copy, Deserialize)]
pub enum Star {
    #[serde(rename = "*")]
    Star,
}

/// What is wrong, and where in the text.
pub struct Mistake {
    pub span: Range<usize>,
    pub problem: String,
}

impl Mistake {
    pub fn at<T>(item: &Spanned<T>, problem: impl ToString) -> Self {
        Self { span: item.span(), problem: problem.to_string() }
    }
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        Self { span: error.span().unwrap_or_default(), problem: error.message().into() }
    }
}

impl LayerList {
    /// Parses the ranges. None if one is malformed or empty.
    pub fn ranges(&self) -> Option<Vec<RangeInclusive<usize>>> {
        match self {
            &Self::One(layer) => Some(vec![layer..=layer]),
            Self::Ranges(text) => text.split(',').map(parse_range).collect(),
            Self::List(lists) => {
                let ranges: Option<Vec<_>> = lists.iter().map(Self::ranges).collect();
                Some(ranges?.concat())
            }
        }
    }
}

/// Parses a range such as `3` or `0-3`. `30-` means 30 and everything above.
fn parse_range(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first = first.trim().parse().ok()?;
    let last = if last.trim().is_empty() { usize::MAX } else { last.trim().parse().ok()? };
    (first <= last).then_some(first..=last)
}

/// The rules are in the order of the text.
pub fn parse(text: &str) -> Result<RecipeToml, Mistake> {
    let mut document =
        DeTable::parse(text).map_err(|error| with_quoting_hint(error.into(), text))?;
    lower_keys(document.get_mut())?;
    check_version(document.get_ref())?;
    if let Some(rule) = document.get_ref().get("rule")
        && !rule.get_ref().is_array()
    {
        return Err(Mistake::at(rule, "expected [[rule]], with two brackets"));
    }
    let mut recipe = RecipeToml::deserialize(Deserializer::from(document))?;
    recipe.rules.sort_by_key(|rule| rule.span().start);
    Ok(recipe)
}

/// Whether the text is TOML with only the top-level keys of a recipe. Its rules may still have
/// mistakes.
pub fn looks_like_recipe(text: &str) -> bool {
    let Ok(document) = DeTable::parse(text) else { return false };
    let mut keys = document.get_ref().keys().map(|key| key.get_ref().to_lowercase());
    keys.all(|key| ["version", "base", "rule"].contains(&&*key))
}

/// Adds advice to use single quotes where that may be the mistake: in "double quotes", TOML reads
/// the backslashes of a regular expression as its own escapes.
fn with_quoting_hint(mut mistake: Mistake, text: &str) -> Mistake {
    let line = text.get(..mistake.span.end).and_then(|start| start.lines().next_back());
    if line.is_some_and(|line| line.contains('"') && line.contains('\\')) {
        mistake.problem += "; put a pattern with backslashes in 'single quotes'";
    }
    mistake
}

/// Checks the version before anything else, since a later version may have keys that this one would
/// report as mistakes.
fn check_version(document: &DeTable) -> Result<(), Mistake> {
    let Some(version) = document.get("version") else { return Ok(()) };
    if Count::deserialize(ValueDeserializer::from(version.clone()))? != Count::Of(VERSION) {
        let problem = format!("only recipes of version {VERSION} are supported; upgrade requant");
        return Err(Mistake::at(version, problem));
    }
    Ok(())
}

/// Puts every key in lower case, since serde matches keys exactly. This also joins `[[rule]]` and
/// `[[Rule]]`, which TOML keeps apart.
fn lower_keys(table: &mut DeTable) -> Result<(), Mistake> {
    for (key, mut value) in mem::take(table) {
        if let DeValue::Array(items) = value.get_mut() {
            for item in items.iter_mut() {
                if let DeValue::Table(inner) = item.get_mut() {
                    lower_keys(inner)?;
                }
            }
        }
        let name = key.get_ref().to_lowercase();
        let Some(known) = table.get_mut(&*name) else {
            table.insert(Spanned::new(key.span(), name.into()), value);
            continue;
        };
        match (known.get_mut(), value.into_inner()) {
            (DeValue::Array(rules), DeValue::Array(more)) if name == "rule" => {
                more.into_iter().for_each(|rule| rules.push(rule));
            }
            _ => return Err(Mistake::at(&key, format!("'{name}' is given twice"))),
        }
    }
    Ok(())
}
