//! A user's recipe: ordered rules in TOML, over a built-in base.

mod syntax;

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::Path;

use toml::Spanned;
use toml_writer::ToTomlValue;

use super::pattern::{Pattern, spell_exactly};
use super::read_typed;
use super::reason::Reason;
use crate::error::{Error, Result};
use crate::io::OutputKind;
use crate::model::LayerName;
use syntax::{Count, Dimension, Mistake, RuleToml, VERSION};

pub const RECIPE: OutputKind =
    OutputKind { name: "a recipe", is_text: true, recognizes: is_recipe };

/// A parsed recipe. `T` is how the model's container represents a type.
pub struct RecipeFile<T> {
    pub base: Option<&'static str>,
    rules: Vec<TensorRule<T>>,
    /// The indices of the rules that match only one name, by that name in capitals. A saved recipe
    /// has such a rule for each tensor, and trying them all would take quadratic time.
    exact_rules: HashMap<String, Vec<usize>>,
    /// The indices of all other rules.
    general_rules: Vec<usize>,
    is_from_file: bool,
}

/// The bases and the types that a recipe may name.
pub struct KnownNames<'a, T> {
    pub bases: &'static [&'static str],
    pub parse_type: &'a dyn Fn(&str) -> Result<T>,
}

/// One rule of a recipe. It applies to a tensor that meets all of its conditions.
struct TensorRule<T> {
    line: usize,
    name: Option<Pattern>,
    layers: Option<Vec<RangeInclusive<usize>>>,
    shape: Option<Vec<Dimension>>,
    weights: RangeInclusive<usize>,
    /// The type that the rule gives, or None to keep the tensor as it is.
    to: Option<T>,
    was_used: Cell<bool>,
}

impl<T: Copy> RecipeFile<T> {
    /// Reads a recipe. Without a path, it returns a recipe with no rules.
    pub fn open(path: Option<&Path>, known: KnownNames<T>) -> Result<Self> {
        let mut recipe = Self {
            base: None,
            rules: Vec::new(),
            exact_rules: HashMap::new(),
            general_rules: Vec::new(),
            is_from_file: path.is_some(),
        };
        let Some(path) = path else { return Ok(recipe) };
        let text = read_typed(path)?;
        let line_starts: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset + 1).collect();
        let line_at = |offset: usize| line_starts.partition_point(|&start| start <= offset) + 1;
        let blame = |Mistake { span, problem }| {
            Error::input(path, format!("line {}: {problem}", line_at(span.start)))
        };

        let toml = syntax::parse(&text).map_err(blame)?;
        if let Some(name) = &toml.base {
            recipe.base = Some(find_base(name, known.bases).map_err(blame)?);
        }
        for rule in toml.rules {
            let line = line_at(rule.span().start);
            recipe.push(TensorRule::new(rule.into_inner(), line, &known).map_err(blame)?);
        }
        Ok(recipe)
    }

    fn push(&mut self, rule: TensorRule<T>) {
        let indices = match rule.name.as_ref().and_then(Pattern::literal) {
            Some(name) => self.exact_rules.entry(name.to_uppercase()).or_default(),
            None => &mut self.general_rules,
        };
        indices.push(self.rules.len());
        self.rules.push(rule);
    }

    /// Returns the type from the first rule that applies to the tensor, with that rule as the
    /// reason. A type of None means that the rule keeps the tensor as it is.
    pub fn choose(&self, name: &str, shape: &[usize]) -> Option<(Option<T>, Reason)> {
        let first_among = |indices: &Vec<usize>| {
            indices.iter().copied().find(|&index| self.rules[index].applies_to(name, shape))
        };
        let first_exact = self.exact_rules.get(&name.to_uppercase()).and_then(first_among);
        let first_general = first_among(&self.general_rules);
        let index = first_exact.into_iter().chain(first_general).min()?;
        let rule = &self.rules[index];
        rule.was_used.set(true);
        Some((rule.to, Reason::Rule { number: index + 1, line: rule.line }))
    }

    /// Every type that a rule gives.
    pub fn types(&self) -> impl Iterator<Item = T> {
        self.rules.iter().filter_map(|rule| rule.to)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let mut warnings = Vec::new();
        for (number, TensorRule { line, was_used, .. }) in (1..).zip(&self.rules) {
            if !was_used.get() {
                warnings.push(format!(
                    "rule {number} (line {line}) of the recipe matches nothing that is left to convert"
                ));
            }
        }
        if self.is_from_file && self.base.is_none() && self.rules.is_empty() {
            warnings.push("the recipe is empty, so it changes nothing".into());
        }
        warnings.into_iter()
    }
}

