//! The layout that MindIE-SD loads: one file of weights, and a label for each of its tensors.

use std::collections::HashMap;

use serde_json::Map;

use super::Draft;
use crate::container::Problem;
use crate::container::checkpoint::{Checkpoint, Dtype};
use crate::export::checkpoint::calibrated::Measured;
use crate::export::checkpoint::tensors::{Part, Stored};
use crate::export::stored::Content;
use crate::format::scheme::{Data, Method};
use crate::format::{Code, Field, Minifloat, Precision, Scaling};
use crate::model::anatomy::module_of;
use crate::recipe::checkpoint::{Choice, Quantized, Settings};

const FLOAT: &str = "FLOAT";

/// Of the branch that stays in floating point. This is msModelSlim's default.
const RANK: usize = 32;

pub fn fill(
    draft: &mut Draft,
    model: &Checkpoint,
    settings: &Settings,
    choices: &[Choice],
    steps: usize,
) -> Result<(), Problem> {
    let quantized: HashMap<_, _> =
        choices.iter().filter_map(|it| module_of(it.tensor).zip(it.to)).collect();
    let type_name = settings.type_name;
    let mut labels = Map::from_iter([("model_quant_type".into(), type_name.into())]);
    for choice in choices {
        let (module, role) = choice.tensor.name.rsplit_once('.').unwrap_or_default();
        let (mut stored, label) = match quantized.get(module) {
            Some(&it) if role == "weight" => {
                (Stored::new(choice, parts(module, &choice.tensor.shape, it, steps)), it.type_name)
            }
            Some(_) if role == "bias" => (Stored::unquantized(choice, Some(Precision::F32)), FLOAT),
            _ => (Stored::unquantized(choice, settings.cast_of(choice.tensor)), FLOAT),
        };
        let label_of =
            |part: &Part| if part.header.name.contains(".svd_lowrank_") { FLOAT } else { label };
        labels.extend(
            stored.parts.iter().map(|part| (part.header.name.to_string(), label_of(part).into())),
        );

        let attention = module
            .strip_suffix(".q_proj")
            .or(module.strip_suffix(".to_q"))
            .or(module.strip_suffix(".q"));
        if let Some(attention) =
            attention.filter(|_| role == "weight" && settings.base.scheme.attention.is_some())
        {
            labels.insert(format!("{attention}.quant_type"), type_name.into());
            let (size, precision) =
                (head_size(model)?, choice.tensor.dtype.precision().unwrap_or(Precision::F32));
            for name in ["q_rot", "k_rot"].map(|it| format!("{attention}.{it}")) {
                labels.insert(name.clone(), type_name.into());
                let rotation = Content::Bytes(precision.format().to_bytes(&hadamard(size)).into());
                stored.parts.push(Part::named(name, precision, &[size, size], rotation));
            }
        }
        draft.tensors.push(stored);
    }
    if settings.base.scheme.attention.is_some()
        && !labels.keys().any(|key| key.ends_with(".quant_type"))
    {
        return Err("there is nothing to label: no module has a q_proj, a to_q or a q".into());
    }
    let suffix = type_name.to_lowercase();
    draft.single_file = Some(format!("quant_model_weight_{suffix}.safetensors"));
    draft.documents.push((format!("quant_model_description_{suffix}.json"), labels.into()));
    Ok(())
}

fn parts(
    module: &str,
    shape: &[usize],
    Quantized { format, scheme, .. }: Quantized,
    steps: usize,
) -> Vec<Part> {
    let part = |suffix: &str, dtype: Dtype, shape: &[usize], content| {
        Part::named(format!("{module}.{suffix}"), dtype, shape, content)
    };
    let (rows, columns) = (shape[0], shape[1]);
    let [codes, scales, outer_scales] =
        [Field::Codes, Field::Scales, Field::OuterScales].map(Content::rows_of);
    let measured = |suffix, dtype, shape: &[usize], what| {
        part(suffix, dtype, shape, Content::Blank).measuring(what)
    };
    if let Code::Int { .. } = format.code {
        let mut parts = vec![part("weight", Dtype::I8, shape, codes)];
        if scheme.data() != Data::Ranges {
            parts.push(part("weight_scale", Dtype::F32, &[rows, 1], scales));
            parts.push(part("weight_offset", Dtype::F32, &[rows, 1], Content::Blank));
        }
        if scheme.data() != Data::None {
            let (one, each) = ([steps, 1], [steps, rows]);
            let axis = usize::from(scheme.data() == Data::Ranges);
            parts.extend([
                measured("input_scale", Dtype::F32, &one[axis..], Measured::InputScale),
                measured("input_offset", Dtype::F32, &one[axis..], Measured::InputOffset),
                measured("deq_scale", Dtype::F32, &each[axis..], Measured::OutputScales),
                measured("quant_bias", Dtype::I32, &each[axis..], Measured::IntegerBias),
            ]);
        }
        return parts;
    }
    let mut parts = vec![
        match format.code {
            Code::Float(Minifloat::E4M3) => part("weight", Dtype::F8_E4M3, shape, codes),
            _ => part("weight", Dtype::U8, &[rows, columns / 2], codes),
        },
        part("weight_scale", Dtype::U8, &[rows, columns / 32], scales),
    ];
    if scheme.weights().is_some_and(|it| it.method == Method::LowRank) {
        let (dtype, rank) = (format.precision.into(), RANK.min(rows).min(columns));
        parts.push(measured("svd_lowrank_l1", dtype, &[rank, columns], Measured::LowRankInput));
        parts.push(measured("svd_lowrank_l2", dtype, &[rows, rank], Measured::LowRankOutput));
    }
    if format.scaling == Scaling::DualMx {
        let shape = [rows, columns.div_ceil(512), 1];
        parts.push(part("weight_dual_scale", Dtype::F32, &shape, outer_scales));
    }
    parts
}

fn head_size(model: &Checkpoint) -> Result<usize, Problem> {
    let count = |keys: &[&str]| model.first_setting::<usize>(keys);
    let mut size = count(&["head_dim", "attention_head_dim"])?;
    if size.is_none() {
        let (width, heads) =
            (count(&["hidden_size", "dim"])?, count(&["num_attention_heads", "num_heads"])?);
        size = width.zip(heads).and_then(|(width, heads)| width.checked_div(heads));
    }
    size.filter(|size| (1..=1024).contains(size))
        .ok_or("its config.json does not give the size of an attention head".into())
}

/// An orthogonal matrix that spreads each value over its neighbours, and so flattens outliers. For
/// a size that is no power of two, it has smaller ones along its diagonal.
fn hadamard(size: usize) -> Vec<f32> {
    let side = 1 << size.trailing_zeros();
    let element = |index: usize| {
        let (row, column) = (index / size, index % size);
        let sign =
            if (row & column & (side - 1)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        if row / side == column / side { sign / (side as f32).sqrt() } else { 0.0 }
    };
    (0..size * size).map(element).collect()
}
