//! The user's patterns: which tensors are included or excluded, and which get another type.

use super::catalog::ContainerKind;
use super::options::Patterns;
use super::pattern::{Pattern, read_overrides, split_override};
use super::reason::Reason;
use crate::error::Result;
use crate::error::terms::{EXCLUDE, INCLUDE, TENSOR_TYPES};

pub struct Selection<T> {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
    overrides: Vec<TypeOverride<T>>,
}

/// One `REGEX=TYPE`.
struct TypeOverride<T> {
    pattern: Pattern,
    /// The type to give, or None to keep the weight as it is.
    to: Option<T>,
}

/// What the user's patterns say about a weight that they do not exclude.
pub struct Selected<T> {
    pub is_named_by_include: bool,
    /// The type that an override gives the weight, if one matches.
    pub own_type: Option<(T, Reason)>,
}

impl<T: Copy> Selection<T> {
    /// `is_name` says whether a text is an exact name in the model. Any other text is taken as a
    /// regular expression.
    pub fn new(
        container: ContainerKind,
        patterns: &Patterns,
        is_name: impl Fn(&str) -> bool,
        parse_type: impl Fn(&str) -> Result<T>,
    ) -> Result<Self> {
        let pattern =
            |text: &String| if is_name(text) { Pattern::exact(text) } else { Pattern::new(text) };
        let parse_override = |item: &str| {
            // llama-quantize puts the whole pattern in lower case, even escapes such as `\D`.
            let item =
                if container == ContainerKind::Gguf { item.to_lowercase() } else { item.into() };
            let (pattern, type_name) = split_override(&item)?;
            let is_kept = type_name.eq_ignore_ascii_case("keep");
            let to = if is_kept { None } else { Some(parse_type(type_name)?) };
            Ok(TypeOverride { pattern, to })
        };
        Ok(Self {
            include: patterns.include.iter().map(pattern).collect::<Result<_>>()?,
            exclude: patterns.exclude.iter().map(pattern).collect::<Result<_>>()?,
            overrides: read_overrides(&patterns.tensor_types, parse_override)?,
        })
    }

    pub fn types(&self) -> impl Iterator<Item = T> {
        self.overrides.iter().filter_map(|given| given.to)
    }

    /// Applies the patterns to a weight that has any of these names. If the weight is to stay as it
    /// is, the `Err` gives the reason.
    pub fn choose(&self, names: &[&str]) -> Result<Selected<T>, Reason> {
        // The includes, excludes and overrides are all tried before any decides, so that no pattern
        // is wrongly reported as matching nothing.
        let is_named_by_include = any_matches(&self.include, names);
        let is_excluded = self.is_excluded(names);
        let first_override = self.overrides.iter().find(|given| matches(&given.pattern, names));
        if is_excluded {
            return Err(Reason::Excluded);
        }
        if !is_named_by_include && !self.include.is_empty() {
            return Err(Reason::NotIncluded);
        }
        let mut own_type = None;
        if let Some(TypeOverride { pattern, to }) = first_override {
            let reason = Reason::Override(pattern.to_string());
            match *to {
                Some(to) => own_type = Some((to, reason)),
                None => return Err(Reason::KeptBy(reason.into())),
            }
        }
        Ok(Selected { is_named_by_include, own_type })
    }

    pub fn is_excluded(&self, names: &[&str]) -> bool {
        any_matches(&self.exclude, names)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let include = self.include.iter().map(|pattern| pattern.warning_if_unused(INCLUDE));
        let exclude = self.exclude.iter().map(|pattern| pattern.warning_if_unused(EXCLUDE));
        let overrides =
            self.overrides.iter().map(|given| given.pattern.warning_if_unused(TENSOR_TYPES));
        include.chain(exclude).chain(overrides).flatten()
    }
}

fn matches(pattern: &Pattern, names: &[&str]) -> bool {
    names.iter().any(|name| !name.is_empty() && pattern.matches(name))
}

/// Whether any pattern matches any name. It does not stop at the first match, since each pattern
/// records whether it has matched.
fn any_matches(patterns: &[Pattern], names: &[&str]) -> bool {
    patterns.iter().filter(|pattern| matches(pattern, names)).count() > 0
}
