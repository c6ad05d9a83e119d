//! A model's weights, each with its role.

use std::ops::{Index, Range, RangeInclusive};

use super::names::bias_of;
use super::role::{Half, Part, Role};
use super::structure::RowLayout;
use crate::error::Result;
use crate::tensor::Matrix;

/// A linear layer, a stack of them, an embedding, or a vector such as a norm.
#[derive(Clone, Hash)]
pub struct Module {
    pub role: Role,
    pub layer: Option<usize>,
    /// The name of the weight in its container.
    pub name: String,
    /// The weights, with a row for each output. A vector is one row.
    pub weights: Matrix,
    /// For a stack, how many matrices lie one after the other in `weights`: one for each expert or
    /// for each head.
    pub stacked: Option<usize>,
    /// The bias, with a row for each matrix of a stack.
    pub bias: Option<Matrix>,
    pub origin: Origin,
}

/// Where a module's weights are in its container. Two modules may be parts of one tensor, as the
/// gate and up of fused experts are.
#[derive(Clone, Hash)]
pub struct Origin {
    /// The name of the one tensor, or if each expert has its own tensor, the names of all of them.
    pub tensors: Vec<String>,
    /// The checkpoint's row layouts that were undone to get the module's `weights`, in the order of
    /// undoing.
    pub row_layouts: Vec<RowLayout>,
}

/// The modules of one layer, or those outside the layers, sorted by role. Indexing panics on a
/// missing role, so it is only for roles that the family always has.
pub struct Modules(Vec<Module>);

/// The roles of linear modules that share their input.
type Roles = RangeInclusive<Role>;

const fn alone(role: Role) -> Roles {
    role..=role
}

static MIXER_GROUPS: [Roles; 15] = [
    Role::Qkv..=Role::Value,
    Role::DeltaQkv..=Role::DeltaGate,
    Role::BetaAlpha..=Role::Alpha,
    alone(Role::QueryA),
    alone(Role::QueryB),
    alone(Role::KvA),
    alone(Role::KvB),
    alone(Role::KeyB),
    alone(Role::ValueB),
    alone(Role::AttentionOutput),
    alone(Role::DeltaOutput),
    alone(Role::ShortConvInput),
    alone(Role::ShortConvOutput),
    alone(Role::MambaInput),
    alone(Role::MambaOutput),
];

static FFN_GROUPS: [Roles; 12] = [
    Role::Gate..=Role::GateUp,
    alone(Role::LatentDown),
    Role::ExpertGate..=Role::ExpertGateUp,
    Role::SharedGate..=Role::SharedUp,
    alone(Role::Down),
    alone(Role::Router),
    alone(Role::ExpertDown),
    alone(Role::LatentUp),
    alone(Role::SharedRouter),
    alone(Role::SharedDown),
    alone(Role::PerLayerGate),
    alone(Role::PerLayerOutput),
];

impl Origin {
    /// Returns the name of the tensor that holds the module, or one `member` of its stack. The
    /// second value is the member's index within that tensor, or None if the tensor holds only that
    /// member.
    pub fn locate(&self, member: Option<usize>) -> (&str, Option<usize>) {
        match member {
            Some(expert) if self.tensors.len() > 1 => (&self.tensors[expert], None),
            _ => (&self.tensors[0], member),
        }
    }
}

impl Module {
    /// Makes a module from one whole tensor of a container, with no rearranging.
    pub(super) fn new(role: Role, layer: Option<usize>, name: String, weights: Matrix) -> Self {
        let origin = Origin { tensors: vec![name.clone()], row_layouts: Vec::new() };
        Self { role, layer, name, weights, stacked: None, bias: None, origin }
    }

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
        let (tensor, member) = self.origin.locate(Some(index));
        let name = if member.is_some() { format!("{tensor}[{index}]") } else { tensor.into() };
        let row_layouts = self.origin.row_layouts.clone();
        Self {
            name,
            weights: self.weights.slice(index * rows..(index + 1) * rows),
            stacked: None,
            bias: self.bias.as_ref().map(|bias| bias.slice(index..index + 1)),
            origin: Origin { tensors: vec![tensor.into()], row_layouts },
            ..*self
        }
    }

    /// Returns one matrix of a stack, or the module itself if it is not a stack.
    pub fn matrix(&self, member: usize) -> Self {
        if self.stacked.is_some() { self.member(member) } else { self.clone() }
    }

    /// Returns the part of a linear layer that computes these `rows` of its output.
    pub fn outputs(&self, rows: Range<usize>) -> Self {
        Self {
            name: format!("{}[{}]", self.name, rows.start),
            bias: self.bias.clone().map(|bias| bias.with_columns(rows.clone().collect())),
            weights: self.weights.slice(rows),
            origin: self.origin.clone(),
            ..*self
        }
    }

    pub fn gguf_name(&self) -> String {
        self.role.gguf_name(self.layer)
    }
}

impl Modules {
    pub(super) fn new(mut modules: Vec<Module>) -> Self {
        modules.sort_by_key(|module| module.role);
        Self(modules)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Module> {
        self.0.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Module> {
        self.0.iter_mut()
    }

    pub fn get(&self, role: Role) -> Option<&Module> {
        self.with_roles(&alone(role)).first()
    }

    pub fn has(&self, role: Role) -> bool {
        self.get(role).is_some()
    }

    /// Adds a module, in the place of any other with its role.
    pub(super) fn insert(&mut self, module: Module) {
        self.remove(module.role);
        let place = self.0.partition_point(|other| other.role < module.role);
        self.0.insert(place, module);
    }

    pub fn remove(&mut self, role: Role) {
        self.0.retain(|module| module.role != role);
    }

    /// The linear modules, grouped by the input that they share. A group comes after the groups
    /// that compute its input. The router comes after the experts' gate and up, since it only
    /// chooses their tokens.
    pub fn groups(&self) -> impl Iterator<Item = &[Module]> {
        Half::BOTH.into_iter().flat_map(|half| self.groups_in(half))
    }

    pub fn groups_in(&self, half: Half) -> impl Iterator<Item = &[Module]> {
        let groups: &[Roles] = match half {
            Half::Mixer => &MIXER_GROUPS,
            Half::FeedForward => &FFN_GROUPS,
        };
        groups.iter().map(|roles| self.with_roles(roles)).filter(|group| !group.is_empty())
    }

    fn with_roles(&self, roles: &Roles) -> &[Module] {
        let start = self.0.partition_point(|module| module.role < *roles.start());
        let end = self.0.partition_point(|module| module.role <= *roles.end());
        &self.0[start..end]
    }
}

impl Index<Role> for Modules {
    type Output = Module;

    fn index(&self, role: Role) -> &Module {
        self.get(role).expect("the importer has found every module that the family needs")
    }
}
