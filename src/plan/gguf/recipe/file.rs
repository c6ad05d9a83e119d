//! A user's recipe: ordered rules in TOML, over a built-in base.

use std::cell::Cell;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_writer::ToTomlValue;

use super::Base;
use crate::container::gguf::Tensor;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::plan::gguf::file_type::tensor_format_or_keep;
use crate::plan::gguf::names::any_layer_of;
use crate::plan::pattern::Pattern;
use crate::plan::read_text;

const VERSION: usize = 1;

#[derive(Default)]
pub struct RecipeFile {
    pub base: Option<Base>,
    rules: Vec<Rule>,
}

/// Applies to a tensor that meets every condition that it has.
#[derive(Default)]
struct Rule {
    line: usize,
    name: Option<Pattern>,
    layers: Option<Vec<RangeInclusive<usize>>>,
    /// Any length will do where there is none.
    shape: Option<Vec<Option<usize>>>,
    min_weights: usize,
    max_weights: Option<usize>,
    /// None keeps the tensor as it is.
    format: Option<Format>,
    was_used: Cell<bool>,
}

/// What is wrong, and where in the text.
type Mistake = (Range<usize>, String);
type Item<'a> = Spanned<DeValue<'a>>;

impl RecipeFile {
    pub fn open(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let line_starts: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset + 1).collect();
        let line_at = |offset: usize| line_starts.partition_point(|&start| start <= offset) + 1;
        parse(&text, line_at).map_err(|(span, problem)| {
            Error::input(path, format!("line {}: {problem}", line_at(span.start)))
        })
    }

    /// The format from the first rule that applies, and that rule's description.
    pub fn choose(&self, tensor: &Tensor) -> Option<(Format, String)> {
        let (rule, number) =
            self.rules.iter().zip(1..).find(|(rule, _)| rule.applies_to(tensor))?;
        rule.was_used.set(true);
        Some((rule.format.unwrap_or(tensor.format), format!("rule {number} (line {})", rule.line)))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.rules.iter().zip(1..).filter(|(rule, _)| !rule.was_used.get()).map(|(rule, number)| {
            format!(
                "rule {number} (line {}) of the recipe matches nothing that is left to convert",
                rule.line
            )
        })
    }
}

impl Rule {
    fn applies_to(&self, tensor: &Tensor) -> bool {
        let name = tensor.name();
        let has_layer = |ranges: &Vec<RangeInclusive<usize>>| {
            any_layer_of(&name).is_some_and(|layer| ranges.iter().any(|it| it.contains(&layer)))
        };
        let has_shape = |shape: &Vec<Option<usize>>| {
            let agrees = |(axis, len): (usize, &Option<usize>)| {
                len.is_none_or(|len| len == tensor.dimension(axis))
            };
            shape.len() >= tensor.trimmed_shape().len() && shape.iter().enumerate().all(agrees)
        };
        self.name.as_ref().is_none_or(|pattern| pattern.matches(&name))
            && self.layers.as_ref().is_none_or(has_layer)
            && self.shape.as_ref().is_none_or(has_shape)
            && (self.min_weights..=self.max_weights.unwrap_or(usize::MAX))
                .contains(&tensor.weights())
    }
}

/// A recipe with one rule for each tensor.
pub fn write<'a>(base: Base, formats: impl Iterator<Item = (&'a Tensor, Format)>) -> String {
    let rules = formats.map(|(tensor, format)| {
        let name = format!("^{}$", regress::escape(&tensor.name())).to_toml_value();
        let format = if format == tensor.format { "keep".into() } else { format.to_string() };
        format!("\n[[rule]]\nname = {name}\ntype = \"{format}\"\n")
    });
    format!("version = {VERSION}\nbase = \"{}\"\n{}", base.name(), rules.collect::<String>())
}

