//! The description of an architecture. The module `families` has one for each architecture that
//! requant knows.

use serde_json::Value;

use super::config::Config;
use super::hyperparameters::Hyperparameters;
use super::mtp::MtpSupport;
use super::names::LayerName;
use super::role::{Half, Part, Role};
use super::structure::{
    AttentionKind, AttentionMask, Classifier, Ffn, ForwardScaling, LayerPattern, Norm,
    NormPlacement, Positions, QkNorm, Routing, RowLayout,
};
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;

/// A table from roles to a checkpoint's module names, without the layer's prefix and without
/// `.weight`. A role appears several times if checkpoints have spelt it in several ways.
pub type ModuleNames = &'static [(Role, &'static str)];

/// Stands for an expert's number in [`ModuleNames`].
pub const EXPERT_NUMBER: char = '#';

pub struct Family {
    /// The family's name in messages.
    pub name: &'static str,
    /// The `model_type` in its config.json.
    pub model_type: &'static str,
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,
    /// Tells apart the families that share a `model_type`. Exactly one of them fits any config.
    pub fits: fn(&Config) -> bool,

    // How the forward pass computes.
    pub norm: Norm,
    pub norm_placement: NormPlacement,
    pub positions: Positions,
    /// A model of a causal family may still be bidirectional, so only its
    /// [`Hyperparameters::mask`] tells how to run it.
    pub mask: AttentionMask,
    pub attention: AttentionKind,
    pub qk_norm: QkNorm,
    pub layer_pattern: LayerPattern,
    pub ffn: Ffn,
    pub routing: Routing,
    pub scaling: ForwardScaling,
    pub classifier: Classifier,

    // How a checkpoint names and stores the tensors.
    /// The part of a tensor name that comes before the layer number.
    pub stack: &'static str,
    pub modules: &'static [ModuleNames],
    pub row_layouts: &'static [RowLayout],
    /// None if llama.cpp has no layer for multi-token prediction in this architecture.
    pub mtp: Option<MtpSupport>,

    // What llama.cpp can load.
    pub biases: Biases,
    pub lm_head: LmHead,
    /// Whether `head_dim` may be other than `hidden_size` / `num_attention_heads`.
    pub allows_any_head_dim: bool,
    /// Whether the dense FFNs of its layers may differ in width.
    pub allows_ffn_width_by_layer: bool,
    /// The values of `rope_type` that llama.cpp supports for this family, besides `linear` and
    /// `yarn`.
    pub rope_types: &'static [&'static str],
    /// Whether llama.cpp reads YaRN's betas and `mscale_all_dim` from the file. Otherwise it has the
    /// paper's betas, and `mscale_all_dim` only with MLA.
    pub reads_yarn_keys: bool,
    /// Whether llama.cpp leaves RoPE out if `rope.scaling.finetuned` is false.
    pub has_rope_switch: bool,
    /// Whether its tokenizer strips the white space after special tokens, which llama.cpp does only
    /// for a model with Phi-3 in its name.
    pub strips_after_special_tokens: bool,

    // How to read its config.json.
    /// The setting that holds the epsilon of its norms.
    pub epsilon_key: &'static str,
    /// The values that transformers uses for settings that the config lacks.
    pub defaults: fn() -> Value,
    /// The settings that llama.cpp hard-codes, each with its one allowed value or a list of allowed
    /// values.
    pub built_in: fn() -> Value,
    pub count_layers: fn(&Config) -> Result<usize, Problem>,
    /// Reads the settings that not every family has.
    pub configure: fn(&Config, &mut Hyperparameters) -> Result<(), Problem>,
}

