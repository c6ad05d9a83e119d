//! vLLM, with its code for compressed-tensors.

use super::assignment::{Assignment, Quantized, QuantizedModel};
use super::interface::{Answer, Loader};
use crate::container::checkpoint::Tensor;
use crate::format::scheme::{ActivationScale, Number, Scheme};
use crate::format::{Code, Rtn, Scaling};
use crate::model::anatomy::{Anatomy, Fusion, experts_of, is_tested_type, module_of};

/// The model types where vLLM reshapes every tensor of a module, and so fails on a packed weight's
/// `weight_shape`.
const WITHOUT_PACKED_WEIGHTS: &[&str] = &["bloom"];

/// The model types whose layers have other names in vLLM than in the file, so that no pattern in
/// the config can single one out.
const RENAMES_LAYERS: &[&str] = &[
    "bert",
    "camembert",
    "falcon_h1",
    "lfm2_moe",
    "minimax_m2",
    "roberta",
    "whisper",
    "xlm-roberta",
];

/// Whether vLLM may support the model's architecture. It is false only if vLLM is known not to.
pub fn may_have_class(anatomy: &Anatomy) -> bool {
    let is_listed = |name| include_str!("vllm_model_types.txt").lines().any(|line| line == name);
    !anatomy.is_diffusion
        && anatomy.model_type.is_none_or(|name| is_listed(name) || !is_tested_type(name))
}

pub struct Vllm;

impl Loader for Vllm {
    fn name(&self) -> &'static str {
        "vLLM"
    }

    /// vLLM has no kernels for int4 activations, or for groups of 16 or 256.
    fn reads(&self, scheme: Scheme, format: Rtn) -> bool {
        scheme.activations().is_none_or(|activations| activations.format != Number::Int(4))
            && !matches!(format.scaling, Scaling::Group(16 | 256))
    }

    fn fuses_layers(&self) -> bool {
        true
    }

    fn answer(&self, model: &QuantizedModel) -> Answer {
        let anatomy = model.anatomy;
        let loads = may_have_class(anatomy)
            && model.quantized().all(|(tensor, to)| reads_weight(anatomy, tensor, to))
            && model.expert_formats().flatten().all(has_moe_kernel)
            && !(anatomy.is_any_of(RENAMES_LAYERS) && singles_out_layers(model));
        if loads { Answer::loads_if_tested(anatomy) } else { Answer::Declines }
    }
}

fn reads_weight(anatomy: &Anatomy, tensor: &Tensor, to: Quantized) -> bool {
    let module = module_of(tensor).unwrap_or_default();
    let suits_class = if to.is_packed() {
        !anatomy.is_any_of(WITHOUT_PACKED_WEIGHTS)
    } else {
        // vLLM transposes the `weight` of a Conv1D module, which is wrong for one that was
        // quantized as a Linear.
        !anatomy.is_conv1d
    };
    // A block of 128 rows may not span two members of a fused layer. MLA's KV projection is the
    // last member of its layer, so its size does not matter.
    let has_shared_block = to.format.scaling == Scaling::Block
        && !tensor.shape[0].is_multiple_of(128)
        && Fusion::of(module).is_some()
        && !module.ends_with("kv_a_proj_with_mqa");
    Vllm.reads(to.scheme, to.format)
        && suits_class
        && !has_shared_block
        && !anatomy.is_in_mamba(module)
}

fn has_moe_kernel(Quantized { scheme, format, .. }: Quantized) -> bool {
    let activation_scale = scheme.activations().map(|activations| activations.scale);
    match format.code {
        Code::Int { bits, symmetric, packed: true } => symmetric || bits == 4,
        Code::Int { bits, .. } => {
            bits == 8
                && format.scaling == Scaling::Row
                && activation_scale == Some(ActivationScale::PerToken)
        }
        _ => format.scaling != Scaling::Row || activation_scale.is_some(),
    }
}

/// Whether the config has to tell some layers from others by name: because the user has picked them,
/// or because a type such as `mixed_fp4` has given them different formats.
fn singles_out_layers(model: &QuantizedModel) -> bool {
    // vLLM finds experts by the word `experts`, whatever their layer is called.
    let is_outside_experts = |assignment: &&Assignment| experts_of(assignment.tensor).is_none();
    let layers = || model.assignments.iter().filter(is_outside_experts);
    let formats: Vec<_> = layers().filter_map(|layer| layer.to).collect();
    layers().any(|layer| layer.is_users_choice)
        || formats.windows(2).any(|pair| !pair[0].loads_like(pair[1]))
}
