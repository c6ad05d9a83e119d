//! A model apart from its container: a family, hyperparameters, a vocabulary, and tensors that
//! each have a role and a layer.

mod families;
pub mod guess;
mod hyperparameters;
mod import;
mod names;
mod role;
pub mod vocabulary;

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::path::PathBuf;
use std::slice;

use crate::error::Result;
use crate::tensor::Matrix;
pub use families::{Family, FeedForward, Norm, Positions};
pub use hyperparameters::{Heads, Hyperparameters, Pairs, Rope, RopeScaling};
pub use names::{LayerName, bias_of, gguf_name_of, has_part};
pub use role::Role;

/// A decoder-only transformer whose tensors are known to fit each other.
pub struct Transformer {
    /// The file or the folder, for messages.
    pub path: PathBuf,
    pub family: &'static Family,
    pub hyperparameters: Hyperparameters,
    pub embedding: Module,
    pub positions: Option<Module>,
    pub layers: Vec<DecoderLayer>,
    pub final_norm: Module,
    /// None if the embedding also gives the logits.
    pub output: Option<Module>,
}

pub struct DecoderLayer {
    pub attention_norm: Module,
    /// Queries, keys and values, or one module for all three.
    pub attention_inputs: Vec<Module>,
    /// For each head of the queries and of the keys.
    pub head_norms: Option<[Module; 2]>,
    pub attention_output: Module,
    pub ffn_norm: Module,
    /// The gate, if there is one, and the up projection.
    pub ffn_inputs: Vec<Module>,
    pub ffn_output: Module,
}

/// A linear layer, an embedding or a norm.
#[derive(Hash)]
pub struct Module {
    pub role: Role,
    pub layer: Option<usize>,
    /// What its container calls its weight.
    pub name: String,
    /// A row for each output. A norm has one row.
    pub weights: Matrix,
    /// One row.
    pub bias: Option<Matrix>,
}

impl Transformer {
    /// The length of a token's hidden state.
    pub fn width(&self) -> usize {
        self.embedding.weights.columns
    }

    /// The module that gives the logits.
    pub fn head(&self) -> &Module {
        self.output.as_ref().unwrap_or(&self.embedding)
    }

    /// The linear modules by the input that they share, in the order in which they run.
    pub fn groups(&self) -> impl Iterator<Item = &[Module]> {
        self.layers.iter().flat_map(DecoderLayer::groups).chain([slice::from_ref(self.head())])
    }

    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        let ends = [&self.embedding, &self.final_norm].into_iter();
        let ends = ends.chain(&self.positions).chain(&self.output);
        ends.chain(self.layers.iter().flat_map(DecoderLayer::modules))
    }
}

/// Covers all that it computes with.
impl Hash for Transformer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        format!("{} {:?}", self.family.name, self.hyperparameters).hash(state);
        self.modules().for_each(|module| module.hash(state));
    }
}

impl DecoderLayer {
    /// The linear modules by the input that they share, in the order in which they run.
    pub fn groups(&self) -> [&[Module]; 4] {
        [
            &self.attention_inputs,
            slice::from_ref(&self.attention_output),
            &self.ffn_inputs,
            slice::from_ref(&self.ffn_output),
        ]
    }

    fn modules(&self) -> impl Iterator<Item = &Module> {
        let norms = [&self.attention_norm, &self.ffn_norm].into_iter();
        norms.chain(self.head_norms.iter().flatten()).chain(self.groups().into_iter().flatten())
    }
}

impl Module {
    pub fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.weights.read_rows(&self.name, rows)
    }

    pub fn read_bias(&self) -> Result<Option<Vec<f32>>> {
        self.bias.as_ref().map(|bias| bias.read_all(&self.bias_name())).transpose()
    }

    pub fn bias_name(&self) -> String {
        bias_of(&self.name)
    }

    /// What GGUF calls it, before `.weight` or `.bias`.
    pub fn gguf_name(&self) -> String {
        self.role.gguf_name(self.layer)
    }
}
