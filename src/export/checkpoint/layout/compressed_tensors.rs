//! The layout of llmcompressor, which transformers and vLLM load.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::Draft;
use crate::container::checkpoint::Dtype;
use crate::export::checkpoint::calibrated::Measured;
use crate::export::checkpoint::tensors::{Part, Stored};
use crate::export::stored::Content;
use crate::format::scheme::{self, ActivationScale, Activations, Data, Number};
use crate::format::{Code, Field, Minifloat, Packing, Plane, Precision, Scaling};
use crate::model::guess::{Kind, is_expert, kind_of, module_of};
use crate::recipe::checkpoint::{Choice, Quantized, Settings};

/// All experts have one format, and a loader that fuses them looks for this word.
const EXPERTS: &str = r"re:(.*\.)?experts(\..*)?$";

const HEADS: &str =
    r"re:(.*\.)?(lm_head|embed_out|predictions\.decoder|lm_head\.decoder|vocab_projector)$";

pub fn fill(draft: &mut Draft, settings: &Settings, choices: &[Choice]) {
    let store = |choice: &Choice| match choice.to.zip(module_of(choice.tensor)) {
        Some((quantized, module)) => {
            Stored::new(choice, parts(module, &choice.tensor.shape, quantized))
        }
        None => Stored::unquantized(choice, settings.cast_of(choice.tensor)),
    };
    draft.tensors = choices.iter().map(store).collect();
    draft.config.insert("quantization_config".into(), config(choices));

    let mut formats = choices.iter().filter_map(|choice| Some(choice.to?.format));
    if formats.any(|it| it.scale_precision().is_none() && it.precision != Precision::BF16) {
        draft.state_precision(Precision::BF16);
        draft.warnings.push("compressed-tensors decodes MX and NVFP4 only to bfloat16, so the config now loads the model as that".into());
    }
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

/// The commonest scheme applies to every linear layer that is neither ignored nor in another group.
fn config(choices: &[Choice]) -> Value {
    let mut groups = Vec::<(Value, usize)>::new();
    let mut group_of = |quantized: Quantized| {
        let group = describe(quantized);
        let index = groups.iter().position(|it| it.0 == group).unwrap_or(groups.len());
        groups.resize(groups.len().max(index + 1), (group, 0));
        groups[index].1 += 1;
        index
    };
    let modules: Vec<_> = choices
        .iter()
        .filter_map(|it| Some((module_of(it.tensor)?, it, it.to.map(&mut group_of))))
        .collect();
    let main = (0..groups.len()).rev().max_by_key(|&index| groups[index].1);

    // A loader may give modules another prefix than the file has, so patterns match only the end.
    let (mut owners, mut ambiguous) = (HashMap::new(), HashSet::new());
    for (module, _, group) in &modules {
        ambiguous.extend(endings(module).filter(|&it| owners.entry(it).or_insert(group) != &group));
    }
    let targets = |wanted: Option<usize>| {
        let may_be_linear =
            |it: &Choice| it.tensor.shape.len() == 2 && kind_of(it.tensor) != Kind::Embedding;
        let members =
            modules.iter().filter(|(_, choice, group)| *group == wanted && may_be_linear(choice));
        let pattern =
            |module| match endings(module).find(|it| !ambiguous.contains(it)).unwrap_or(module) {
                _ if is_expert(module) => EXPERTS.into(),
                "lm_head" => "lm_head".into(),
                ending => format!(r"re:(.*\.)?{}$", regress::escape(ending)),
            };
        members.map(|(module, ..)| pattern(module)).collect::<BTreeSet<String>>()
    };

    // A head that is tied to the embedding has no tensor in the file.
    let mut ignore = targets(None);
    ignore.extend(["lm_head", HEADS, "proj_out"].map(String::from));
    let formats: BTreeSet<_> = groups.iter().filter_map(|it| it.0["format"].as_str()).collect();
    let format =
        if formats.len() == 1 { formats.first().copied() } else { Some("mixed-precision") };
    let named = groups.iter().enumerate().map(|(index, (group, _))| {
        let mut group = group.clone();
        group["targets"] =
            if Some(index) == main { json!(["Linear"]) } else { json!(targets(Some(index))) };
        (format!("group_{index}"), group)
    });
    let mut named: Map<_, _> = named.collect();
    if ignore.contains(EXPERTS) {
        // transformers overlooks `ignore` as it fuses experts, and drops unquantized ones unless
        // their group is FP8.
        let weights = arguments(scheme::E4M3, true, false, json!({ "strategy": "channel" }));
        let group =
            json!({ "format": "float-quantized", "weights": weights, "targets": [EXPERTS] });
        named.insert("ignored_experts".into(), group);
    }
    json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": named,
        "ignore": ignore,
    })
}

/// The last part of a name, the last two, and so on.
fn endings(module: &str) -> impl Iterator<Item = &str> {
    module.rmatch_indices('.').map(|(dot, _)| &module[dot + 1..]).chain([module])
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
