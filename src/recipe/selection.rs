//! The user's patterns: which tensors are included or excluded, and which get another type.

use super::Options;
use super::catalog::ContainerKind;
use super::pattern::{Pattern, read_overrides, split_override};
use super::reason::Reason;
use crate::error::Result;
use crate::error::terms::{EXCLUDE, INCLUDE, TENSOR_TYPES};

pub struct Selection<T> {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
    /// No type means that the weight is kept.
    overrides: Vec<(Pattern, Option<T>)>,
}

/// What the patterns say of a weight that they do not keep.
pub struct Selected<T> {
    pub is_named_by_include: bool,
    /// From an override.
    pub own_type: Option<(T, Reason)>,
}

impl<T: Copy> Selection<T> {
    /// `is_name` tells an exact name from a pattern.
    pub fn new(
        container: ContainerKind,
        options: &Options,
        is_name: impl Fn(&str) -> bool,
        parse_type: impl Fn(&str) -> Result<T>,
    ) -> Result<Self> {
        let pattern =
            |text: &String| if is_name(text) { Pattern::exact(text) } else { Pattern::new(text) };
        let parse_override = |item: &str| {
            // llama-quantize lowers the case of the pattern, escapes such as `\D` included.
            let item =
                if container == ContainerKind::Gguf { item.to_lowercase() } else { item.into() };
            let (pattern, type_name) = split_override(&item)?;
            let is_kept = type_name.eq_ignore_ascii_case("keep");
            Ok((pattern, (!is_kept).then(|| parse_type(type_name)).transpose()?))
        };
        Ok(Self {
            include: options.include.iter().map(pattern).collect::<Result<_>>()?,
            exclude: options.exclude.iter().map(pattern).collect::<Result<_>>()?,
            overrides: read_overrides(&options.tensor_types, parse_override)?,
        })
    }

    pub fn types(&self) -> impl Iterator<Item = T> {
        self.overrides.iter().filter_map(|it| it.1)
    }

    /// For a weight that goes by any of these names. The error says why it is kept.
    pub fn choose(&self, names: &[&str]) -> Result<Selected<T>, Reason> {
        let matches =
            |pattern: &Pattern| names.iter().any(|name| !name.is_empty() && pattern.matches(name));
        // Each of these is tried, so that none is later reported as matching nothing.
        let any_matches =
            |patterns: &[Pattern]| patterns.iter().filter(|it| matches(it)).count() > 0;
        let (included, excluded) = (any_matches(&self.include), any_matches(&self.exclude));
        let by = |pattern: &Pattern| Reason::Override(pattern.to_string());
        let own_type = match self.overrides.iter().find(|it| matches(&it.0)) {
            _ if excluded => return Err(Reason::Excluded),
            _ if !included && !self.include.is_empty() => return Err(Reason::NotIncluded),
            Some((pattern, None)) => return Err(Reason::KeptBy(by(pattern).into())),
            Some((pattern, Some(own))) => Some((*own, by(pattern))),
            None => None,
        };
        Ok(Selected { is_named_by_include: included, own_type })
    }

    pub fn is_excluded(&self, names: &[&str]) -> bool {
        let matches =
            |pattern: &&Pattern| names.iter().any(|name| !name.is_empty() && pattern.matches(name));
        // Each is tried, so that none is later reported as matching nothing.
        self.exclude.iter().filter(matches).count() > 0
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let include = self.include.iter().map(|pattern| (pattern, INCLUDE));
        let exclude = self.exclude.iter().map(|pattern| (pattern, EXCLUDE));
        let overrides = self.overrides.iter().map(|it| (&it.0, TENSOR_TYPES));
        include
            .chain(exclude)
            .chain(overrides)
            .filter_map(|(pattern, flag)| pattern.warning_if_unused(flag))
    }
}
