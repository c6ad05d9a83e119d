//! Classifies each tensor of a checkpoint, in a model of any type.
//!
//! A checkpoint does not record the classes of its modules, so they are inferred from the names.
//! This module only describes tensors: `layout` decides which are quantized, and `loader` which
//! outputs load.

mod experts;
mod kind;
mod model_types;
mod names;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use super::names::LayerName;
use crate::container::Problem;
use crate::container::checkpoint::json::Object;
use crate::container::checkpoint::setting::setting_of;
use crate::container::checkpoint::{Checkpoint, Tensor};
pub use experts::{ExpertNames, FusedExperts, experts_of, fused_origin, is_fused_experts};
pub use kind::TensorKind;
pub use model_types::is_tested_type;
use model_types::{Rename, is_tested_text_model};
pub use names::{
    Fusion, ends_with_any, is_conv1d, is_embedding, is_tower, leaf_of, module_of, parent_of,
};

#[derive(Clone)]
pub struct Anatomy<'a> {
    pub model: &'a Checkpoint,
    /// The config's `model_type`, or for a diffusers model its class name.
    pub model_type: Option<&'a str>,
    /// The `model_type` of the text model inside a multimodal one.
    text_model_type: Option<&'a str>,
    pub is_diffusion: bool,
    /// Whether requant's tests have loaded this `model_type`, and that of any text model inside it.
    pub is_tested: bool,
    /// Whether the model's linear layers are transformers' `Conv1D`, which stores
    /// `[inputs, outputs]`.
    pub is_conv1d: bool,
    renames: Vec<Rename>,
    /// False if the model consists only of towers or Mamba mixers. Those then count as its main
    /// stack of layers, and are quantized by default.
    has_other_backbone: bool,
}

/// A tensor that a layout has made from one of the source, such as one expert of fused ones.
pub struct SplitOrigin<'a> {
    pub name: String,
    /// The name of the source tensor that this tensor is a copy or a slice of.
    pub source: &'a str,
    pub expert: Option<usize>,
}

/// A model with the tensors that a layout's loaders want.
pub struct Restated<'a> {
    pub model: Checkpoint,
    /// Where its tensors come from, for those that the source lacks.
    pub origins: Vec<SplitOrigin<'a>>,
    pub warnings: Vec<String>,
}

impl<'a> Anatomy<'a> {
    pub fn of(model: &'a Checkpoint) -> Result<Self, Problem> {
        let ModelTypes { diffusers_class, outer, text } = ModelTypes::of(model)?;
        let model_type = diffusers_class.or(outer);
        let mut anatomy = Self {
            model,
            model_type,
            text_model_type: text.filter(|_| text != model_type),
            is_diffusion: diffusers_class.is_some(),
            is_tested: model_type.is_some_and(is_tested_type)
                && text.is_none_or(is_tested_text_model),
            is_conv1d: model.tensors.iter().any(is_transposed_qkv),
            renames: Vec::new(),
            has_other_backbone: true,
        };
        anatomy.is_conv1d |= anatomy.is_any_of(model_types::WITH_CONV1D);
        anatomy.renames = anatomy.model_types().flat_map(model_types::renames).copied().collect();
        if text.is_some() {
            anatomy.renames.extend(model_types::TEXT_MODEL_RENAMES);
        }
        anatomy.has_other_backbone =
            model.tensors.iter().any(|tensor| anatomy.kind_of(tensor).is_backbone());
        Ok(anatomy)
    }

    /// Carries this anatomy over to `model`, which is the result of [`transpose`](Self::transpose)
    /// or [`split_experts`](Self::split_experts).
    pub fn restated(&self, model: &'a Checkpoint) -> Self {
        Self { model, ..self.clone() }
    }

    /// The model's own `model_type`, and that of any text model inside it.
    pub fn model_types(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.model_type.into_iter().chain(self.text_model_type)
    }

    pub fn is_any_of(&self, model_types: &[&str]) -> bool {
        self.model_types().any(|own| model_types.contains(&own))
    }

    pub fn kind_of(&self, tensor: &Tensor) -> TensorKind {
        if tensor.dtype.precision().is_none() {
            return TensorKind::NotFloat;
        }
        if tensor.shape.len() < 2 {
            return TensorKind::Vector;
        }
        if is_fused_experts(tensor) {
            let is_in_tower = self.is_in_tower(&tensor.name);
            return if is_in_tower { TensorKind::TowerExperts } else { TensorKind::FusedExperts };
        }
        let is_matrix = tensor.shape.len() == 2 && !tensor.shape.contains(&0);
        match module_of(tensor) {
            Some(module) if is_matrix => self.kind_of_matrix(tensor, module),
            Some(module) if matches!(leaf_of(module), "embed_q" | "unembed_out") => {
                TensorKind::Heads
            }
            _ => TensorKind::OtherParameter,
        }
    }