impl<T> TensorRule<T> {
    fn new(toml: RuleToml, line: usize, known: &KnownNames<T>) -> Result<Self, Mistake> {
        let pattern = |text: Spanned<String>| {
            Pattern::new(text.get_ref()).map_err(|error| Mistake::at(&text, error))
        };
        let name = toml.name.map(pattern).transpose()?;
        let mut layers = None;
        if let Some(list) = &toml.layers {
            let malformed =
                || Mistake::at(list, r#"expected a layer, or ranges such as "0-3,30-""#);
            layers = Some(list.get_ref().ranges().ok_or_else(malformed)?);
        }
        let Count::Of(min_weights) = toml.min_weights.unwrap_or(Count::Of(0));
        let Count::Of(max_weights) = toml.max_weights.unwrap_or(Count::Of(usize::MAX));
        let type_name = toml.type_name.get_ref().trim();
        let to = if type_name.eq_ignore_ascii_case("keep") {
            None
        } else {
            let parsed = (known.parse_type)(type_name);
            Some(parsed.map_err(|error| Mistake::at(&toml.type_name, error))?)
        };
        Ok(Self {
            line,
            name,
            layers,
            shape: toml.shape,
            weights: min_weights..=max_weights,
            to,
            was_used: Cell::new(false),
        })
    }

    fn applies_to(&self, name: &str, shape: &[usize]) -> bool {
        self.name.as_ref().is_none_or(|pattern| pattern.matches(name))
            && self.layers.as_ref().is_none_or(|ranges| is_in_layers(name, ranges))
            && self.shape.as_ref().is_none_or(|wanted| has_shape(shape, wanted))
            && self.weights.contains(&shape.iter().product())
    }
}

fn is_in_layers(name: &str, ranges: &[RangeInclusive<usize>]) -> bool {
    let Some(layer) = LayerName::of(name) else { return false };
    ranges.iter().any(|range| range.contains(&layer.index))
}

/// Whether a tensor's shape matches a rule's. Either may leave out trailing dimensions of 1.
fn has_shape(shape: &[usize], wanted: &[Dimension]) -> bool {
    (0..shape.len().max(wanted.len())).all(|axis| {
        let len = shape.get(axis).copied().unwrap_or(1);
        match wanted.get(axis) {
            Some(&Dimension::Len(wanted_len)) => len == wanted_len,
            Some(Dimension::Any(_)) => true,
            None => len == 1,
        }
    })
}

fn find_base(name: &Spanned<String>, known: &[&'static str]) -> Result<&'static str, Mistake> {
    let Some((last, others)) = known.split_last() else {
        return Err(Mistake::at(name, "only a recipe for GGUF has a base"));
    };
    let found = known.iter().find(|base| base.eq_ignore_ascii_case(name.get_ref().trim()));
    found
        .copied()
        .ok_or_else(|| Mistake::at(name, format!("expected {} or {last}", others.join(", "))))
}

fn is_recipe(path: &Path) -> bool {
    read_typed(path).is_ok_and(|text| syntax::looks_like_recipe(&text))
}

/// The text of a recipe with one rule for each pair of a tensor's name and its type.
pub fn write(base: &str, types: impl Iterator<Item = (String, String)>) -> Result<String> {
    let types: Vec<_> = types.collect();
    let mut by_capitals = HashMap::<_, Vec<_>>::new();
    for (name, type_name) in &types {
        by_capitals.entry(name.to_uppercase()).or_default().push((name, type_name));
    }
    let mut text = format!("version = {VERSION}\nbase = \"{base}\"\n");
    for (name, type_name) in &types {
        let namesakes = &by_capitals[&name.to_uppercase()];
        if namesakes.iter().any(|&(other, other_type)| other == name && other_type != type_name) {
            return Err(Error::Usage(format!(
                "no recipe can tell apart the tensors called '{name}', whose names differ only in bytes that are not UTF-8"
            )));
        }
        // Patterns ignore letter case by default, so names that differ only in case need
        // case-sensitive ones.
        let minds_case = namesakes.len() > 1;
        let pattern = spell_exactly(name, minds_case).to_toml_value();
        text += &format!("\n[[rule]]\nname = {pattern}\ntype = \"{type_name}\"\n");
    }
    Ok(text)
}
