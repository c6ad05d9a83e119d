//! What a loader will make of a checkpoint's tensors, in a model of any type.
//!
//! A checkpoint does not record which modules are linear layers, and a loader decodes only those.
//! So a weight counts as one only if its name is well known, and a table holds the exceptions.

mod experts;
mod names;
mod quirks;

use std::borrow::Cow;

use super::names::LayerName;
use crate::container::Problem;
use crate::container::checkpoint::setting::{Object, setting_of};
use crate::container::checkpoint::{Checkpoint, Tensor};
pub use experts::{experts_of, fused_origin, is_fused_experts};
pub use names::{Fusion, is_conv1d, is_tower, leaf_of, module_of};
use names::{has_linear_name, parent_of};
use quirks::QUIRKS;
pub use quirks::Quirk;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Linear,
    Embedding,
    /// Why it is kept unless a user includes it.
    Doubtful(&'static str),
    /// Why it is kept whatever a user says.
    Kept(&'static str),
    /// All the experts of a layer in one tensor, which has to be split to be quantized.
    FusedExperts,
}

pub const MAMBA: &str = "a Mamba mixer, which vLLM keeps float";
pub const UNREAD_EXPERTS: &str = "experts that no loader reads quantized";

#[derive(Clone)]
pub struct Anatomy<'a> {
    pub model: &'a Checkpoint,
    /// Its `model_type`, or for diffusers its class.
    pub model_type: Option<&'a str>,
    pub is_diffusion: bool,
    /// Whether a test has loaded that type, and if it has a text model, that one's too.
    pub is_tested: bool,
    /// False only if it is known that vLLM has no class for it.
    pub suits_vllm: bool,
    /// Its linear layers are transformers' `Conv1D`, which stores `[inputs, outputs]`.
    pub is_conv1d: bool,
    quirks: Vec<Quirk>,
    /// Towers and Mamba mixers stay float only if there is something else to quantize.
    has_backbone: bool,
}

impl<'a> Anatomy<'a> {
    pub fn of(model: &'a Checkpoint) -> Result<Self, Problem> {
        let (class, outer, inner) = model_types(model)?;
        let model_type = class.or(outer);
        let rows = QUIRKS.iter().filter(|(types, _)| {
            types.split_whitespace().any(|it| [model_type, inner].contains(&Some(it)))
        });
        let mut quirks: Vec<_> =
            rows.map(|row| row.1).chain(inner.map(|_| quirks::NESTED)).collect();
        if quirks.contains(&Quirk::MixtralExperts) {
            // The whole can join experts, even if its text model alone cannot.
            quirks.retain(|&it| it != Quirk::FusedExperts);
        }
        // A layer that yields queries, keys and values has more outputs than inputs.
        let is_transposed = |it: &Tensor| {
            it.name.ends_with("c_attn.weight")
                && matches!(it.shape[..], [rows, columns] if rows < columns)
        };
        let listed = model_type.and_then(quirks::is_in_vllm);
        let mut anatomy = Self {
            model,
            model_type,
            is_diffusion: class.is_some(),
            is_tested: listed.is_some() && inner.is_none_or(quirks::is_tested_text_model),
            suits_vllm: class.is_none() && listed != Some(false),
            is_conv1d: quirks.contains(&Quirk::Conv1d) || model.tensors.iter().any(is_transposed),
            quirks,
            has_backbone: true,
        };
        let is_backbone = |it| matches!(anatomy.kind_of(it), Kind::Linear | Kind::FusedExperts);
        anatomy.has_backbone = model.tensors.iter().any(is_backbone);
        Ok(anatomy)
    }