fn parse(text: &str, line_at: impl Fn(usize) -> usize) -> Result<RecipeFile, Mistake> {
    let table = DeTable::parse(text).map_err(|error| {
        let hint = if error.message().contains("escape") {
            "; put a pattern with backslashes in 'single quotes'"
        } else {
            ""
        };
        (error.span().unwrap_or(0..0), format!("{}{hint}", error.message()))
    })?;
    let mut entries: Vec<_> = table
        .get_ref()
        .iter()
        .map(|(key, item)| (key.get_ref().to_lowercase(), key.span(), item))
        .collect();
    // A later version may have keys that this one would call mistakes.
    entries.sort_by_key(|(key, ..)| key != "version");
    let mut recipe = RecipeFile::default();
    for (key, span, item) in entries {
        match &*key {
            "version" if count(item)? == VERSION => {}
            "version" => {
                return Err((
                    span,
                    format!("this requant reads recipes of version {VERSION}; upgrade it"),
                ));
            }
            "base" if recipe.base.is_some() => {
                return Err((span, "the recipe has two bases".into()));
            }
            "base" => {
                recipe.base = Some(
                    Base::from_name(string(item)?).ok_or_else(|| expected(item, Base::NAMES))?,
                )
            }
            "rule" => {
                let items = item
                    .get_ref()
                    .as_array()
                    .ok_or_else(|| expected(item, "[[rule]], with two brackets"))?;
                for item in items {
                    recipe
                        .rules
                        .push(Rule { line: line_at(item.span().start), ..parse_rule(item)? });
                }
            }
            _ => return Err((span, format!("'{key}' is none of version, base and [[rule]]"))),
        }
    }
    // To TOML, [[rule]] and [[Rule]] are two lists.
    recipe.rules.sort_by_key(|rule| rule.line);
    Ok(recipe)
}

fn parse_rule(rule_item: &Item) -> Result<Rule, Mistake> {
    let table = rule_item.get_ref().as_table().ok_or_else(|| expected(rule_item, "a table"))?;
    let (mut rule, mut keys) = (Rule::default(), Vec::new());
    for (key, item) in table {
        let (name, here) =
            (key.get_ref().to_lowercase(), |error: Error| (item.span(), error.to_string()));
        match &*name {
            _ if keys.contains(&name) => {
                return Err((key.span(), format!("the rule has '{name}' twice")));
            }
            "name" => rule.name = Some(Pattern::new(string(item)?).map_err(here)?),
            "layers" => rule.layers = Some(layers(item)?),
            "shape" => rule.shape = Some(shape(item)?),
            "min_weights" => rule.min_weights = count(item)?,
            "max_weights" => rule.max_weights = Some(count(item)?),
            "type" => rule.format = tensor_format_or_keep(string(item)?.trim()).map_err(here)?,
            _ => {
                return Err((
                    key.span(),
                    format!(
                        "'{name}' is none of name, layers, shape, min_weights, max_weights and type"
                    ),
                ));
            }
        }
        keys.push(name);
    }
    if keys.iter().any(|key| key == "type") {
        Ok(rule)
    } else {
        Err((rule_item.span(), "the rule has no type".into()))
    }
}

fn expected(item: &Item, what: &str) -> Mistake {
    (item.span(), format!("expected {what}"))
}

fn string<'a>(item: &'a Item) -> Result<&'a str, Mistake> {
    item.get_ref().as_str().ok_or_else(|| expected(item, "text in quotes"))
}

fn count(item: &Item) -> Result<usize, Mistake> {
    let integer = item
        .get_ref()
        .as_integer()
        .and_then(|it| usize::from_str_radix(it.as_str(), it.radix()).ok());
    integer.ok_or_else(|| expected(item, "a whole number that is not negative"))
}

fn layers(item: &Item) -> Result<Vec<RangeInclusive<usize>>, Mistake> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let last = if last.trim().is_empty() { usize::MAX } else { last.trim().parse().ok()? };
        Some(first.trim().parse().ok()?..=last).filter(|range| !range.is_empty())
    };
    if let Some(list) = item.get_ref().as_array() {
        return list.iter().map(layers).collect::<Result<Vec<_>, _>>().map(|lists| lists.concat());
    }
    let ranges = match item.get_ref().as_str() {
        Some(text) => text.split(',').map(range).collect(),
        None => count(item).ok().map(|layer| vec![layer..=layer]),
    };
    ranges.ok_or_else(|| expected(item, r#"a layer, or ranges such as "0-3,30-""#))
}

fn shape(item: &Item) -> Result<Vec<Option<usize>>, Mistake> {
    let lengths =
        item.get_ref().as_array().ok_or_else(|| expected(item, r#"a list such as [4096, "*"]"#))?;
    lengths
        .iter()
        .map(
            |len| if len.get_ref().as_str() == Some("*") { Ok(None) } else { count(len).map(Some) },
        )
        .collect()
}
