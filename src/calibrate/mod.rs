//! What a model's linear layers take in: measured by running it over a text, or read from a file.

mod attention;
mod forward;
mod inputs;
mod memory;
mod network;
mod product;
mod recorded;
mod tokens;
mod vocabulary;

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::container::Container;
use crate::error::Result;

pub use forward::Pass;
pub use inputs::{Inputs, Known};
pub use memory::hessian_bytes;
pub use network::{Linear, Network, imatrix_name};
pub use recorded::Recorded;
use tokens::Tokens;

/// By the name of the weight. Layers that share their input share its statistics.
pub type Statistics = HashMap<String, Arc<Inputs>>;

pub enum Calibration {
    Text(Box<Text>),
    Recorded(Recorded),
}

/// A text, and the model to run over it.
pub struct Text {
    pub path: PathBuf,
    pub network: Network,
    pub tokens: Tokens,
}

impl Text {
    pub fn open(
        model: &Container,
        path: &Path,
        tokenizer: Option<&Path>,
        chunks: Option<usize>,
    ) -> Result<Self> {
        let network = Network::of(model)?;
        let tokens = Tokens::read(path, &vocabulary::open(model, tokenizer)?, &network, chunks)?;
        Ok(Self { path: path.into(), network, tokens })
    }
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
                let groups = text.network.blocks.iter().flat_map(|block| block.groups());
                let mut groups = groups.chain([std::slice::from_ref(&text.network.head)]);
                let group = groups.find(|group| group.iter().any(|it| it.name == weight))?;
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
                Ok(text.network.takes_input(weight).then_some(known))
            }
        }
    }
}

impl Hash for Calibration {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Text(text) => (&text.tokens, &text.network.identity).hash(state),
            Self::Recorded(recorded) => recorded.source.hash(state),
        }
    }
}