    fn kind_of_matrix(&self, tensor: &Tensor, module: &str) -> TensorKind {
        let leaf = leaf_of(module);
        if names::is_embedding(module) {
            TensorKind::Embedding
        } else if names::is_head(module) {
            TensorKind::Head
        } else if names::is_router(module) {
            TensorKind::Router
        } else if leaf == "out_proj" && self.has_sibling(module, "in_proj_weight") {
            TensorKind::MultiheadOutput
        } else if self.is_in_tower(&tensor.name) {
            TensorKind::Tower
        } else if LayerName::of(module).is_none() {
            TensorKind::OutsideLayers
        } else if leaf == "eh_proj" {
            TensorKind::MtpProjection
        } else if module.contains(".indexer.") {
            TensorKind::Indexer
        } else if matches!(leaf, "x_proj" | "dt_proj")
            || (self.has_other_backbone && self.is_in_mamba(module))
        {
            TensorKind::Mamba
        } else if !names::is_linear(module) {
            TensorKind::UnknownMatrix
        } else if experts_of(tensor).is_some() {
            TensorKind::Expert
        } else {
            TensorKind::Linear
        }
    }

    pub fn is_in_tower(&self, name: &str) -> bool {
        if self.is_diffusion || !self.has_other_backbone {
            return false;
        }
        let has_tower_name = self.loaded_name(name).split('.').any(is_tower)
            || (name.starts_with("encoder.") && self.is_any_of(model_types::WITH_ENCODER_TOWER));
        // A contrastive model such as CLIP, which has a `logit_scale`, has two equal halves.
        // Neither counts as a tower.
        has_tower_name && self.model.tensor("logit_scale").is_none()
    }

    /// Whether the module is a projection of a Mamba-1 mixer, which unlike Mamba-2 has an `x_proj`.
    pub fn is_in_mamba(&self, module: &str) -> bool {
        matches!(leaf_of(module), "in_proj" | "out_proj" | "x_proj" | "dt_proj")
            && self.has_sibling(module, "x_proj.weight")
    }

    fn has_sibling(&self, module: &str, sibling: &str) -> bool {
        self.model.tensor(&format!("{}.{sibling}", parent_of(module))).is_some()
    }

    /// The name that a module has once it is loaded, apart from wrappers such as `model.`.
    pub fn loaded_name<'n>(&self, name: &'n str) -> Cow<'n, str> {
        let mut name = Cow::from(name);
        for (in_file, loaded) in &self.renames {
            if name.contains(in_file) {
                // With a dot at each end, only whole parts of the name match.
                let dotted = format!(".{name}.");
                let renamed = dotted.replacen(&format!(".{in_file}."), &format!(".{loaded}."), 1);
                name = renamed[1..renamed.len() - 1].to_owned().into();
            }
        }
        name
    }

    pub fn expert_names(&self) -> ExpertNames {
        if self.is_any_of(model_types::WITH_MIXTRAL_EXPERTS) {
            ExpertNames::Mixtral
        } else {
            ExpertNames::Usual
        }
    }

    /// Returns the model with its fused experts split into one weight for each projection of each
    /// expert.
    pub fn split_experts(&self) -> Checkpoint {
        let names = self.expert_names();
        let mut tensors = Vec::new();
        for tensor in &self.model.tensors {
            match FusedExperts::of(self.model, tensor) {
                Some(fused) => tensors.extend(fused.split(names)),
                None => tensors.push(Tensor { name: names.rename(&tensor.name), ..tensor.clone() }),
            }
        }
        self.model.with_tensors(tensors)
    }

    /// Where each tensor of [`Self::split_experts`] comes from. The parts of one expert are in the
    /// order of their rows.
    pub fn split_origins(&self) -> Vec<SplitOrigin<'a>> {
        let names = self.expert_names();
        let mut origins = Vec::new();
        for tensor in &self.model.tensors {
            let source = &*tensor.name;
            let Some(fused) = FusedExperts::of(self.model, tensor) else {
                origins.push(SplitOrigin { name: names.rename(source), source, expert: None });
                continue;
            };
            for expert in 0..tensor.shape[0] {
                let origin = |name| SplitOrigin { name, source, expert: Some(expert) };
                origins.extend(fused.names_of(expert, names).into_iter().map(origin));
            }
        }
        origins
    }

    /// The model with the chosen `Conv1D` weights transposed, as an `nn.Linear` has them.
    pub fn transpose(&self, is_chosen: impl Fn(&Tensor) -> bool) -> Checkpoint {
        let restate = |tensor: &Tensor| match (tensor.matrix(), &tensor.shape[..]) {
            (Some(matrix), &[inputs, outputs]) if is_conv1d(tensor) && is_chosen(tensor) => {
                let view = Some(matrix.transposed().into());
                Tensor { shape: vec![outputs, inputs], view, ..tensor.clone() }
            }
            _ => tensor.clone(),
        };
        self.model.with_tensors(self.model.tensors.iter().map(restate).collect())
    }
}

/// Whether the tensor is a fused QKV stored as `[inputs, outputs]`. A fused QKV has more outputs
/// than inputs, so its shape shows that.
fn is_transposed_qkv(tensor: &Tensor) -> bool {
    tensor.name.ends_with("c_attn.weight")
        && matches!(tensor.shape[..], [rows, columns] if rows < columns)
}

struct ModelTypes<'a> {
    diffusers_class: Option<&'a str>,
    outer: Option<&'a str>,
    text: Option<&'a str>,
}

impl<'a> ModelTypes<'a> {
    fn of(model: &'a Checkpoint) -> Result<Self, Problem> {
        let text = match setting_of::<&Object>(&model.config, "text_config")? {
            Some(text_config) => setting_of(text_config, "model_type")?,
            None => None,
        };
        Ok(Self {
            diffusers_class: setting_of(&model.config, "_class_name")?,
            outer: setting_of(&model.config, "model_type")?,
            text,
        })
    }
}
