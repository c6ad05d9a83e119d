//! Which programs load an output, and what to do about one that does not.

use super::{Choice, Quantized, stored_format};
use crate::container::Problem;
use crate::error::terms::{EXCLUDE, LAYOUT, TENSOR_TYPES};
use crate::format::scheme::{ActivationScale, Number, Scheme};
use crate::format::{Code, Minifloat, Precision, Rtn, Scaling};
use crate::model::anatomy::{Anatomy, Fusion, Quirk, UNREAD_EXPERTS, experts_of, module_of};
use crate::recipe::catalog::Layout;
use crate::recipe::reason::Reason;

const TRANSFORMERS: &str = "transformers";
const VLLM: &str = "vLLM";
const DIFFUSERS: &str = "diffusers";
const MINDIE: &str = "MindIE-SD";

const PARTED: &str = "transformers reads the experts of this type of model only fused, and the source has them apart; start from the original weights";

#[derive(Default)]
pub struct Verdict {
    pub loaders: Vec<&'static str>,
    pub warnings: Vec<String>,
}

/// The programs that read a type, in a model that suits them.
pub fn loaders_of(scheme: Scheme, layout: Layout) -> Vec<&'static str> {
    match (layout, stored_format(scheme, layout, Precision::BF16)) {
        (Layout::Ascend, _) => vec![MINDIE],
        (_, None) => vec![TRANSFORMERS, VLLM, DIFFUSERS],
        (Layout::BitsAndBytes, _) => vec![TRANSFORMERS, DIFFUSERS],
        (_, Some(format)) if vllm_reads(scheme, format) => vec![TRANSFORMERS, VLLM],
        _ => vec![TRANSFORMERS],
    }
}

fn vllm_reads(scheme: Scheme, format: Rtn) -> bool {
    let activations = scheme.activations().map(|it| it.format);
    activations != Some(Number::Int(4)) && !matches!(format.scaling, Scaling::Group(16 | 256))
}

fn vllm_reads_experts(Quantized { scheme, format, .. }: Quantized) -> bool {
    match (format.code, format.scaling, scheme.activations().map(|it| it.scale)) {
        (Code::Int { bits, symmetric, packed: true }, ..) => symmetric || bits == 4,
        (Code::Int { bits: 8, .. }, Scaling::Row, scale) => {
            scale == Some(ActivationScale::PerToken)
        }
        (Code::Int { .. }, ..) => false,
        (_, scaling, scale) => scaling != Scaling::Row || scale.is_some(),
    }
}

/// It decodes and joins the experts as it loads them, and gets only these formats right.
fn transformers_reads_experts(format: Rtn) -> bool {
    matches!(
        (format.code, format.scaling),
        (Code::Int { symmetric: true, packed: true, .. }, _)
            | (Code::Float(Minifloat::E4M3), Scaling::Row)
            | (Code::Float(Minifloat::E2M1 | Minifloat::E2M3), Scaling::Mx)
    )
}

/// Whether the codes are `weight_packed`, so that the layer has no `weight`.
fn is_packed(format: Rtn) -> bool {
    !matches!(
        format.code,
        Code::Int { packed: false, .. } | Code::Float(Minifloat::E4M3) | Code::Level(_)
    )
}

/// Refuses an output that nothing would load.
pub fn judge(anatomy: &Anatomy, choices: &[Choice], layout: Layout) -> Result<Verdict, Problem> {
    let quantized = || choices.iter().filter_map(|choice| choice.to);
    let mut verdict = Verdict::default();
    if quantized().next().is_none() {
        return Ok(verdict);
    }
    match layout {
        Layout::Ascend if anatomy.is_conv1d => {
            return Err(format!(
                "{MINDIE} has no quantized Conv1D modules; choose nf4, without {LAYOUT}"
            ));
        }
        Layout::Ascend => return Ok(Verdict { loaders: vec![MINDIE], ..verdict }),
        Layout::BitsAndBytes if are_parted(anatomy, choices) => return Err(PARTED.into()),
        Layout::BitsAndBytes => {
            verdict.loaders.push(if anatomy.is_diffusion { DIFFUSERS } else { TRANSFORMERS })
        }
        _ if anatomy.is_diffusion => verdict.warnings.push(format!(
            "{DIFFUSERS} cannot load the compressed-tensors layout; it loads nf4 and fp4"
        )),
        _ => {
            let objection = transformers_objection(anatomy, choices);
            verdict.loaders.extend(objection.is_none().then_some(TRANSFORMERS));
            verdict.loaders.extend(vllm_loads(anatomy, choices).then_some(VLLM));
            match objection {
                Some(objection) if verdict.loaders.is_empty() => {
                    return Err(format!("no program would load it: {objection}"));
                }
                Some(objection) => {
                    verdict.warnings.push(format!("only {VLLM} loads it: {objection}"))
                }
                None => {}
            }
        }
    }
    if choices.iter().any(|it| matches!(it.reason, Reason::Kept(UNREAD_EXPERTS))) {
        verdict.warnings.push(format!(
            "its experts stay float, since no program loads them quantized in the {} layout",
            layout.name()
        ));
    }
    if !anatomy.is_tested && !anatomy.model.config.is_empty() {
        let model_type =
            anatomy.model_type.map_or("no type".into(), |it| format!("the type '{it}'"));
        let mut warning = format!("no test has loaded a quantized model of {model_type}");
        // What has not been tried is not promised.
        let intended = std::mem::take(&mut verdict.loaders).join(" or ");
        if !intended.is_empty() {
            warning +=
                &format!("; check that {intended} loads it with no missing or unexpected weights");
        }
        verdict.warnings.push(warning);
    }
    Ok(verdict)
}

