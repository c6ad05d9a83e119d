//! Each architecture, described once. Conversion, calibration and checkpoints all read these.

mod gpt2;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use serde_json::Value;

use super::{LayerName, Pairs, Role};

pub struct Family {
    /// For messages.
    pub name: &'static str,
    /// In a config.json.
    pub model_type: &'static str,
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,

    pub norm: Norm,
    pub positions: Positions,
    pub attention: Attention,
    pub window: Window,
    pub feed_forward: FeedForward,
    /// The modules whose bias llama.cpp adds, if the model has one.
    pub biases: &'static [Role],
    /// llama.cpp reads a divisor for each of RoPE's frequencies, if the model has those.
    pub has_rope_freqs: bool,

    /// transformers' `base_model_prefix`. It starts every name but the output's, unless the model
    /// was saved without its head.
    pub prefix: &'static str,
    /// What comes between that and the number of a layer.
    pub stack: &'static str,
    pub outer_modules: &'static [(Role, &'static str)],
    pub layer_modules: &'static [(Role, &'static str)],
    /// Its layers are transformers' `Conv1D`, which stores a weight as `[inputs, outputs]`.
    pub is_conv1d: bool,

    /// transformers' `attribute_map`: the usual name of a setting, and this family's own.
    pub own_keys: &'static [(&'static str, &'static str)],
    /// What transformers takes for a setting that the config lacks.
    pub defaults: fn() -> Value,
    /// Settings that llama.cpp has built in, so that a config cannot have any other value.
    pub fixed: fn() -> Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Norm {
    /// x / √mean(x²) · gain
    Rms,
    /// (x − mean(x)) / √variance(x) · gain + bias
    Layer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Positions {
    /// A table whose rows are added to the embedding.
    Learned,
    /// With the pairs that llama.cpp turns. A checkpoint always has [`Pairs::Halves`].
    Rope { in_gguf: Pairs },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attention {
    /// One matrix gives queries, keys and values.
    Fused,
    Separate,
    /// The same, with a norm over each head of the queries and keys.
    QkNorm,
}

/// When the config's `sliding_window` holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Window {
    Never,
    Always,
    /// Under `use_sliding_window`, in the layers from `max_window_layers` on.
    InLaterLayers,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FeedForward {
    /// down(silu(gate(x)) · up(x))
    SwiGlu,
    /// down(gelu(up(x))), with the tanh form of GELU.
    Gelu,
}

impl Norm {
    /// It follows the architecture's name.
    pub fn gguf_epsilon_key(self) -> &'static str {
        match self {
            Self::Rms => "attention.layer_norm_rms_epsilon",
            Self::Layer => "attention.layer_norm_epsilon",
        }
    }
}

impl Family {
    /// Where several have one GGUF architecture, the first stands for it.
    pub const ALL: [&Self; 5] =
        [&llama::LLAMA, &mistral::MISTRAL, &qwen2::QWEN2, &qwen3::QWEN3, &gpt2::GPT2];

    /// The names of those that pass a test, as a sentence lists them.
    pub fn list(test: impl Fn(&Self) -> bool) -> String {
        let mut names: Vec<_> = Self::ALL.iter().filter(|it| test(it)).map(|it| it.name).collect();
        let last = names.pop().unwrap_or_default();
        format!("{} and {last}", names.join(", "))
    }

    /// What a checkpoint calls a module, before `.weight` or `.bias`.
    pub fn module_name(&self, role: Role, layer: Option<usize>, has_prefix: bool) -> String {
        let mut modules = self.outer_modules.iter().chain(self.layer_modules);
        let name = modules.find(|it| it.0 == role).map_or("", |it| it.1);
        let prefix = if has_prefix && role != Role::Output { self.prefix } else { "" };
        match layer {
            Some(layer) => format!("{prefix}{}.{layer}.{name}", self.stack),
            None => format!("{prefix}{name}"),
        }
    }

    /// The role and the layer of a checkpoint's module.
    pub fn role_of(&self, module: &str) -> Option<(Role, Option<usize>)> {
        let module = module.strip_prefix(self.prefix).unwrap_or(module);
        let (table, name, layer) = match LayerName::of(module).filter(|it| it.stack == self.stack) {
            Some(LayerName { index, rest, .. }) => (self.layer_modules, rest, Some(index)),
            None => (self.outer_modules, module, None),
        };
        table.iter().find(|it| it.1 == name).map(|it| (it.0, layer))
    }
}
