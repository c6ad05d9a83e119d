//! The layout of llmcompressor, which transformers and vLLM load.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::Draft;
use super::claims::{Claims, claims};
use crate::container::Problem;
use crate::container::checkpoint::Dtype;
use crate::export::checkpoint::calibrated::Measured;
use crate::export::checkpoint::tensors::{Part, Stored};
use crate::export::stored::Content;
use crate::format::scheme::{self, ActivationScale, Activations, Data, Number};
use crate::format::{Code, Field, Minifloat, Packing, Plane, Precision, Scaling};
use crate::model::anatomy::{Anatomy, Quirk, experts_of, module_of};
use crate::recipe::checkpoint::{Choice, Quantized, Settings};

pub fn fill(
    draft: &mut Draft,
    anatomy: &Anatomy,
    settings: &Settings,
    choices: &[Choice],
) -> Result<(), Problem> {
    let store = |choice: &Choice| match choice.to.zip(module_of(choice.tensor)) {
        Some((quantized, module)) => {
            Stored::new(choice, parts(module, &choice.tensor.shape, quantized))
        }
        None => Stored::unquantized(choice, settings.cast_of(choice.tensor)),
    };
    draft.config.insert("quantization_config".into(), config(anatomy, choices)?);
    draft.tensors = choices.iter().map(store).collect();

    let mut formats = choices.iter().filter_map(|choice| Some(choice.to?.format));
    if formats.any(|it| it.scale_precision().is_none() && it.precision != Precision::BF16) {
        draft.state_precision(Precision::BF16);
        draft.warnings.push("compressed-tensors decodes MX and NVFP4 only to bfloat16, so the config now loads the model as that".into());
    }
    Ok(())
}

fn parts(module: &str, shape: &[usize], Quantized { format, scheme, .. }: Quantized) -> Vec<Part> {
    let part = |suffix: &str, dtype: Dtype, shape: &[usize], content| {
        Part::named(format!("{module}.{suffix}"), dtype, shape, content)
    };
    let in_words = |field, packing| Content::Plane(Plane { field, packing });
    let (rows, columns, bits) = (shape[0], shape[1], format.code.stored_bits());
    let (codes, is_packed) =
        (Content::rows_of(Field::Codes), matches!(format.code, Code::Int { packed: true, .. }));
    let mut parts = vec![match format.code {
        _ if is_packed => part(
            "weight_packed",
            Dtype::I32,
            &[rows, (columns * bits).div_ceil(32)],
            in_words(Field::Codes, Packing::WordRows),
        ),
        Code::Int { .. } => part("weight", Dtype::I8, shape, codes),
        Code::Float(Minifloat::E4M3) => part("weight", Dtype::F8_E4M3, shape, codes),
        _ => part("weight_packed", Dtype::U8, &[rows, columns * bits / 8], codes),
    }];

    let grid = match format.scaling {
        Scaling::Tensor | Scaling::Row => [rows, 1],
        Scaling::Block => [rows.div_ceil(128), columns.div_ceil(128)],
        _ => [rows, columns / format.group_len()],
    };
    let scales = Content::rows_of(Field::Scales);
    let single =
        |suffix, precision: Precision, content| part(suffix, precision.into(), &[1], content);
    let tensor_scale =
        |suffix, it: Precision| single(suffix, it, Content::TensorScale(it.format()));
    parts.push(match format.scaling {
        Scaling::Tensor => tensor_scale("weight_scale", format.precision),
        Scaling::Mx => part("weight_scale", Dtype::U8, &grid, scales),
        Scaling::Nvfp4 => part("weight_scale", Dtype::F8_E4M3, &grid, scales),
        _ => part("weight_scale", format.precision.into(), &grid, scales),
    });
    if format.scaling == Scaling::Nvfp4 {
        parts.push(tensor_scale("weight_global_scale", Precision::F32));
    }
    if scheme.data() == Data::Ranges {
        let scale = single("input_scale", format.precision, Content::Blank);
        parts.push(scale.measuring(Measured::InputScale));
    }
    if is_packed {
        let lengths = shape.iter().flat_map(|&len| (len as i64).to_le_bytes()).collect();
        parts.push(part("weight_shape", Dtype::I64, &[2], Content::Bytes(lengths)));
    }
    if format.code.has_zero_point() {
        let (dtype, rows, content) = match is_packed {
            true => (
                Dtype::I32,
                (rows * bits).div_ceil(32),
                in_words(Field::ZeroPoints, Packing::WordColumns),
            ),
            false => (Dtype::I8, grid[0], Content::rows_of(Field::ZeroPoints)),
        };
        parts.push(part("weight_zero_point", dtype, &[rows, grid[1]], content));
    }
    parts
}

