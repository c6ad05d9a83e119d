//! compressed-tensors, the layout that llmcompressor writes.

use serde_json::{Map, Value, json};

use super::claims::Claims;
use super::draft::{Draft, Measured, Storage};
use super::formats::{code_of, scaling_of};
use super::interface::{Layout, Uptake};
use super::pytorch;
use crate::container::checkpoint::{Dtype, Tensor};
use crate::container::{Fault, Problem};
use crate::format::scheme::{self, ActivationScale, Activations, Data, Number, Scheme};
use crate::format::{
    Code, Content, Field, Format, Minifloat, Packing, Plane, Precision, Rtn, Rule, Scaling,
};
use crate::loader::transformers::{self, CompressedTensorsQuantizer};
use crate::loader::vllm::Vllm;
use crate::loader::{Assignment, Loader, Obstacle, Quantized, QuantizedModel, diffusers};
use crate::model::anatomy::{Anatomy, Fusion, Restated, TensorKind, parent_of};

pub struct CompressedTensors;

impl Layout for CompressedTensors {
    fn name(&self) -> &'static str {
        "compressed-tensors"
    }

    fn loaders(&self) -> &'static [&'static dyn Loader] {
        &[&CompressedTensorsQuantizer, &Vllm]
    }

    fn takes_group_options(&self) -> bool {
        true
    }

    fn takes(&self, kind: TensorKind) -> Uptake {
        match kind {
            TensorKind::Linear | TensorKind::Expert | TensorKind::FusedExperts => Uptake::ByDefault,
            _ if kind.is_auxiliary() => Uptake::OnRequest,
            _ => Uptake::Never,
        }
    }

    fn obstacle(&self, anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle> {
        pytorch::obstacle(anatomy, tensor)
    }

    fn restate<'a>(
        &self,
        anatomy: &Anatomy<'a>,
        is_quantized: &dyn Fn(&Tensor) -> bool,
    ) -> Result<Option<Restated<'a>>, Fault> {
        let must_split = transformers::keeps_experts_apart(anatomy);
        Ok(pytorch::as_linear_layers(anatomy, |experts| must_split || is_quantized(experts)))
    }

    fn format(&self, scheme: Scheme, precision: Precision) -> Option<Rtn> {
        let weights = scheme.weights()?;
        // Integer weights are packed only if the activations stay float. The kernels for integer
        // activations take one byte for each weight.
        let code = code_of(weights, scheme.activations().is_none())?;
        Some(Rtn { code, scaling: scaling_of(weights), precision, rule: Rule::LlmCompressor })
    }

    fn draft(&self, model: &QuantizedModel, _: usize) -> Result<Draft, Problem> {
        let store = |assignment: &Assignment| match assignment.to {
            Some(to) => store_quantized(assignment.tensor, to),
            None => Storage::unquantized(assignment),
        };
        let mut draft = Draft::new(model, model.assignments.iter().map(store).collect());
        if model.quantized().next().is_none() {
            return Ok(draft);
        }
        if model.anatomy.is_diffusion {
            draft.warnings.push(diffusers::warning_of_unread_layout(self.name()));
        }
        draft.set_quantization_config(quantization_config(model)?);

        let changes_dtype = |format: Rtn| {
            matches!(format.scaling, Scaling::Mx | Scaling::Nvfp4)
                && format.precision != Precision::BF16
        };
        if model.quantized().any(|(_, to)| changes_dtype(to.format)) {
            draft.set_dtype(Precision::BF16);
            draft.warnings.push(format!(
                "{} decodes MX and NVFP4 only to bfloat16, so the config now has that dtype",
                self.name()
            ));
        }
        Ok(draft)
    }

    /// vLLM keeps one NVFP4 global scale for a fused layer, such as Q, K and V.
    fn scale_sharing_key(&self, weight: &str, format: Rtn) -> Option<String> {
        if format.scaling != Scaling::Nvfp4 {
            return None;
        }
        let module = parent_of(weight);
        Some(format!("{}.{}", parent_of(module), Fusion::of(module)?.members[0]))
    }
}

