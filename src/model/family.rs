//! What there is to say about an architecture. `families` says it for each.

use serde_json::Value;

use super::config::Config;
use super::hyperparameters::Hyperparameters;
use super::names::LayerName;
use super::role::{Half, Part, Role};
use super::structure::{
    AttentionKind, AttentionMask, Ffn, ForwardScaling, LayerPattern, Norm, NormPlacement,
    Positions, QkNorm, Routing, RowLayout,
};
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;

/// What a checkpoint calls some modules, within their layer and without `.weight`. A role may have
/// several rows, for the ways in which checkpoints have been saved.
pub type ModuleNames = &'static [(Role, &'static str)];

/// Stands for an expert's number in [`ModuleNames`].
pub const EXPERT_NUMBER: char = '#';

pub struct Family {
    /// For messages.
    pub name: &'static str,
    /// In a config.json.
    pub model_type: &'static str,
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,

    // What it computes.
    pub norm: Norm,
    pub norm_placement: NormPlacement,
    pub positions: Positions,
    pub mask: AttentionMask,
    pub attention: AttentionKind,
    pub qk_norm: QkNorm,
    pub layer_pattern: LayerPattern,
    pub ffn: Ffn,
    pub routing: Routing,
    pub scaling: ForwardScaling,

    // How a checkpoint stores it.
    /// What comes before the number of a layer.
    pub stack: &'static str,
    pub modules: &'static [ModuleNames],
    pub row_layouts: &'static [RowLayout],

    // What llama.cpp can load.
    pub biases: Biases,
    pub lm_head: LmHead,
    /// Whether `head_dim` may be other than `hidden_size` / `num_attention_heads`.
    pub allows_any_head_dim: bool,
    /// Whether the dense FFNs of its layers may differ in width.
    pub allows_ffn_width_by_layer: bool,
    /// The values of `rope_type` that it has besides `linear` and `yarn`.
    pub rope_types: &'static [&'static str],
    /// Whether its tokenizer strips the white space after special tokens, which llama.cpp does only
    /// for a model with Phi-3 in its name.
    pub strips_after_special_tokens: bool,

    // How to read its config.json.
    /// The setting that holds the epsilon of its norms.
    pub epsilon_key: &'static str,
    /// What transformers takes for a setting that the config lacks.
    pub defaults: fn() -> Value,
    /// Settings that llama.cpp hard-codes, each with the value or the list of values that will do.
    pub built_in: fn() -> Value,
    /// Reads the settings that not every family has.
    pub configure: fn(&Config, &mut Hyperparameters) -> Result<(), Problem>,
}

/// The linear modules whose bias llama.cpp adds.
#[derive(Clone, Copy)]
pub enum Biases {
    /// Each counts if the model has it.
    Optional(&'static [Role]),
    /// transformers loads them only if the config has `attention_bias` or `mlp_bias`.
    ByConfig(&'static [Role]),
    /// llama.cpp does not load a model without them.
    Required(&'static [Role]),
}

impl Biases {
    pub const NONE: Self = Self::Optional(&[]);

    pub fn include(self, role: Role) -> bool {
        let (Self::Optional(roles) | Self::ByConfig(roles) | Self::Required(roles)) = self;
        roles.contains(&role)
    }
}

/// What llama.cpp does about `output.weight`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LmHead {
    /// It takes the embedding if the file has none.
    Optional,
    /// It needs one, even if that repeats the embedding.
    Required,
    /// It always takes the embedding.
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
            | Alpha => self.norm_placement.before(Half::Mixer),
            QueryB => Some(QueryANorm),
            KvB => Some(KvANorm),
            DeltaOutput => Some(DeltaNorm),
            Router if is_beside_dense => None,
            ExpertGate | ExpertUp | ExpertGateUp if is_beside_dense => Some(ExpertsNorm),
            Gate | Up | GateUp | Router | ExpertGate | ExpertUp | ExpertGateUp | SharedRouter
            | SharedGate | SharedUp => self.norm_placement.before(Half::FeedForward),
            Output => Some(FinalNorm),
            _ => None,
        }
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

    /// What a module is, by its bare name. A fused module has several roles. One expert of a fused
    /// tensor is named as that tensor, with the expert's number at the end.
    pub fn places_of(&self, module: &str) -> impl Iterator<Item = Place> {
        let in_layer = LayerName::of(module).filter(|name| name.stack == self.stack);
        let layer = in_layer.map(|name| name.index);
        let within_layer = in_layer.map_or(module, |name| name.rest);
        // Any second number is an expert's.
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
