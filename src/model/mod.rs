//! A model apart from its container: a family, hyperparameters, a vocabulary, and tensors that
//! each have a role and a layer.

pub mod anatomy;
mod config;
mod families;
mod hyperparameters;
mod import;
pub mod jinja;
mod names;
mod role;
pub mod source;
pub mod vocabulary;

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::{Index, Range, RangeInclusive};
use std::path::PathBuf;
use std::slice;

use crate::backend::fake_quant::FakeQuant;
use crate::error::Result;
use crate::tensor::Matrix;
pub use families::{Activation, Family, Layout, Norm, Positions, SIGMOID};
pub use hyperparameters::{
    Heads, Hyperparameters, Latent, LayerShape, Mixer, Pairs, Rope, RopeScaling,
};
pub use import::{missing, stray};
pub use names::{LayerName, bias_of, gguf_name_of, has_part, member_name};
pub use role::{Part, Role};

/// A transformer whose tensors are known to fit each other.
pub struct Transformer {
    /// The file or the folder, for messages.
    pub path: PathBuf,
    pub family: &'static Family,
    pub hyperparameters: Hyperparameters,
    /// What comes before and after the layers.
    pub outer: Modules,
    pub layers: Vec<Modules>,
    /// How modules round their input, by name. Only a model that is being judged has any.
    pub fake_quants: HashMap<String, FakeQuant>,
}

/// In the order of their roles. Indexing is for the roles that the family always has.
pub struct Modules(Vec<Module>);

/// Each half of a layer adds its output to the hidden state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Half {
    /// Attention, or what takes its place.
    Mixer,
    FeedForward,
}

impl Half {
    pub const BOTH: [Self; 2] = [Self::Mixer, Self::FeedForward];
}

/// A linear layer, a stack of them, an embedding, or a vector such as a norm.
#[derive(Clone, Hash)]
pub struct Module {
    pub role: Role,
    pub layer: Option<usize>,
    /// What its container calls its weight.
    pub name: String,
    /// A row for each output. A vector is one row.
    pub weights: Matrix,
    /// For a stack, how many matrices lie one after the other in `weights`: one for each expert or
    /// for each head.
    pub stacked: Option<usize>,
    /// A row for each matrix.
    pub bias: Option<Matrix>,
}

impl Transformer {
    pub fn embedding(&self) -> &Module {
        &self.outer[Role::Embedding]
    }

    /// The length of a token's hidden state.
    pub fn width(&self) -> usize {
        self.embedding().weights.columns
    }

    /// The module that gives the logits, which is the embedding if the two are tied.
    pub fn head(&self) -> &Module {
        self.outer.get(Role::Output).unwrap_or(self.embedding())
    }

    /// The linear modules by the input that they share, in the order in which they run.
    pub fn groups(&self) -> impl Iterator<Item = &[Module]> {
        self.layers.iter().flat_map(Modules::groups).chain([slice::from_ref(self.head())])
    }

    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        [&self.outer].into_iter().chain(&self.layers).flat_map(Modules::iter)
    }

    /// The first module of this role, in any layer.
    pub fn find(&self, role: Role) -> Option<&Module> {
        self.modules().find(|module| module.role == role)
    }
}

/// Covers all that it computes with.
impl Hash for Transformer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        format!("{} {:?}", self.family.name, self.hyperparameters).hash(state);
        self.modules().for_each(|module| module.hash(state));
    }
}

impl Modules {
    pub fn iter(&self) -> impl Iterator<Item = &Module> {
        self.0.iter()
    }

    pub fn get(&self, role: Role) -> Option<&Module> {
        self.between(role..=role).first()
    }

    /// The linear modules of a dense layer by the input that they share, in the order in which they
    /// run.
    pub fn dense_groups(&self) -> [&[Module]; 4] {
        use Role::*;
        [Qkv..=Value, AttentionOutput..=AttentionOutput, Gate..=GateUp, Down..=Down]
            .map(|it| self.between(it))
    }

    /// The same for a layer of any kind.
    pub fn groups(&self) -> impl Iterator<Item = &[Module]> {
        Half::BOTH.into_iter().flat_map(|half| self.groups_in(half))
    }

    pub fn groups_in(&self, half: Half) -> impl Iterator<Item = &[Module]> {
        use Role::*;
        let (shared, alone) = match half {
            Half::Mixer => (
                [Qkv..=Value, DeltaQkv..=DeltaGate, BetaAlpha..=Alpha],
                [QueryA, QueryB, KvA, KeyB, ValueB, AttentionOutput, DeltaOutput],
            ),
            Half::FeedForward => (
                [Gate..=GateUp, ExpertGate..=ExpertGateUp, SharedGate..=SharedUp],
                [Down, Router, ExpertDown, SharedRouter, SharedDown, PerLayerGate, PerLayerOutput],
            ),
        };
        let roles = shared.into_iter().chain(alone.map(|role| role..=role));
        roles.map(|it| self.between(it)).filter(|group| !group.is_empty())
    }

    fn between(&self, roles: RangeInclusive<Role>) -> &[Module] {
        let start = self.0.partition_point(|it| it.role < *roles.start());
        &self.0[start..self.0.partition_point(|it| it.role <= *roles.end())]
    }
}

impl Index<Role> for Modules {
    type Output = Module;

    fn index(&self, role: Role) -> &Module {
        self.get(role).expect("the importer has found every module that the family needs")
    }
}

impl Module {
    pub fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.weights.read_rows(&self.name, rows)
    }

    pub fn read_bias(&self) -> Result<Option<Vec<f32>>> {
        self.bias.as_ref().map(|bias| bias.read_all(&bias_of(&self.name))).transpose()
    }

    pub fn is_experts(&self) -> bool {
        self.stacked.is_some() && self.role.part() == Part::Experts
    }

    /// One matrix of a stack.
    pub fn member(&self, index: usize) -> Self {
        let rows = self.weights.rows / self.stacked.unwrap_or(1);
        Self {
            name: member_name(&self.name, index),
            weights: self.weights.slice(index * rows..(index + 1) * rows),
            stacked: None,
            bias: self.bias.as_ref().map(|bias| bias.slice(index..index + 1)),
            ..*self
        }
    }

    /// The matrix itself, or one of a stack.
    pub fn matrix(&self, member: usize) -> Self {
        if self.stacked.is_some() { self.member(member) } else { self.clone() }
    }

    /// Some of the outputs of a linear layer.
    pub fn outputs(&self, rows: Range<usize>) -> Self {
        Self {
            name: member_name(&self.name, rows.start),
            bias: self.bias.clone().map(|bias| bias.with_columns(rows.clone().collect())),
            weights: self.weights.slice(rows),
            ..*self
        }
    }

    pub fn gguf_name(&self) -> String {
        self.role.gguf_name(self.layer)
    }
}