fn store_quantized(tensor: &Tensor, Quantized { scheme, format, .. }: Quantized) -> Storage {
    let name = |part: &str| format!("{}.{part}", parent_of(&tensor.name));
    let rows = tensor.shape[0];
    let columns = tensor.shape[1];
    let bits = format.code.stored_bits();
    let is_in_words = matches!(format.code, Code::Int { packed: true, .. });
    let mut storage = Storage::of(tensor);

    let codes = Content::rows_of(Field::Codes);
    match format.code {
        Code::Int { packed: true, .. } => {
            let words = Content::Plane(Plane { field: Field::Codes, packing: Packing::WordRows });
            let shape = [rows, (columns * bits).div_ceil(32)];
            storage.add(name("weight_packed"), Dtype::I32, &shape, words);
        }
        Code::Int { .. } => storage.add(name("weight"), Dtype::I8, &tensor.shape, codes),
        Code::Float(Minifloat::E4M3) => {
            storage.add(name("weight"), Dtype::F8_E4M3, &tensor.shape, codes);
        }
        _ => storage.add(name("weight_packed"), Dtype::U8, &[rows, columns * bits / 8], codes),
    }

    let scale_shape = match format.scaling {
        Scaling::Tensor | Scaling::Row => [rows, 1],
        Scaling::Block => [rows.div_ceil(128), columns.div_ceil(128)],
        _ => [rows, columns / format.group_len()],
    };
    let scale_dtype = match format.scaling {
        Scaling::Mx => Dtype::U8,
        Scaling::Nvfp4 => Dtype::F8_E4M3,
        _ => format.precision.into(),
    };
    if format.scaling == Scaling::Tensor {
        let scale = Content::TensorScale(format.precision.format());
        storage.add(name("weight_scale"), scale_dtype, &[1], scale);
    } else {
        storage.add(
            name("weight_scale"),
            scale_dtype,
            &scale_shape,
            Content::rows_of(Field::Scales),
        );
    }
    if format.scaling == Scaling::Nvfp4 {
        storage.add(
            name("weight_global_scale"),
            Dtype::F32,
            &[1],
            Content::TensorScale(Format::F32),
        );
    }
    if scheme.data() == Data::Ranges {
        storage.add_measured(
            name("input_scale"),
            format.precision.into(),
            &[1],
            Measured::InputScale,
        );
    }

    if is_in_words {
        let shape = tensor.shape.iter().flat_map(|&len| (len as i64).to_le_bytes()).collect();
        storage.add(name("weight_shape"), Dtype::I64, &[2], Content::Bytes(shape));
    }
    if format.code.has_zero_point() && is_in_words {
        // Zero points are packed along the outputs, unlike the codes, which are packed along the
        // inputs.
        let words =
            Content::Plane(Plane { field: Field::ZeroPoints, packing: Packing::WordColumns });
        let shape = [(rows * bits).div_ceil(32), scale_shape[1]];
        storage.add(name("weight_zero_point"), Dtype::I32, &shape, words);
    } else if format.code.has_zero_point() {
        let zero_points = Content::rows_of(Field::ZeroPoints);
        storage.add(name("weight_zero_point"), Dtype::I8, &scale_shape, zero_points);
    }
    storage
}

fn quantization_config(model: &QuantizedModel) -> Result<Value, Problem> {
    let groups = distinct_formats(model);
    let group_of = |to| groups.iter().position(|group| group.loads_like(to)).unwrap_or_default();
    let Claims { targets, ignored } = Claims::new(model, group_of)?;

    let mut config_groups = Map::new();
    if CompressedTensorsQuantizer::needs_decoy_for_experts(model) {
        config_groups.insert("ignored_experts".into(), decoy_for_experts());
    }
    for (index, (&group, targets)) in groups.iter().zip(&targets).enumerate() {
        config_groups.insert(format!("group_{index}"), config_group(group, targets));
    }
    let first_format = format_name(groups[0].format);
    let is_mixed = groups.iter().any(|group| format_name(group.format) != first_format);
    let ignore = [vec!["lm_head".into()], as_regexes(&ignored)].concat();
    Ok(json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": if is_mixed { "mixed-precision" } else { first_format },
        "config_groups": config_groups,
        "ignore": ignore,
    }))
}