/// The linear modules whose bias llama.cpp adds.
#[derive(Clone, Copy)]
pub enum Biases {
    /// llama.cpp adds each of these biases if the model has it.
    Optional(&'static [Role]),
    /// transformers loads these biases only if the config has `attention_bias` or `mlp_bias`.
    ByConfig(&'static [Role]),
    /// llama.cpp does not load a model that lacks these biases.
    Required(&'static [Role]),
}

impl Biases {
    pub const NONE: Self = Self::Optional(&[]);

    pub fn include(self, role: Role) -> bool {
        let (Self::Optional(roles) | Self::ByConfig(roles) | Self::Required(roles)) = self;
        roles.contains(&role)
    }
}

/// How llama.cpp finds the LM head, `output.weight`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LmHead {
    /// llama.cpp uses the embedding as the head if the file has no `output.weight`.
    Optional,
    /// llama.cpp needs an `output.weight`, even one that repeats the embedding.
    Required,
    /// llama.cpp always uses the embedding as the head.
    Tied,
}

/// Where a module is in a model.
pub struct Place {
    pub role: Role,
    pub layer: Option<usize>,
    pub expert: Option<usize>,
}

impl Family {
    pub fn is_decoder(&self) -> bool {
        self.mask == AttentionMask::Causal
    }

    pub fn has(&self, role: Role) -> bool {
        self.rows().any(|(own, _)| own == role)
    }

    pub fn has_row_layout(&self, layout: RowLayout) -> bool {
        self.row_layouts.contains(&layout)
    }

    /// The norm whose output is this linear module's input, with at most a gate in between.
    pub fn input_norm(&self, linear: Role) -> Option<Role> {
        use Role::*;
        let is_beside_dense = self.routing == Routing::BesideDense;
        match linear {
            Qkv | Query | Key | Value | QueryA | KvA | DeltaQkv | DeltaGate | BetaAlpha | Beta
            | Alpha | ShortConvInput | MambaInput => self.norm_placement.before(Half::Mixer),
            QueryB => Some(QueryANorm),
            KvB => Some(KvANorm),
            DeltaOutput => Some(DeltaNorm),
            MambaOutput => Some(MambaNorm),
            Router if is_beside_dense => None,
            ExpertGate | ExpertUp | ExpertGateUp if is_beside_dense => Some(ExpertsNorm),
            Gate | Up | GateUp | Router | ExpertGate | ExpertUp | ExpertGateUp | SharedRouter
            | SharedGate | SharedUp | LatentDown => self.norm_placement.before(Half::FeedForward),
            Output => Some(self.final_norm()),
            _ => None,
        }
    }

    /// The norm between the last layer and the LM head.
    pub fn final_norm(&self) -> Role {
        if self.has(Role::FinalEmbeddingNorm) { Role::FinalEmbeddingNorm } else { Role::FinalNorm }
    }

    /// Whether a checkpoint stores w for this norm, whose gain is 1 + w.
    pub fn stores_gain_minus_one(&self, norm: Role) -> bool {
        // DeltaNet's gated norm is a class of its own, which stores the gain itself.
        self.norm == Norm::RmsOnePlus && norm.is_norm() && norm != Role::DeltaNorm
    }

    pub fn config<'a>(&self, checkpoint: &'a Checkpoint) -> Config<'a> {
        Config::new(checkpoint, (self.defaults)())
    }

    /// The [bare names](super::names::bare_name) that a checkpoint may have for a module.
    pub(super) fn names_of(
        &self,
        role: Role,
        layer: Option<usize>,
    ) -> impl Iterator<Item = String> {
        let start = layer.map(|layer| format!("{}.{layer}.", self.stack)).unwrap_or_default();
        let rows = self.rows().filter(move |&(own, _)| own == role);
        rows.map(move |(_, name)| format!("{start}{name}"))
    }

    /// Finds the roles and the layer of a module from its bare name. A fused module has several
    /// roles. The name of one expert of a fused tensor is the tensor's name with the expert's
    /// number at the end.
    pub fn places_of(&self, module: &str) -> impl Iterator<Item = Place> {
        let in_layer = LayerName::of(module).filter(|name| name.stack == self.stack);
        let layer = in_layer.map(|name| name.index);
        let within_layer = in_layer.map_or(module, |name| name.rest);
        // A second number in the name, after the layer's, is an expert's number.
        let numbered = LayerName::of(within_layer);
        let wanted = match numbered {
            None => within_layer.to_owned(),
            Some(LayerName { stack, rest: "", .. }) => stack.to_owned(),
            Some(LayerName { stack, rest, .. }) => format!("{stack}.{EXPERT_NUMBER}.{rest}"),
        };
        let expert = numbered.map(|name| name.index);
        let is_it = move |&(role, name): &(Role, &str)| {
            name == wanted && (role.part() == Part::Outer) == layer.is_none()
        };
        self.rows().filter(is_it).map(move |(role, _)| Place { role, layer, expert })
    }

    fn rows(&self) -> impl Iterator<Item = (Role, &'static str)> {
        self.modules.iter().copied().flatten().copied()
    }
}
