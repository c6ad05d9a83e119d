//! A user's recipe: ordered rules in TOML, over a built-in base.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_writer::ToTomlValue;

use super::pattern::{Pattern, spell_exactly};
use super::read_typed;
use super::reason::Reason;
use crate::error::{Error, Result};
use crate::io::OutputKind;
use crate::model::LayerName;

const VERSION: usize = 1;

pub const RECIPE: OutputKind =
    OutputKind { name: "a recipe", is_text: true, recognizes: is_recipe };

/// `T` is a type as the model's container knows it.
pub struct RecipeFile<T> {
    pub base: Option<&'static str>,
    /// No type keeps the tensor as it is.
    rules: Vec<(TensorRule, Option<T>)>,
    /// The rules by the one name that they match, in capitals, and under none those for any name.
    /// A saved recipe has a rule for each tensor, and trying them all would take quadratic time.
    index: HashMap<Option<String>, Vec<usize>>,
    is_from_file: bool,
}

/// What the names in a recipe may be.
pub struct KnownNames<'a, T> {
    pub bases: &'static [&'static str],
    pub parse_type: &'a dyn Fn(&str) -> Result<T>,
}

/// Applies to a tensor that meets every condition that it has.
#[derive(Default)]
struct TensorRule {
    line: usize,
    name: Option<Pattern>,
    layers: Option<Vec<RangeInclusive<usize>>>,
    /// Any length will do where there is none.
    shape: Option<Vec<Option<usize>>>,
    min_weights: usize,
    max_weights: Option<usize>,
    was_used: Cell<bool>,
}

/// What is wrong, and where in the text.
type Mistake = (Range<usize>, String);
type Item<'a> = Spanned<DeValue<'a>>;

impl<T> RecipeFile<T> {
    fn empty() -> Self {
        Self { base: None, rules: Vec::new(), index: HashMap::new(), is_from_file: false }
    }
}

impl<T: Copy> RecipeFile<T> {
    /// No path gives a recipe with no rules.
    pub fn open(path: Option<&Path>, vocabulary: KnownNames<T>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::empty()) };
        let text = read_typed(path)?;
        let line_starts: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset + 1).collect();
        let line_at = |offset: usize| line_starts.partition_point(|&start| start <= offset) + 1;
        parse(&text, &vocabulary, line_at).map_err(|(span, problem)| {
            Error::input(path, format!("line {}: {problem}", line_at(span.start)))
        })
    }

    /// The type from the first rule that applies, and that rule.
    pub fn choose(&self, name: &str, shape: &[usize]) -> Option<(Option<T>, Reason)> {
        let first_among = |key| {
            self.index.get(&key)?.iter().find(|&&at| self.rules[at].0.applies_to(name, shape))
        };
        let at = *[Some(name.to_uppercase()), None].into_iter().filter_map(first_among).min()?;
        let (rule, chosen) = &self.rules[at];
        rule.was_used.set(true);
        Some((*chosen, Reason::Rule { number: at + 1, line: rule.line }))
    }

    pub fn types(&self) -> impl Iterator<Item = T> {
        self.rules.iter().filter_map(|it| it.1)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let is_empty = self.is_from_file && self.base.is_none() && self.rules.is_empty();
        let unused = self.rules.iter().map(|it| &it.0).zip(1..).filter(|it| !it.0.was_used.get());
        let unused = unused.map(|(TensorRule { line, .. }, number)| {
            format!(
                "rule {number} (line {line}) of the recipe matches nothing that is left to convert"
            )
        });
        unused.chain(is_empty.then(|| "the recipe is empty, so it changes nothing".into()))
    }
}

impl TensorRule {
    fn applies_to(&self, name: &str, lengths: &[usize]) -> bool {
        let has_layer = |ranges: &Vec<RangeInclusive<usize>>| {
            LayerName::of(name)
                .is_some_and(|layer| ranges.iter().any(|it| it.contains(&layer.index)))
        };
        let has_shape = |shape: &Vec<Option<usize>>| {
            let agrees = |(axis, len): (usize, &Option<usize>)| {
                len.is_none_or(|len| len == *lengths.get(axis).unwrap_or(&1))
            };
            lengths.iter().skip(shape.len()).all(|&len| len == 1)
                && shape.iter().enumerate().all(agrees)
        };
        self.name.as_ref().is_none_or(|pattern| pattern.matches(name))
            && self.layers.as_ref().is_none_or(has_layer)
            && self.shape.as_ref().is_none_or(has_shape)
            && (self.min_weights..=self.max_weights.unwrap_or(usize::MAX))
                .contains(&lengths.iter().product())
    }
}