fn config(anatomy: &Anatomy, choices: &[Choice]) -> Result<Value, Problem> {
    // transformers takes the first group with the word "experts" in a pattern for that of the experts.
    let is_expert = |it: &&Choice| experts_of(it.tensor).is_some();
    let in_order = choices.iter().filter(is_expert).chain(choices).filter_map(|it| it.to);
    let mut seen = Vec::<Quantized>::new();
    let is_same = |a: &Quantized, b: &Quantized| {
        (a.format.code, a.format.scaling, a.scheme.activations())
            == (b.format.code, b.format.scaling, b.scheme.activations())
    };
    for quantized in in_order {
        seen.extend((!seen.iter().any(|it| is_same(it, &quantized))).then_some(quantized));
    }
    let group_of =
        |choice: &Choice| seen.iter().position(|it| choice.to.is_some_and(|to| is_same(it, &to)));
    let Claims { targets, ignored } =
        claims(anatomy, choices, &Vec::from_iter(choices.iter().map(group_of)))?;

    let as_patterns =
        |set: BTreeSet<String>| Vec::from_iter(set.iter().map(|it| format!("re:{it}")));
    let mut groups: Vec<_> = seen.iter().copied().map(describe).collect();
    groups
        .iter_mut()
        .zip(targets)
        .for_each(|(group, own)| group["targets"] = as_patterns(own).into());
    let is_mixed = groups.iter().any(|it| it["format"] != groups[0]["format"]);
    let format = if is_mixed { "mixed-precision".into() } else { groups[0]["format"].clone() };
    let mut named: Map<_, _> =
        groups.into_iter().enumerate().map(|(index, it)| (format!("group_{index}"), it)).collect();
    let experts = || choices.iter().filter(is_expert).filter(|it| it.tensor.shape.len() == 2);
    let joins = experts().next().is_some() || anatomy.has(Quirk::JoinsFloats);
    if joins && experts().all(|it| it.to.is_none()) {
        // transformers decodes whatever it joins by the experts' group, whatever `ignore` says, and
        // passes floats through only if that is FP8.
        let weights = arguments(scheme::E4M3, true, false, json!({ "strategy": "channel" }));
        let group = json!({ "format": "float-quantized", "weights": weights, "targets": [r"re:(.*\.)?experts(\..*)?$"] });
        named.shift_insert(0, "ignored_experts".into(), group);
    }
    let ignore = [vec!["lm_head".into()], as_patterns(ignored)].concat();
    Ok(json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": named,
        "ignore": ignore,
    }))
}

fn describe(Quantized { scheme, format, .. }: Quantized) -> Value {
    let name = match (format.code, format.scaling) {
        (Code::Int { packed: true, .. }, _) => "pack-quantized",
        (Code::Int { .. }, _) => "int-quantized",
        (_, Scaling::Nvfp4) => "nvfp4-pack-quantized",
        (Code::Float(Minifloat::E2M1), _) => "mxfp4-pack-quantized",
        (Code::Float(Minifloat::E2M3), _) => "mxfp6-pack-quantized",
        (_, Scaling::Mx) => "mxfp8-quantized",
        _ => "float-quantized",
    };
    let strategy = match format.scaling {
        Scaling::Tensor => json!({ "strategy": "tensor" }),
        Scaling::Row => json!({ "strategy": "channel" }),
        Scaling::Block => json!({ "strategy": "block", "block_structure": [128, 128] }),
        Scaling::Group(len) => json!({ "strategy": "group", "group_size": len }),
        Scaling::Mx | Scaling::DualMx => {
            json!({ "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8" })
        }
        Scaling::Nvfp4 => {
            json!({ "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn" })
        }
    };
    let activations =
        scheme.activations().map(|Activations { format: number, scale }| match scale {
            ActivationScale::PerToken => {
                arguments(number, true, true, json!({ "strategy": "token" }))
            }
            ActivationScale::PerGroup(_) if format.scaling == Scaling::Mx => {
                arguments(number, true, true, strategy.clone())
            }
            ActivationScale::PerGroup(len) => {
                arguments(number, true, true, json!({ "strategy": "group", "group_size": len }))
            }
            _ => arguments(number, true, false, json!({ "strategy": "tensor" })),
        });
    let weights = scheme.weights().map(|it| arguments(it.format, it.symmetric, false, strategy));
    json!({ "format": name, "weights": weights, "input_activations": activations })
}

fn arguments(number: Number, symmetric: bool, dynamic: bool, mut strategy: Value) -> Value {
    strategy["num_bits"] = number.bits().into();
    strategy["type"] = if let Number::Int(_) = number { "int" } else { "float" }.into();
    strategy["symmetric"] = symmetric.into();
    strategy["dynamic"] = dynamic.into();
    strategy
}
