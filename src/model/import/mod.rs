//! Fills a [`Transformer`] from a container.
//!
//! A [`Fault`] from here names what the model has or lacks, in words that follow "a model with".

mod checkpoint;
mod ggml;
mod gguf;
mod gguf_keys;
mod rearrange;
mod rope;
mod score_factor;
mod shapes;

use std::path::Path;

use super::{Family, Hyperparameters, Module, Modules, Norm, Part, Transformer, bias_of};
use crate::container::Fault;
use crate::model::Role;
use crate::tensor::Matrix;
use shapes::{Need, Sizes};

/// A container's tensors. Those that are never asked for belong to a feature that would otherwise
/// be ignored.
trait Tensors {
    /// In the order and the orientation of GGUF.
    fn module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        model: &Hyperparameters,
    ) -> Result<Option<Module>, Fault>;

    /// What the container would call the weight.
    fn name_of(&self, role: Role, layer: Option<usize>) -> String;

    fn left_over(&self) -> Option<&str>;
}

fn assemble(
    path: &Path,
    family: &'static Family,
    hyperparameters: Hyperparameters,
    tensors: &mut impl Tensors,
) -> Result<Transformer, Fault> {
    let roles: Vec<_> = Role::ALL.iter().copied().filter(|&role| family.has(role)).collect();
    let mut sizes = Sizes::default();
    let mut modules_of = |layer: Option<usize>| {
        let mut modules = Vec::new();
        for &role in roles.iter().filter(|role| (role.part() == Part::Outer) == layer.is_none()) {
            let need = shapes::need(family, &hyperparameters, role, layer);
            let found =
                (need != Need::Absent).then(|| tensors.module(role, layer, &hyperparameters));
            let Some(module) = found.transpose()?.flatten() else {
                if need == Need::Required {
                    return Err(missing(&tensors.name_of(role, layer)));
                }
                continue;
            };
            sizes.check(&module, &hyperparameters)?;
            match (role.is_norm().then_some(family.norm == Norm::Layer), &module.bias) {
                (Some(true), None) => return Err(missing(&bias_of(&module.name))),
                (Some(false), Some(_)) => return Err(stray(&bias_of(&module.name))),
                _ => modules.push(module),
            }
        }
        Ok(Modules(modules))
    };
    let outer = modules_of(None)?;
    let layers =
        (0..hyperparameters.layers.len()).map(Some).map(modules_of).collect::<Result<_, _>>()?;
    match tensors.left_over() {
        Some(name) => Err(stray(name)),
        None => Ok(Transformer {
            path: path.into(),
            family,
            hyperparameters,
            outer,
            layers,
            fake_quants: Default::default(),
        }),
    }
}

pub fn missing(tensor: &str) -> Fault {
    Fault::naming(tensor, format!("no tensor '{tensor}'"))
}

pub fn stray(tensor: &str) -> Fault {
    Fault::naming(tensor, format!("the tensor '{tensor}'"))
}

fn misfit(name: &str, matrix: &Matrix) -> Fault {
    let Matrix { rows, columns, format, .. } = matrix;
    let size = format!("{rows} by {columns} in {format}");
    Fault::naming(
        name,
        format!("a tensor '{name}' of {size}, which does not fit the rest of the model"),
    )
}
