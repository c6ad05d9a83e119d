//! Whether the groups of a format divide the rows of a weight.

use std::collections::HashSet;

use super::fused::pattern_with_siblings;
use super::{Choice, Quantized};
use crate::container::Fault;
use crate::container::checkpoint::Tensor;
use crate::error::terms::{BLOCK_SIZE, EXCLUDE, PER_CHANNEL};
use crate::format::Scaling;
use crate::format::scheme::ActivationScale;
use crate::model::anatomy::{Anatomy, Quirk, leaf_of, module_of};
use crate::recipe::catalog::Layout;

/// What the length of a row has to be a multiple of.
pub fn row_unit(Quantized { scheme, format, .. }: Quantized) -> usize {
    match (format.scaling, scheme.activations().map(|it| it.scale)) {
        // MindIE-SD reads these scales in pairs.
        (Scaling::DualMx, _) => 64,
        (_, Some(ActivationScale::PerGroup(len))) => len,
        (Scaling::Tensor | Scaling::Row | Scaling::Block, _) => 1,
        _ => format.group_len(),
    }
}

pub fn check_groups(anatomy: &Anatomy, choices: &[Choice], layout: Layout) -> Result<(), Fault> {
    let quantized = || choices.iter().filter_map(|choice| Some((choice.tensor, choice.to?)));
    // The blocks of bitsandbytes run on from one row into the next.
    let is_flat = |it: &Tensor| layout == Layout::BitsAndBytes && it.view.is_none();
    let length = |it: &Tensor| it.shape[1] * if is_flat(it) { it.shape[0] } else { 1 };
    let misfits =
        || quantized().filter(|(tensor, it)| !length(tensor).is_multiple_of(row_unit(*it)));
    let Some((tensor, misfit)) = misfits().next() else { return Ok(()) };
    let is_adjustable = |it: &Quantized| {
        layout == Layout::CompressedTensors && matches!(it.format.scaling, Scaling::Group(_))
    };
    let divides_all = |size: &usize| {
        quantized().filter(|it| is_adjustable(&it.1)).all(|it| it.0.shape[1].is_multiple_of(*size))
    };
    let leaf = |tensor| module_of(tensor).map(leaf_of);
    let leaves: HashSet<_> = misfits().map(|it| leaf(it.0)).collect();
    let needs_other_type = if is_adjustable(&misfit) {
        // With smaller groups it would still be packed, and not load.
        anatomy.has(Quirk::ReadsWeights) && !anatomy.suits_vllm
    } else {
        quantized().all(|it| leaves.contains(&leaf(it.0)))
    };
    // vLLM's kernels have no groups of 16.
    let remedy = match [128, 64, 32].into_iter().find(divides_all) {
        _ if needs_other_type => "choose FP8_DYNAMIC, which scales per channel".into(),
        _ if !is_adjustable(&misfit) => {
            let pattern = pattern_with_siblings(misfits().filter_map(|it| module_of(it.0)));
            format!(
                "{EXCLUDE} '{pattern}' leaves such layers out, or take a type that scales per channel"
            )
        }
        Some(size) => format!("{BLOCK_SIZE} {size} divides every layer"),
        None => format!("{PER_CHANNEL} fits every layer"),
    };
    let problem = format!(
        "groups of {} do not divide the {} {} of tensor '{}'; {remedy}",
        row_unit(misfit),
        length(tensor),
        if is_flat(tensor) { "weights" } else { "columns" },
        tensor.name
    );
    Err(Fault::naming(&tensor.name, problem))
}
