//! A model as llama.cpp reads it from a GGUF file.

use std::collections::HashMap;

use super::{Tensors, assemble, gguf_keys};
use crate::container::gguf::{Gguf, GgufTensor};
use crate::container::{Fault, Problem};
use crate::model::{Family, Hyperparameters, LayerName, Module, Role, Transformer, bias_of};

impl Transformer {
    pub fn from_gguf(model: &Gguf) -> Result<Self, Fault> {
        let mut tensors: Named = model.tensors.iter().map(|it| (it.name().into(), it)).collect();
        let family = family_of(model, &tensors)?;
        let hyperparameters = gguf_keys::read(&model.metadata, family, &mut tensors)?;
        // The layers for multi-token prediction come last, and never run.
        let (layers, all) = (
            hyperparameters.layers.len(),
            model.metadata.hyperparameter("block_count").ok().flatten(),
        );
        tensors.retain(|name, _| {
            LayerName::in_gguf(name).is_none_or(|it| it < layers || Some(it) >= all)
        });
        assemble(&model.path, family, hyperparameters, &mut tensors)
    }
}

/// Llama and Mixtral share an architecture, and so do DeepSeek V2 and V3.
fn family_of(model: &Gguf, tensors: &Named) -> Result<&'static Family, Problem> {
    let architecture = model.metadata.architecture();
    let mut families = Family::ALL.into_iter().filter(|it| it.architecture == architecture);
    let has = |role: Role| tensors.keys().any(|name| name.ends_with(&role.gguf_name(None)));
    let fits = |it: &&Family| {
        [Role::Router, Role::RouterBias].into_iter().all(|role| it.has(role) || !has(role))
    };
    let family = families.clone().find(fits).or(families.next());
    family.ok_or_else(|| format!("the architecture '{architecture}'"))
}

pub type Named<'a> = HashMap<String, &'a GgufTensor>;

impl Tensors for Named<'_> {
    fn module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        _: &Hyperparameters,
    ) -> Result<Option<Module>, Fault> {
        let name = role.gguf_name(layer);
        let Some(tensor) = self.remove(&name) else { return Ok(None) };
        let bias = self.remove(&bias_of(&name)).map(|it| it.matrix.clone());
        let is_stack = tensor.dimension(2) > 1
            || name.ends_with("_exps.weight")
            || matches!(role, Role::KeyB | Role::ValueB);
        let stacked = is_stack.then(|| tensor.dimension(2));
        Ok(Some(Module { role, layer, name, weights: tensor.matrix.clone(), stacked, bias }))
    }

    fn name_of(&self, role: Role, layer: Option<usize>) -> String {
        role.gguf_name(layer)
    }

    fn left_over(&self) -> Option<&str> {
        self.keys().map(String::as_str).min()
    }
}
