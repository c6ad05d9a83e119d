//! Recipes, which choose the type of each tensor. The table of cases covers `llama.cpp`.

mod acestep;
mod choice;
mod diffusion;
mod generic;
mod later_builds;
mod mmproj;
mod rules;
mod saved;

use std::collections::HashMap;

use super::cases::peer_blocks;
use super::fixtures::file::Gguf;
use super::fixtures::models::{self, FFN_UP};
use super::fixtures::tensor::{Dtype, Tensor};

/// Tensors that all hold the same 4,096 weights, for which the peer's blocks are on record.
///
/// The peer refuses the files that these recipes are for, but can vouch for their bytes this way.
struct KnownWeights {
    source: Tensor,
    blocks_by_type: HashMap<&'static str, Vec<u8>>,
}

impl KnownWeights {
    fn new() -> Self {
        Self { source: models::ordinary().remove(FFN_UP), blocks_by_type: HashMap::new() }
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Tensor {
        assert_eq!(shape.iter().product::<usize>(), self.source.weight_count());
        Tensor { name: name.to_owned(), shape: shape.to_vec(), ..self.source.clone() }
    }

    /// What a tensor from [`Self::tensor`] must become in a type.
    fn quantized(&mut self, tensor: &Tensor, tensor_type: &'static str) -> Tensor {
        let blocks = self.blocks_by_type.entry(tensor_type);
        let data = blocks.or_insert_with(|| peer_blocks(tensor_type)).clone();
        Tensor { dtype: Dtype::named(tensor_type), data, ..tensor.clone() }
    }
}

fn model_of(architecture: &str, tensors: Vec<Tensor>) -> Gguf {
    let mut model = Gguf { tensors, ..Gguf::new() };
    model.set("general.architecture", architecture);
    model
}