/// A recipe with one rule for each name and its type.
pub fn write(base: &str, types: impl Iterator<Item = (String, String)>) -> Result<String> {
    let types: Vec<_> = types.collect();
    let mut alike = HashMap::<_, Vec<_>>::new();
    types.iter().for_each(|rule| alike.entry(rule.0.to_uppercase()).or_default().push(rule));
    let mut text = format!("version = {VERSION}\nbase = \"{base}\"\n");
    for (name, type_name) in &types {
        let alike = &alike[&name.to_uppercase()];
        if alike.iter().any(|other| other.0 == *name && other.1 != *type_name) {
            return Err(Error::Usage(format!(
                "no recipe can tell apart the tensors called '{name}', whose names differ only in bytes that are not UTF-8"
            )));
        }
        // Patterns ignore letter case unless they are told otherwise.
        let name = spell_exactly(name, alike.len() > 1).to_toml_value();
        text += &format!("\n[[rule]]\nname = {name}\ntype = \"{type_name}\"\n");
    }
    Ok(text)
}

/// TOML with no other keys than a recipe's. Its rules may have mistakes.
fn is_recipe(path: &Path) -> bool {
    let is_known = |key: &str| ["version", "base", "rule"].contains(&&*key.to_lowercase());
    read_typed(path).is_ok_and(|text| {
        DeTable::parse(&text).is_ok_and(|it| it.get_ref().keys().all(|key| is_known(key.get_ref())))
    })
}

fn parse<T>(
    text: &str,
    vocabulary: &KnownNames<T>,
    line_at: impl Fn(usize) -> usize,
) -> Result<RecipeFile<T>, Mistake> {
    let table = DeTable::parse(text).map_err(|error| {
        let line = error.span().and_then(|span| text.get(..span.end)?.lines().next_back());
        let hint = if line.is_some_and(|it| it.contains('"') && it.contains('\\')) {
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
    let mut recipe = RecipeFile { is_from_file: true, ..RecipeFile::empty() };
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
            "base" => recipe.base = Some(base(item, vocabulary.bases)?),
            "rule" => {
                let items = item
                    .get_ref()
                    .as_array()
                    .ok_or_else(|| expected(item, "[[rule]], with two brackets"))?;
                for item in items {
                    let (rule, chosen) = parse_rule(item, vocabulary)?;
                    recipe
                        .rules
                        .push((TensorRule { line: line_at(item.span().start), ..rule }, chosen));
                }
            }
            _ => return Err((span, format!("'{key}' is none of version, base and [[rule]]"))),
        }
    }
    // To TOML, [[rule]] and [[Rule]] are two lists.
    recipe.rules.sort_by_key(|(rule, _)| rule.line);
    for (at, (rule, _)) in recipe.rules.iter().enumerate() {
        let name = rule.name.as_ref().and_then(Pattern::literal);
        recipe.index.entry(name.map(|name| name.to_uppercase())).or_default().push(at);
    }
    Ok(recipe)
}

fn parse_rule<T>(
    rule_item: &Item,
    vocabulary: &KnownNames<T>,
) -> Result<(TensorRule, Option<T>), Mistake> {
    let table = rule_item.get_ref().as_table().ok_or_else(|| expected(rule_item, "a table"))?;
    let (mut rule, mut chosen, mut keys) = (TensorRule::default(), None, Vec::new());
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
            "type" if string(item)?.trim().eq_ignore_ascii_case("keep") => {}
            "type" => chosen = Some((vocabulary.parse_type)(string(item)?.trim()).map_err(here)?),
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
        Ok((rule, chosen))
    } else {
        Err((rule_item.span(), "the rule has no type".into()))
    }
}

fn base(item: &Item, known: &[&'static str]) -> Result<&'static str, Mistake> {
    let name = string(item)?.trim();
    known.iter().copied().find(|it| it.eq_ignore_ascii_case(name)).ok_or_else(|| {
        match known.split_last() {
            Some((last, others)) => expected(item, &format!("{} or {last}", others.join(", "))),
            None => (item.span(), "only a recipe for GGUF has a base".into()),
        }
    })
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
