//! The description of a kind of tower. The module `towers` has one for each kind that requant knows.

use serde_json::Value as Json;

use super::entry::Entry;
use super::processor::Normalization;
use super::settings::{Settings, Sizes};
use crate::container::Problem;
use crate::container::gguf::Value;
use crate::model::families::GELU;
use crate::tensor::Matrix;

pub struct TowerFamily {
    /// The name of its models, for messages.
    pub name: &'static str,
    /// The values of `model_type` at the top level of config.json.
    pub model_types: &'static [&'static str],
    /// mtmd's `clip.projector_type`, which picks the graph.
    pub projector_type: &'static str,
    /// The texts that mtmd tokenizes around an image. No key holds their ids, so each has to be a
    /// token of the text model.
    pub image_tokens: &'static [&'static str],
    /// What its image processor does if its config does not say.
    pub normalization: Normalization,
    /// Whether its models differ in their image processors, so that no default will do.
    pub needs_processor_config: bool,
    /// The part of a tensor's name that comes before the number of its block.
    pub stack: &'static str,
    /// transformers' defaults for `vision_config`.
    pub defaults: fn() -> Json,
    /// The settings of `vision_config` that mtmd hard-codes, as in
    /// [`Family::built_in`](crate::model::Family::built_in).
    pub built_in: fn() -> Json,
    pub blueprint: fn(&Settings, Sizes) -> Result<Blueprint, Problem>,
}

/// All that one model's mmproj holds. mtmd takes most tensors as optional and ignores those that it
/// does not know, so a checkpoint has to have exactly these.
#[derive(Default)]
pub struct Blueprint {
    pub blocks: usize,
    /// The tensors of every block, without the block's prefix.
    pub block: Vec<Entry>,
    pub outer: Vec<Entry>,
    /// Vectors that are taken from the text model, each with its name in the mmproj.
    pub from_text_model: Vec<(&'static str, Matrix)>,
    pub image_size: usize,
    pub epsilon: f32,
    pub activation: Activation,
    /// The keys that not every tower has, without `clip.vision.`.
    pub keys: Vec<(&'static str, Value)>,
    /// Where llama.cpp computes this tower differently from transformers.
    pub caveat: Option<&'static str>,
}

/// The activation of the blocks' FFNs.
#[derive(Clone, Copy, Default)]
pub enum Activation {
    #[default]
    Gelu,
    Silu,
}

impl Activation {
    pub fn named(name: &str) -> Result<Self, Problem> {
        match name {
            "silu" | "swish" => Ok(Self::Silu),
            _ if GELU.contains(&name) => Ok(Self::Gelu),
            _ => Err(format!("its activation is '{name}', which is neither GELU nor SiLU")),
        }
    }

    /// The flag that selects it. With neither flag, mtmd would use quick GELU.
    pub fn key(self) -> &'static str {
        match self {
            Self::Gelu => "clip.use_gelu",
            Self::Silu => "clip.use_silu",
        }
    }
}
