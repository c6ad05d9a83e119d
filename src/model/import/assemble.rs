//! Asks a container for each module that a model should have, and checks what it gets.

use std::collections::HashMap;
use std::path::Path;

use super::faults::{missing, stray};
use super::shapes::{Presence, Sizes, presence};
use crate::container::Fault;
use crate::model::family::Family;
use crate::model::hyperparameters::Hyperparameters;
use crate::model::module::{Module, Modules};
use crate::model::names::bias_of;
use crate::model::role::{Part, Role};
use crate::model::transformer::Transformer;

/// A container's tensors, which are used up as they are taken.
pub trait TensorPool {
    /// Takes the module of this role, with GGUF's orientation and order of rows. None if the
    /// container lacks it.
    fn take_module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        model: &Hyperparameters,
    ) -> Result<Option<Module>, Fault>;

    /// What the container would call the weight.
    fn name_of(&self, role: Role, layer: Option<usize>) -> String;

    /// The name of a tensor that was never taken, if any. Such a tensor belongs to a feature that
    /// requant would otherwise silently ignore.
    fn left_over(&self) -> Option<&str>;
}

pub fn assemble(
    path: &Path,
    family: &'static Family,
    hyperparameters: Hyperparameters,
    tensors: &mut impl TensorPool,
) -> Result<Transformer, Fault> {
    let mut sizes = Sizes::new(family, &hyperparameters);
    let mut modules_of = |layer| take_modules(family, &hyperparameters, layer, tensors, &mut sizes);
    let outer = modules_of(None)?;
    let layers = (0..hyperparameters.layers.len()).map(|layer| modules_of(Some(layer)));
    let layers = layers.collect::<Result<_, _>>()?;
    if let Some(name) = tensors.left_over() {
        return Err(stray(name));
    }
    let fake_quants = HashMap::new();
    Ok(Transformer { path: path.into(), family, hyperparameters, outer, layers, fake_quants })
}

/// Takes the modules of one layer, or with no `layer` those outside the layers.
pub fn take_modules(
    family: &Family,
    hyperparameters: &Hyperparameters,
    layer: Option<usize>,
    tensors: &mut impl TensorPool,
    sizes: &mut Sizes,
) -> Result<Modules, Fault> {
    let is_of_family = |role: &Role| family.has(*role) || role.part() == Part::Mtp;
    let is_here = |role: &Role| (role.part() == Part::Outer) == layer.is_none();
    let mut modules = Vec::new();
    for role in Role::ALL.iter().copied().filter(is_here).filter(is_of_family) {
        let mut presence = presence(family, hyperparameters, role, layer);
        if presence == Presence::Required && family.has(Role::ExpertGateUp) {
            presence = presence_among_fused_experts(role, &modules);
        }
        if presence == Presence::Absent {
            continue;
        }
        if let Some(module) = tensors.take_module(role, layer, hyperparameters)? {
            sizes.check(&module)?;
            check_bias_of_norm(family, &module)?;
            modules.push(module);
        } else if presence == Presence::Required {
            return Err(missing(&tensors.name_of(role, layer)));
        }
    }
    Ok(Modules::new(modules))
}

/// A layer of Gemma 4 has its experts' gate and up either as two stacks or fused into one. The gate
/// is looked for first, so the modules that are already `found` tell which form the layer has.
fn presence_among_fused_experts(role: Role, found: &[Module]) -> Presence {
    let has_separate_gate = found.iter().any(|module| module.role == Role::ExpertGate);
    match role {
        Role::ExpertGate => Presence::Optional,
        Role::ExpertUp if !has_separate_gate => Presence::Absent,
        Role::ExpertGateUp if has_separate_gate => Presence::Absent,
        _ => Presence::Required,
    }
}

fn check_bias_of_norm(family: &Family, module: &Module) -> Result<(), Fault> {
    if !module.role.is_norm() {
        return Ok(());
    }
    match (family.norm.has_bias(), &module.bias) {
        (true, None) => Err(missing(&bias_of(&module.name))),
        (false, Some(_)) => Err(stray(&bias_of(&module.name))),
        _ => Ok(()),
    }
}
