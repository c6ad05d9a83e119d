//! Where statistics come from: a text that the model is run over, or a file.

use std::hash::{Hash, Hasher};
use std::path::Path;

use super::recorded::Recorded;
use super::statistics::Known;
use crate::error::Result;
use crate::runtime::Text;

pub enum Calibration {
    Text(Box<Text>),
    Recorded(Recorded),
}

impl Calibration {
    pub fn path(&self) -> &Path {
        match self {
            Self::Text(text) => &text.path,
            Self::Recorded(recorded) => &recorded.path,
        }
    }

    /// For a weight whose Hessian it [knows](Self::knows): the first of the weights that share
    /// that Hessian, and its side.
    pub fn hessian_of<'a>(&'a self, weight: &'a str) -> Option<(&'a str, usize)> {
        match self {
            Self::Recorded(recorded) => Some((weight, recorded.columns(weight)?)),
            Self::Text(text) => {
                let group = text.model.groups().find(|it| it.iter().any(|it| it.name == weight))?;
                Some((&group[0].name, group[0].weights.columns))
            }
        }
    }

    /// What it will tell of the inputs of a weight that has this many columns.
    pub fn knows(&self, weight: &str, columns: usize) -> Result<Option<Known>> {
        match self {
            Self::Recorded(recorded) => recorded.knows(weight, columns),
            Self::Text(text) => {
                let known = Known { tokens: text.tokens.ids.len(), has_hessian: true, steps: 1 };
                Ok(text.model.groups().flatten().any(|it| it.name == weight).then_some(known))
            }
        }
    }
}

impl Hash for Calibration {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Text(text) => (&text.tokens, &text.model).hash(state),
            Self::Recorded(recorded) => recorded.source.hash(state),
        }
    }
}
