//! Picks tensors by parts of their names, as the tools that the built-in mixes follow do.

#[derive(Clone, Copy)]
pub struct NameParts {
    pub anywhere: &'static [&'static str],
    pub at_start: &'static [&'static str],
}

impl NameParts {
    pub const fn anywhere(parts: &'static [&'static str]) -> Self {
        Self { anywhere: parts, at_start: &[] }
    }

    /// Whether the name has any one of them.
    pub fn occur_in(self, name: &str) -> bool {
        self.anywhere.iter().any(|part| name.contains(part))
            || self.at_start.iter().any(|part| name.starts_with(part))
    }
}