    pub fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }

    pub fn kind_of(&self, tensor: &Tensor) -> Kind {
        let (name, axes) = (&tensor.name, tensor.shape.len());
        let in_tower = self.is_in_tower(name);
        if tensor.dtype.precision().is_none() {
            return Kind::Kept("not F32, F16 or BF16");
        } else if axes < 2 {
            return Kind::Kept("one dimension");
        } else if is_fused_experts(tensor) {
            return match self.can_split(tensor) {
                _ if in_tower => Kind::Kept("experts outside the language model"),
                true => Kind::FusedExperts,
                false => Kind::Kept(UNREAD_EXPERTS),
            };
        }
        let Some(module) = module_of(tensor).filter(|_| axes == 2 && !tensor.shape.contains(&0))
        else {
            return Kind::Kept("not the weight of a linear layer");
        };
        let leaf = leaf_of(module);
        let has_sibling = |it| self.model.tensor(&format!("{}.{it}", parent_of(module))).is_some();
        let is_embedding = matches!(leaf, "wte" | "wpe" | "shared" | "relative_attention_bias");
        if is_embedding || leaf.contains("emb") {
            Kind::Embedding
        } else if leaf.ends_with("head") || matches!(module, "output" | "score" | "classifier") {
            Kind::Kept("the head")
        } else if matches!(leaf, "gate" | "shared_expert_gate") || module.contains("router") {
            Kind::Kept("a router")
        } else if self.lists(module, |it| if let Quirk::Float(ends) = it { ends } else { "" })
            || (leaf == "out_proj" && has_sibling("in_proj_weight"))
        {
            Kind::Kept("a module that transformers does not load quantized")
        } else if in_tower {
            Kind::Doubtful("outside the language model")
        } else if LayerName::of(module).is_none() {
            Kind::Doubtful("outside the layers")
        } else if leaf == "eh_proj" || module.contains(".indexer.") {
            Kind::Doubtful("a module that vLLM keeps float")
        } else if matches!(leaf, "x_proj" | "dt_proj")
            || (self.has_backbone && self.is_in_mamba(module))
        {
            Kind::Doubtful(MAMBA)
        } else if has_linear_name(module) {
            Kind::Linear
        } else {
            Kind::Doubtful("not known to be a linear layer")
        }
    }

    /// The two halves of a model such as CLIP are equals, and neither is a tower.
    pub fn is_in_tower(&self, name: &str) -> bool {
        let holds = |it: &Quirk| matches!(it, Quirk::Tower(start) if name.starts_with(start));
        self.has_backbone
            && !self.is_diffusion
            && (self.loaded_name(name).split('.').any(is_tower) || self.quirks.iter().any(holds))
            && self.model.tensor("logit_scale").is_none()
    }

    /// Of the first Mamba, which unlike the second has an `x_proj`.
    pub fn is_in_mamba(&self, module: &str) -> bool {
        matches!(leaf_of(module), "in_proj" | "out_proj" | "x_proj" | "dt_proj")
            && self.model.tensor(&format!("{}.x_proj.weight", parent_of(module))).is_some()
    }

    /// Whether transformers puts a layer of bitsandbytes in this module's place.
    pub fn is_replaced(&self, module: &str) -> bool {
        let covers = |quirk: &Quirk| matches!(quirk, Quirk::NotReplacedBelow(start) if module.starts_with(start));
        !self.has(Quirk::NoBitsAndBytes)
            && !self.quirks.iter().any(covers)
            && !self.lists(module, |it| if let Quirk::NotReplaced(ends) = it { ends } else { "" })
    }

    /// Whether the module's name ends with one that some quirk gives.
    fn lists(&self, module: &str, ends_of: fn(Quirk) -> &'static str) -> bool {
        let mut ends = self.quirks.iter().flat_map(|&it| ends_of(it).split_whitespace());
        ends.any(|end| module.strip_suffix(end).is_some_and(|it| it.ends_with('.')))
    }

    /// What transformers calls a module, but for the wrappers at the start.
    pub fn loaded_name<'n>(&self, name: &'n str) -> Cow<'n, str> {
        let lists = self.quirks.iter().filter_map(|it| match it {
            Quirk::Renames(list) => Some(list),
            _ => None,
        });
        let renames =
            lists.flat_map(|it| it.split_whitespace()).filter_map(|it| it.split_once('>'));
        renames.fold(name.into(), |name, (old, new)| {
            let renamed = format!(".{name}.").replacen(&format!(".{old}."), &format!(".{new}."), 1);
            renamed[1..renamed.len() - 1].to_owned().into()
        })
    }

    /// The model with each `Conv1D` weight that passes the test as a linear layer has it.
    pub fn transpose(&self, test: impl Fn(&Tensor) -> bool) -> Checkpoint {
        let restate = |tensor: &Tensor| match (tensor.matrix(), &tensor.shape[..]) {
            (Some(matrix), &[inputs, outputs]) if is_conv1d(tensor) && test(tensor) => {
                let view = Some(matrix.transposed().into());
                Tensor { shape: vec![outputs, inputs], view, ..tensor.clone() }
            }
            _ => tensor.clone(),
        };
        self.model.with_tensors(self.model.tensors.iter().map(restate).collect())
    }
}

type ModelTypes<'a> = (Option<&'a str>, Option<&'a str>, Option<&'a str>);

/// The class of a model of diffusers, the `model_type`, and that of its text model.
fn model_types(model: &Checkpoint) -> Result<ModelTypes<'_>, Problem> {
    let text: Option<&Object> = setting_of(&model.config, "text_config")?;
    let inner = text.map(|it| setting_of(it, "model_type")).transpose()?.flatten();
    Ok((setting_of(&model.config, "_class_name")?, setting_of(&model.config, "model_type")?, inner))
}