/// Returns one format for each config group. The experts' format comes first, because transformers
/// gives the experts the first group with the word `experts` in a pattern, and `shared_experts` has
/// that word too.
fn distinct_formats(model: &QuantizedModel) -> Vec<Quantized> {
    let in_order = model.separate_experts().chain(&model.assignments);
    let mut formats: Vec<Quantized> = Vec::new();
    for to in in_order.filter_map(|assignment| assignment.to) {
        if !formats.iter().any(|seen| seen.loads_like(to)) {
            formats.push(to);
        }
    }
    formats
}

fn as_regexes(patterns: &[String]) -> Vec<String> {
    patterns.iter().map(|pattern| format!("re:{pattern}")).collect()
}

fn config_group(Quantized { scheme, format, .. }: Quantized, targets: &[String]) -> Value {
    let weights = scheme.weights().map(|weights| QuantizationArgs {
        strategy: strategy(format.scaling),
        number: weights.format,
        symmetric: weights.symmetric,
        dynamic: false,
    });
    let activations = scheme.activations().map(|own| activation_args(own, format.scaling));
    json!({
        "format": format_name(format),
        "weights": weights.map(QuantizationArgs::into_json),
        "input_activations": activations.map(QuantizationArgs::into_json),
        "targets": as_regexes(targets),
    })
}

fn decoy_for_experts() -> Value {
    let weights = QuantizationArgs {
        strategy: strategy(Scaling::Row),
        number: scheme::E4M3,
        symmetric: true,
        dynamic: false,
    };
    json!({
        "format": "float-quantized",
        "weights": weights.into_json(),
        "targets": [r"re:(.*\.)?experts(\..*)?$"],
    })
}

/// The format's name in compressed-tensors' `CompressionFormat`.
fn format_name(format: Rtn) -> &'static str {
    match (format.code, format.scaling) {
        (Code::Int { packed: true, .. }, _) => "pack-quantized",
        (Code::Int { .. }, _) => "int-quantized",
        (_, Scaling::Nvfp4) => "nvfp4-pack-quantized",
        (Code::Float(Minifloat::E2M1), _) => "mxfp4-pack-quantized",
        (Code::Float(Minifloat::E2M3), _) => "mxfp6-pack-quantized",
        (_, Scaling::Mx) => "mxfp8-quantized",
        _ => "float-quantized",
    }
}

/// The keys of compressed-tensors' `QuantizationArgs` that say which values share a scale.
fn strategy(scaling: Scaling) -> Value {
    match scaling {
        Scaling::Tensor => json!({ "strategy": "tensor" }),
        Scaling::Row => json!({ "strategy": "channel" }),
        Scaling::Block => json!({ "strategy": "block", "block_structure": [128, 128] }),
        Scaling::Group(len) => json!({ "strategy": "group", "group_size": len }),
        Scaling::Mx | Scaling::DualMx => {
            json!({ "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8" })
        }
        Scaling::Nvfp4 | Scaling::E4M3 | Scaling::E4M3InRow => json!({
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": "torch.float8_e4m3fn",
        }),
    }
}

fn activation_args(activations: Activations, weight_scaling: Scaling) -> QuantizationArgs {
    let strategy = match activations.scale {
        ActivationScale::PerToken => json!({ "strategy": "token" }),
        ActivationScale::PerGroup(_) if weight_scaling == Scaling::Mx => strategy(Scaling::Mx),
        ActivationScale::PerGroup(len) => strategy(Scaling::Group(len)),
        _ => strategy(Scaling::Tensor),
    };
    let is_static =
        matches!(activations.scale, ActivationScale::Static | ActivationScale::StaticPerStep);
    QuantizationArgs { strategy, number: activations.format, symmetric: true, dynamic: !is_static }
}

/// compressed-tensors' `QuantizationArgs`, which describes the format of weights or of activations.
struct QuantizationArgs {
    strategy: Value,
    number: Number,
    symmetric: bool,
    dynamic: bool,
}

impl QuantizationArgs {
    fn into_json(self) -> Value {
        let mut json = self.strategy;
        json["num_bits"] = self.number.bits().into();
        json["type"] = if matches!(self.number, Number::Int(_)) { "int" } else { "float" }.into();
        json["symmetric"] = self.symmetric.into();
        json["dynamic"] = self.dynamic.into();
        json
    }
}
