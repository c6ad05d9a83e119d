//! Where statistics come from: a text that the model is run over, or a file.

use std::hash::{Hash, Hasher};
use std::path::Path;

use super::recorded::Recorded;
use super::statistics::Known;
use crate::error::Result;
use crate::model::member_name;
use crate::runtime::Text;

pub enum Calibration {
    Text(Box<Text>),
    Recorded(Recorded),
}

impl Calibration {
    pub fn text(&self) -> Option<&Text> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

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
            Self::Text(text) => text.inputs.get(weight).map(|it| (&*it.owner, it.columns)),
        }
    }

    /// The number of the expert, if this weight is one's.
    pub fn expert_of(&self, weight: &str) -> Option<usize> {
        let Self::Text(text) = self else { return None };
        text.inputs.get(weight).filter(|it| it.is_expert)?.member
    }

    /// Whether it tells of each matrix of this stack.
    pub fn knows_members(&self, stack: &str) -> bool {
        matches!(self, Self::Text(text) if text.inputs.contains_key(&member_name(stack, 0)))
    }

    /// What it will tell of the inputs of a weight that has this many columns.
    pub fn knows(&self, weight: &str, columns: usize) -> Result<Option<Known>> {
        match self {
            Self::Recorded(recorded) => recorded.knows(weight, columns),
            Self::Text(text) => Ok(text.inputs.get(weight).map(|it| Known {
                tokens: it.tokens,
                has_hessian: it.is_expert || it.member.is_none(),
                steps: 1,
            })),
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
