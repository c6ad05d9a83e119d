//! Each architecture, described once. Conversion, calibration and checkpoints all read these.

mod bert;
mod deepseek;
mod gemma;
mod gpt2;
mod gpt_oss;
mod granite;
mod llama;
mod neox;
mod phi3;
mod qwen;
mod qwen_hybrid;

use serde_json::Value;

pub use deepseek::SIGMOID;

use super::config::Config;
use super::{Hyperparameters, LayerName, Pairs};
use crate::container::Problem;
use crate::model::Role;

/// What a checkpoint calls some modules, within their layer and without `.weight`. A role may have
/// several rows, for the ways in which checkpoints have been saved. `#` is an expert's number.
type Names = &'static [(Role, &'static str)];

pub struct Family {
    /// For messages.
    pub name: &'static str,
    /// In a config.json.
    pub model_type: &'static str,
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,
    /// It has only dense layers with a norm before each half, which is all that AWQ knows.
    pub is_plain: bool,

    pub norm: Norm,
    pub positions: Positions,
    pub activation: Activation,

    /// What comes before the number of a layer.
    pub stack: &'static str,
    pub modules: &'static [Names],
    /// The modules that a model may lack.
    pub optional: &'static [Role],
    pub layout: Layout,

    /// The linear modules whose bias llama.cpp adds.
    pub biases: &'static [Role],
    /// Whether llama.cpp insists on those.
    pub needs_biases: bool,
    /// Whether llama.cpp insists on an output matrix, even if that repeats the embedding.
    pub needs_output: bool,
    /// Whether llama.cpp always takes the embedding for the output matrix.
    pub ties_output: bool,
    /// The values of `rope_type` that llama.cpp has for it, besides `linear` and `yarn`.
    pub rope_types: &'static [&'static str],

    /// What transformers takes for a setting that the config lacks.
    pub defaults: fn() -> Value,
    /// Settings that llama.cpp has built in, each with the value or the list of values that will do.
    pub built_in: fn() -> Value,
    /// Reads the settings that not every family has.
    pub configure: fn(&Config, &mut Hyperparameters) -> Result<(), Problem>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Norm {
    /// x / √mean(x²) · gain
    Rms,
    /// The same, where a checkpoint stores gain − 1.
    RmsFromZero,
    /// (x − mean(x)) / √variance(x) · gain + bias
    Layer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Positions {
    /// A table whose rows are added to the embedding.
    Learned,
    /// A penalty on attention that grows with the distance (Press et al., 2021).
    Alibi,
    Rope {
        in_checkpoint: Pairs,
        in_gguf: Pairs,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// In its tanh form.
    Gelu,
}

/// How a checkpoint's matrices differ from a row for each output, in llama.cpp's order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Plain,
    /// transformers' `Conv1D` stores `[inputs, outputs]`.
    Conv1d,
    /// The fused matrix has the query, key and value of one head, and then those of the next.
    QkvByHead,
    /// DeltaNet's fused matrix has the query, key, values and gates of one key head at a time.
    QkvzByHead,
    /// DeltaNet's value heads come key head by key head, where llama.cpp goes round the key heads.
    ValuesByKey,
    /// Gate and up rows take turns, and float experts are `[expert, inputs, outputs]`.
    InterleavedExperts,
}

impl Positions {
    const HALVES: Self = Self::Rope { in_checkpoint: Pairs::Halves, in_gguf: Pairs::Halves };
}

impl Norm {
    /// It follows the architecture's name.
    pub fn gguf_epsilon_key(self) -> &'static str {
        match self {
            Self::Rms | Self::RmsFromZero => "attention.layer_norm_rms_epsilon",
            Self::Layer => "attention.layer_norm_epsilon",
        }
    }
}

impl Family {
    /// Where several have one GGUF architecture, the first stands for it.
    #[rustfmt::skip]
    pub const ALL: [&Self; 25] = [
        &llama::LLAMA, &llama::MISTRAL, &llama::MIXTRAL,
        &qwen::QWEN2, &qwen::QWEN2_MOE, &qwen::QWEN3, &qwen::QWEN3_MOE,
        &qwen_hybrid::QWEN3_NEXT, &qwen_hybrid::QWEN3_5, &qwen_hybrid::QWEN3_5_MOE,
        &gemma::GEMMA2, &gemma::GEMMA3, &gemma::GEMMA4, &phi3::PHI3,
        &granite::GRANITE, &granite::GRANITE_MOE,
        &deepseek::DEEPSEEK_V2, &deepseek::DEEPSEEK_V3, &deepseek::GLM4_MOE, &gpt_oss::GPT_OSS,
        &gpt2::GPT2, &gpt2::STARCODER, &neox::BLOOM, &neox::GPT_NEOX, &bert::BERT,
    ];

    /// The names of those that pass a test, as a sentence lists them.
    pub fn list(test: impl Fn(&Self) -> bool) -> String {
        let mut names: Vec<_> = Self::ALL.iter().filter(|it| test(it)).map(|it| it.name).collect();
        let last = names.pop().unwrap_or_default();
        format!("{} and {last}", names.join(", "))
    }

    fn rows(&self) -> impl Iterator<Item = (Role, &'static str)> {
        self.modules.iter().copied().flatten().copied()
    }

    /// An encoder has no final norm.
    pub fn is_decoder(&self) -> bool {
        self.has(Role::FinalNorm)
    }

    /// Whether its sliding layers have a RoPE of their own.
    pub(super) fn has_sliding_rope(&self) -> bool {
        !(self.defaults)()["rope_local_base_freq"].is_null()
    }

    pub fn has(&self, role: Role) -> bool {
        self.rows().any(|it| it.0 == role)
    }

    /// The [bare names](super::names::bare_name) that a checkpoint may have for a module.
    pub(super) fn names_of(
        &self,
        role: Role,
        layer: Option<usize>,
    ) -> impl Iterator<Item = String> {
        let start = layer.map(|layer| format!("{}.{layer}.", self.stack)).unwrap_or_default();
        self.rows().filter(move |it| it.0 == role).map(move |(_, name)| format!("{start}{name}"))
    }

    /// The role and the layer of a module, by its bare name.
    pub(super) fn role_of(&self, module: &str) -> Option<(Role, Option<usize>)> {
        let in_layer = LayerName::of(module).filter(|it| it.stack == self.stack);
        let name = in_layer.map_or(module, |it| it.rest);
        self.rows().find(|it| it.1 == name).map(|it| (it.0, in_layer.map(|it| it.index)))
    }
}

/// The settings of `base`, with `own` added or in their place.
fn merged(mut base: Value, own: Value) -> Value {
    own.as_object().into_iter().flatten().for_each(|(key, value)| base[key] = value.clone());
    base
}

#[cfg(test)]
#[test]
fn the_docs_list_every_family() {
    let page = include_str!("../../../docs/inputs.md");
    let rows = page.lines().skip_while(|line| !line.starts_with("| Family |")).skip(2);
    let listed = rows.map_while(|row| row.rsplit_once('|')?.0.rsplit_once('|')).map(|it| it.0);
    let row = |it: &Family| format!("| {} | `{}` | `{}` ", it.name, it.model_type, it.architecture);
    assert_eq!(Vec::from_iter(listed), Family::ALL.map(row));
}
