//! A model as llama.cpp reads it from a GGUF file.

use super::assemble::{TensorPool, assemble};
use super::gguf_hyperparameters::{GgufTensors, read_hyperparameters};
use crate::container::gguf::Gguf;
use crate::container::{Fault, Problem};
use crate::model::families;
use crate::model::family::Family;
use crate::model::gguf_keys::GgufKeys;
use crate::model::hyperparameters::Hyperparameters;
use crate::model::module::Module;
use crate::model::names::{LayerName, bias_of};
use crate::model::role::{Role, Usage};
use crate::model::structure::LayerPattern;
use crate::model::transformer::Transformer;

pub fn from_gguf(file: &Gguf) -> Result<Transformer, Fault> {
    let mut tensors: GgufTensors =
        file.tensors.iter().map(|tensor| (tensor.name().into(), tensor)).collect();
    let keys = GgufKeys::read(&file.metadata)?;
    let family = family_of(&file.metadata.architecture(), &keys, &tensors)?;
    let hyperparameters = read_hyperparameters(&keys, family, &mut tensors)?;
    // The layers for multi-token prediction come last, and never run.
    let mtp_layers = hyperparameters.layers.len()..keys.block_count.need()?;
    tensors.retain(|name, _| !LayerName::in_gguf(name).is_some_and(|it| mtp_layers.contains(&it)));
    assemble(&file.path, family, hyperparameters, &mut tensors)
}

/// Finds the family of a GGUF file. Llama and Mixtral share an architecture, and so do DeepSeek V2
/// and V3, so it picks the first family that has roles for the file's router, router bias and
/// shared expert, if the file has those. OLMo 3 differs from OLMo 2 by its sliding window.
fn family_of(
    architecture: &str,
    keys: &GgufKeys,
    tensors: &GgufTensors,
) -> Result<&'static Family, Problem> {
    let is_in_file = |role: &Role| {
        let ending = role.gguf_name(None);
        tensors.keys().any(|name| name.ends_with(&ending))
    };
    let telling = [Role::Router, Role::RouterBias, Role::SharedDown];
    let needed: Vec<_> = telling.into_iter().filter(is_in_file).collect();
    let candidates = families::with_architecture(architecture);
    let has_window = keys.sliding_window.value > Some(0);
    let fitting = candidates
        .iter()
        .filter(|family| needed.iter().all(|&role| family.has(role)))
        .min_by_key(|family| has_window && family.layer_pattern == LayerPattern::Full);
    let family = fitting.or(candidates.first()).copied();
    family.ok_or_else(|| families::unknown_architecture(architecture))
}

impl TensorPool for GgufTensors<'_> {
    fn take_module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        _: &Hyperparameters,
    ) -> Result<Option<Module>, Fault> {
        let name = role.gguf_name(layer);
        let Some(tensor) = self.remove(&name) else { return Ok(None) };
        let mut module = Module::new(role, layer, name, tensor.matrix.clone());
        module.bias = self.remove(&bias_of(&module.name)).map(|bias| bias.matrix.clone());
        // A stack of one matrix has no third dimension in the file.
        if tensor.dimension(2) > 1 || role.usage() == Usage::Stack {
            module.stacked = Some(tensor.dimension(2));
        }
        Ok(Some(module))
    }

    fn name_of(&self, role: Role, layer: Option<usize>) -> String {
        role.gguf_name(layer)
    }

    fn left_over(&self) -> Option<&str> {
        self.keys().map(String::as_str).min()
    }
}