/// Those of the language model.
fn experts(choices: &[Choice]) -> impl Iterator<Item = Option<Quantized>> {
    let is_expert = |it: &&Choice| it.tensor.shape.len() == 2 && experts_of(it.tensor).is_some();
    let is_open = |it: &&Choice| !matches!(it.reason, Reason::Doubtful(_) | Reason::Kept(_));
    choices.iter().filter(is_expert).filter(is_open).map(|choice| choice.to)
}

fn are_parted(anatomy: &Anatomy, choices: &[Choice]) -> bool {
    let is_float_expert = |it: &Choice| {
        it.to.is_none()
            && it.tensor.shape.len() == 2
            && module_of(it.tensor).and(experts_of(it.tensor)).is_some()
    };
    anatomy.has(Quirk::FusedExperts) && choices.iter().any(is_float_expert)
}

fn transformers_objection(anatomy: &Anatomy, choices: &[Choice]) -> Option<String> {
    if anatomy.is_conv1d {
        return Some(format!(
            "{TRANSFORMERS} loads quantized Conv1D modules only as nf4 or fp4, and {VLLM} only in a packed type such as W8A16"
        ));
    }
    if are_parted(anatomy, choices) {
        return Some(PARTED.into());
    } else if anatomy.has(Quirk::OnlyBitsAndBytes) {
        return Some(format!("{TRANSFORMERS} loads this type of model only as nf4 or fp4"));
    } else if choices.iter().any(|choice| is_read_packed(anatomy, choice)) {
        return Some(format!(
            "{TRANSFORMERS} reads the `weight` of these layers as it initialises them, and a packed type has none; choose FP8_DYNAMIC or W8A8"
        ));
    }
    let first =
        experts(choices).flatten().next().filter(|_| !anatomy.has(Quirk::SeparateExperts))?;
    let exclude = format!("{EXCLUDE} experts keeps them float");
    let problem = if anatomy.has(Quirk::FusedExperts) {
        format!("in no form for this type of model; {exclude}")
    } else if experts(choices).any(|it| it.map(|it| it.format) != Some(first.format)) {
        format!("only if all have one format; {exclude}")
    } else if anatomy.has(Quirk::JoinsFloats) && is_packed(first.format) {
        format!("only as FP8 per channel in this type of model; {exclude}")
    } else if !transformers_reads_experts(first.format) {
        format!(
            "only as symmetric W4A16 or W8A16, FP8 per channel, MXFP4 or MXFP6; {TENSOR_TYPES} experts=FP8_DYNAMIC gives them such a type, and {exclude}"
        )
    } else {
        return None;
    };
    Some(format!("{TRANSFORMERS} reads quantized experts {problem}"))
}

fn vllm_loads(anatomy: &Anatomy, choices: &[Choice]) -> bool {
    let reads = |Choice { tensor, to, .. }: &Choice| {
        let (Some(it), Some(module)) = (to, module_of(tensor)) else { return true };
        // It transposes whatever a Conv1D module has as its `weight`.
        let suits_class = if is_packed(it.format) {
            !anatomy.has(Quirk::NotPackedInVllm)
        } else {
            !anatomy.is_conv1d
        };
        // No block may lie in two members of a fused layer.
        let is_cut = it.format.scaling == Scaling::Block
            && Fusion::of(module).is_some()
            && !tensor.shape[0].is_multiple_of(128);
        vllm_reads(it.scheme, it.format)
            && suits_class
            && !anatomy.is_in_mamba(module)
            && (!is_cut || module.ends_with("kv_a_proj_with_mqa"))
    };
    let is_by_default = |it: &Choice| {
        matches!(
            it.reason,
            Reason::BaseType | Reason::Kept(_) | Reason::Doubtful(_) | Reason::LeastError(_)
        ) || experts_of(it.tensor).is_some()
    };
    anatomy.suits_vllm
        && choices.iter().all(reads)
        && experts(choices).flatten().all(vllm_reads_experts)
        && (!anatomy.has(Quirk::OtherLayersInVllm) || choices.iter().all(is_by_default))
}

/// The usual vision tower, SigLIP, reads its weights too.
fn is_read_packed(anatomy: &Anatomy, Choice { tensor, to, .. }: &Choice) -> bool {
    to.is_some_and(|it| is_packed(it.format))
        && (anatomy.has(Quirk::ReadsWeights) || anatomy.is_in_tower(&tensor.name))
}
