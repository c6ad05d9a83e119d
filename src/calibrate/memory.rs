//! Estimates the peak memory of a calibration run.

use std::collections::BTreeMap;

use super::blocks::SLAB_WEIGHTS;
use super::input::Needs;
use super::schedule::{LayerSteps, Schedule, demands_of};
use super::step::Step;
use crate::backend::buffer::Reuse;
use crate::backend::effort::Effort;
use crate::engine::{MemoryNeed, cores};
use crate::error::terms::{CALIBRATE, CHUNKS, IMATRIX, TENSOR_TYPES};
use crate::method::gptq::{factoring_bytes, hessian_bytes};
use crate::model::{Modules, Transformer};
use crate::runtime::{EXPERTS_AT_ONCE, kept_input_bytes};

pub fn memory_need(schedule: &Schedule, threads: usize) -> MemoryNeed {
    let threads = threads.min(cores());
    let has_student = schedule.effort == Effort::Best;
    let layers = schedule.rounds().flat_map(|outputs| schedule.layers(outputs));
    let needs = layers.map(|layer| need_of_layer(&layer, has_student, threads));
    let for_layer = needs.max_by_key(|need| need.bytes).unwrap_or_default();
    let Some(text) = schedule.text() else { return for_layer };

    let passes = if has_student { 2 } else { 1 };
    let for_tokens = passes * text.bytes(threads);
    let for_student = if has_student {
        student_bytes(&text.model) + kept_input_bytes(&text.model, &text.tokens)
    } else {
        0
    };
    let for_vocabulary = text.tokenizer_bytes() + for_student;
    let in_buffers = for_layer.bytes.saturating_add(for_tokens);
    let bytes = in_buffers.saturating_add(Reuse::most_idle(in_buffers) + for_vocabulary);

    // Suggest the remedy for whichever part needs the most memory.
    if for_vocabulary > for_layer.bytes.max(for_tokens) {
        let remedy = format!("use an {IMATRIX} instead, which does not need to run the model");
        MemoryNeed { bytes, tensor: Some(text.model.head().name.clone()), remedy }
    } else if for_layer.bytes > for_tokens {
        MemoryNeed { bytes, ..for_layer }
    } else {
        MemoryNeed { bytes, tensor: None, remedy: format!("pass fewer {CHUNKS}") }
    }
}

/// The memory for one layer. Its Hessians are all summed in one pass, and kept until the layer is
/// encoded. Those of MoE experts are summed only a few at a time.
fn need_of_layer(layer: &LayerSteps, has_student: bool, threads: usize) -> MemoryNeed {
    let mut hessians = BTreeMap::new();
    for demand in demands_of(&layer.steps) {
        let is_in_first_turn = demand.input.id.member.is_none_or(|expert| expert < EXPERTS_AT_ONCE);
        if demand.needs == Needs::Hessian && is_in_first_turn {
            hessians.entry(demand.input.id).or_insert(demand);
        }
    }
    let sizes = hessians.values().map(|demand| hessian_bytes(demand.input.columns));
    let widest = hessians.values().map(|demand| demand.input.columns).max().unwrap_or(0);
    let for_hessians = if has_student {
        // With a student, there is one Hessian at a time, and a cross term of at most the same
        // size.
        hessian_bytes(widest).saturating_mul(2)
    } else {
        sizes.fold(0, u64::saturating_add)
    };
    let for_hessians = for_hessians.saturating_add(factoring_bytes(widest, threads));
    let edits = layer.steps.iter().map(|scheduled| match &scheduled.step {
        Step::Edit(edit) => edit.held_bytes(),
        Step::Encode(_) | Step::Record(_) => 0,
    });
    let bytes = edits.fold(for_hessians, u64::saturating_add);

    match hessians.into_values().max_by_key(|demand| demand.input.columns) {
        Some(widest) => MemoryNeed {
            bytes,
            tensor: Some(widest.tensor.into()),
            remedy: format!(
                "leave that tensor as it is with {TENSOR_TYPES} NAME=keep, or use an {IMATRIX} from {CALIBRATE}, which needs no Hessians"
            ),
        },
        None => MemoryNeed { bytes, tensor: None, remedy: "write fewer types at once".into() },
    }
}

/// The student's memory: a slab of weights in F32, its correction, as much again for the packed
/// operands and the idle buffers of their product, and the quantized blocks of the largest layer or
/// of the LM head. No format has more than 9 bits per weight.
fn student_bytes(model: &Transformer) -> u64 {
    let of_layer = |layer: &Modules| layer.iter().map(|module| module.weights.weights()).sum();
    let head = model.head().weights.weights();
    let most_weights = model.layers.iter().map(of_layer).fold(head, usize::max);
    (3 * size_of::<f32>() * most_weights.min(SLAB_WEIGHTS) + most_weights * 9 / 8) as u64
}
