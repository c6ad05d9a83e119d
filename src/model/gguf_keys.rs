//! The GGUF keys that hold hyperparameters: one table, which both reads and writes them.

use super::pooling::Pooling;
use super::structure::{Gating, Norm};
use crate::container::Problem;
use crate::container::gguf::{Metadata, Value};

/// The longest array that is read. No model has more layers than this.
const LONGEST_ARRAY: usize = 1024;

macro_rules! gguf_keys {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $name:literal,)+) => {
        /// The keys, with one field for each, in the order in which they are written.
        pub struct GgufKeys { $($(#[$doc])* pub $field: Key<$type>,)+ }

        impl GgufKeys {
            /// Returns the keys of this architecture, with no values yet.
            pub fn new(architecture: &str) -> Self {
                Self { $($field: Key { name: format!("{architecture}.{}", $name), value: None },)+ }
            }

            pub fn read(metadata: &Metadata) -> Result<Self, Problem> {
                let mut keys = Self::new(&metadata.architecture());
                $(keys.$field.read(metadata)?;)+
                Ok(keys)
            }

            /// Writes the keys that have a value into `metadata`.
            pub fn write(&self, metadata: &mut Metadata) {
                $(self.$field.write(metadata);)+
            }
        }
    };
}

gguf_keys! {
    block_count: usize = "block_count",
    /// How many of the blocks are for multi-token prediction (MTP).
    nextn_predict_layers: usize = "nextn_predict_layers",
    context_length: usize = "context_length",
    embedding_length: usize = "embedding_length",
    feed_forward_length: PerLayer = "feed_forward_length",
    head_count: usize = "attention.head_count",
    head_count_kv: PerLayer = "attention.head_count_kv",
    key_length: usize = "attention.key_length",
    value_length: usize = "attention.value_length",
    rms_norm_epsilon: f64 = "attention.layer_norm_rms_epsilon",
    layer_norm_epsilon: f64 = "attention.layer_norm_epsilon",
    vocab_size: usize = "vocab_size",

    expert_count: usize = "expert_count",
    expert_used_count: usize = "expert_used_count",
    expert_feed_forward_length: usize = "expert_feed_forward_length",
    expert_shared_feed_forward_length: usize = "expert_shared_feed_forward_length",
    expert_shared_count: usize = "expert_shared_count",
    moe_latent_size: usize = "moe_latent_size",

    shortconv_l_cache: usize = "shortconv.l_cache",
    ssm_conv_kernel: usize = "ssm.conv_kernel",
    ssm_inner_size: usize = "ssm.inner_size",
    ssm_state_size: usize = "ssm.state_size",
    ssm_group_count: usize = "ssm.group_count",
    /// Mamba-2 has one time step for each head.
    ssm_head_count: usize = "ssm.time_step_rank",

    rope_freq_base: f64 = "rope.freq_base",
    rope_dimension_count: usize = "rope.dimension_count",
    rope_scaling_factor: f64 = "rope.scaling.factor",
    /// An older key for RoPE's scaling factor.
    rope_scale_linear: f64 = "rope.scale_linear",
    rope_attn_factor: f64 = "rope.scaling.attn_factor",
    rope_original_context_length: usize = "rope.scaling.original_context_length",
    rope_scaling_type: String = "rope.scaling.type",
    yarn_beta_fast: f64 = "rope.scaling.yarn_beta_fast",
    yarn_beta_slow: f64 = "rope.scaling.yarn_beta_slow",
    /// In Granite's architectures, whether the model has RoPE at all.
    rope_scaling_finetuned: bool = "rope.scaling.finetuned",
    rope_freq_base_swa: f64 = "rope.freq_base_swa",
    rope_dimension_count_swa: usize = "rope.dimension_count_swa",
    max_alibi_bias: f64 = "attention.max_alibi_bias",

    causal: bool = "attention.causal",
    use_parallel_residual: bool = "use_parallel_residual",

    pooling_type: Pooling = "pooling_type",
    first_dense_inputs: usize = "dense_2_feat_in",
    first_dense_outputs: usize = "dense_2_feat_out",
    second_dense_inputs: usize = "dense_3_feat_in",
    second_dense_outputs: usize = "dense_3_feat_out",

    // A scale or a soft cap of 0 stands for none.
    attention_scale: f64 = "attention.scale",
    temperature_scale: f64 = "attention.temperature_scale",
    embedding_scale: f64 = "embedding_scale",
    residual_scale: f64 = "residual_scale",
    logit_scale: f64 = "logit_scale",
    attn_logit_softcapping: f64 = "attn_logit_softcapping",
    final_logit_softcapping: f64 = "final_logit_softcapping",

    sliding_window: usize = "attention.sliding_window",
    sliding_window_pattern: SwaPattern = "attention.sliding_window_pattern",
    shared_kv_layers: usize = "attention.shared_kv_layers",
    key_length_swa: usize = "attention.key_length_swa",
    value_length_swa: usize = "attention.value_length_swa",
    embedding_length_per_layer_input: usize = "embedding_length_per_layer_input",

    // DeltaNet borrows Mamba's keys.
    full_attention_interval: usize = "full_attention_interval",
    delta_head_len: usize = "ssm.state_size",
    delta_key_heads: usize = "ssm.group_count",
    delta_value_heads: usize = "ssm.time_step_rank",
    delta_value_width: usize = "ssm.inner_size",
    rope_dimension_sections: Vec<usize> = "rope.dimension_sections",
    deepstack_layers: usize = "n_deepstack_layers",

    expert_group_count: usize = "expert_group_count",
    expert_group_used_count: usize = "expert_group_used_count",
    leading_dense_block_count: usize = "leading_dense_block_count",
    expert_gating_func: Gating = "expert_gating_func",
    expert_weights_scale: f64 = "expert_weights_scale",
    expert_weights_norm: bool = "expert_weights_norm",

    // With MLA, llama.cpp caches the latent as one KV head. The usual keys for the KV head count
    // and the K and V lengths then describe that cache, and the true sizes of a head have keys of
    // their own.
    mla_cache_heads: usize = "attention.head_count_kv",
    mla_cache_key_length: usize = "attention.key_length",
    mla_cache_value_length: usize = "attention.value_length",
    key_length_mla: usize = "attention.key_length_mla",
    value_length_mla: usize = "attention.value_length_mla",
    q_lora_rank: usize = "attention.q_lora_rank",
    kv_lora_rank: usize = "attention.kv_lora_rank",
    /// YaRN's `mscale_all_dim`, or with MLA a tenth of it.
    yarn_log_multiplier: f64 = "rope.scaling.yarn_log_multiplier",
}

impl GgufKeys {
    /// The key that holds the epsilon of this kind of norm.
    pub fn epsilon(&self, norm: Norm) -> &Key<f64> {
        if norm.is_layer_norm() { &self.layer_norm_epsilon } else { &self.rms_norm_epsilon }
    }

    pub fn epsilon_mut(&mut self, norm: Norm) -> &mut Key<f64> {
        if norm.is_layer_norm() { &mut self.layer_norm_epsilon } else { &mut self.rms_norm_epsilon }
    }
}

pub struct Key<T> {
    /// The key's full name, with the architecture in front.
    pub name: String,
    pub value: Option<T>,
}

impl<T: KeyValue> Key<T> {
    pub fn set(&mut self, value: T) {
        self.value = Some(value);
    }

    /// Returns the value, or an error if it is absent. This is for a key that llama.cpp has no
    /// default for.
    pub fn need(&self) -> Result<T, Problem> {
        self.value.clone().ok_or_else(|| format!("its metadata has no {}", self.name))
    }

    fn read(&mut self, metadata: &Metadata) -> Result<(), Problem> {
        self.value = T::read(metadata, &self.name)?;
        Ok(())
    }

    fn write(&self, metadata: &mut Metadata) {
        if let Some(value) = &self.value {
            metadata.set(&self.name, value.to_value());
        }
    }
}

/// A count for each layer, stored as one number if all layers agree, and otherwise as an array.
#[derive(Clone)]
pub enum PerLayer {
    Same(usize),
    Each(Vec<usize>),
}

impl PerLayer {
    pub fn of(counts: Vec<usize>) -> Self {
        let is_uniform = counts.iter().all(|&count| count == counts[0]);
        if is_uniform { Self::Same(counts[0]) } else { Self::Each(counts) }
    }

    /// Returns this layer's count, or None if the array is too short to have it.
    pub fn at(&self, layer: usize) -> Option<usize> {
        match self {
            Self::Same(count) => Some(*count),
            Self::Each(counts) => counts.get(layer).copied(),
        }
    }
}

/// Which layers have sliding-window attention.
#[derive(Clone)]
pub enum SwaPattern {
    /// Every layer slides except each n-th.
    Period(usize),
    Each(Vec<bool>),
}

impl SwaPattern {
    /// Whether this layer has a sliding window, or None if the array is too short to say.
    pub fn slides(&self, layer: usize) -> Option<bool> {
        match self {
            Self::Period(period) => Some(!(layer + 1).is_multiple_of(*period)),
            Self::Each(flags) => flags.get(layer).copied(),
        }
    }
}

/// A type that a key may have, and how GGUF stores it.
pub trait KeyValue: Clone {
    /// None if the key is absent. A value of another type is an error.
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem>;

    fn to_value(&self) -> Value;
}

impl KeyValue for usize {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        metadata.count(name).map_err(has)
    }

    fn to_value(&self) -> Value {
        Value::count(*self)
    }
}

impl KeyValue for f64 {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        metadata.number(name).map_err(has)
    }

    fn to_value(&self) -> Value {
        Value::f32(*self as f32)
    }
}

impl KeyValue for bool {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        metadata.flag(name).map_err(has)
    }

    fn to_value(&self) -> Value {
        Value::bool(*self)
    }
}

impl KeyValue for String {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        let bytes = metadata.text(name).map_err(has)?;
        Ok(bytes.map(|bytes| Self::from_utf8_lossy(bytes).into_owned()))
    }

    fn to_value(&self) -> Value {
        Value::text(self)
    }
}

/// An array of integers, or of flags as 0 and 1.
impl KeyValue for Vec<usize> {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        let Some(value) = metadata.get(name) else { return Ok(None) };
        let count = |item: &serde_json::Value| match item.as_bool() {
            Some(flag) => Some(usize::from(flag)),
            None => item.as_u64()?.try_into().ok(),
        };
        let json = value.to_json(LONGEST_ARRAY);
        match json.as_array().and_then(|items| items.iter().map(count).collect()) {
            Some(counts) => Ok(Some(counts)),
            None => Err(format!("its {name} is not a short array of integers of 0 or more")),
        }
    }

    fn to_value(&self) -> Value {
        Value::i32s(self.iter().map(|&count| count as i32))
    }
}

impl KeyValue for PerLayer {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        if metadata.get(name).and_then(Value::array_len).is_some() {
            Ok(Vec::read(metadata, name)?.map(Self::Each))
        } else {
            Ok(usize::read(metadata, name)?.map(Self::Same))
        }
    }

    fn to_value(&self) -> Value {
        match self {
            Self::Same(count) => count.to_value(),
            Self::Each(counts) => counts.to_value(),
        }
    }
}

impl KeyValue for SwaPattern {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        Ok(PerLayer::read(metadata, name)?.map(|stored| match stored {
            PerLayer::Same(period) => Self::Period(period),
            PerLayer::Each(flags) => Self::Each(flags.iter().map(|&flag| flag != 0).collect()),
        }))
    }

    fn to_value(&self) -> Value {
        match self {
            Self::Period(period) => period.to_value(),
            Self::Each(flags) => Value::bools(flags.iter().copied()),
        }
    }
}

/// The numbers are those of llama.cpp's `llama_expert_gating_func_type`, where 0 is "not stated".
impl KeyValue for Gating {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        match usize::read(metadata, name)? {
            None | Some(0) => Ok(None),
            Some(1) => Ok(Some(Self::Softmax)),
            Some(2) => Ok(Some(Self::Sigmoid)),
            Some(other) => Err(format!("its {name} ({other}) is neither softmax nor sigmoid")),
        }
    }

    fn to_value(&self) -> Value {
        match self {
            Self::Softmax => Value::u32(1),
            Self::Sigmoid => Value::u32(2),
        }
    }
}

/// The numbers are those of llama.cpp's `llama_pooling_type`.
impl KeyValue for Pooling {
    fn read(metadata: &Metadata, name: &str) -> Result<Option<Self>, Problem> {
        match usize::read(metadata, name)? {
            None => Ok(None),
            Some(0) => Ok(Some(Self::None)),
            Some(1) => Ok(Some(Self::Mean)),
            Some(2) => Ok(Some(Self::Cls)),
            Some(3) => Ok(Some(Self::Last)),
            Some(4) => Ok(Some(Self::Rank)),
            Some(other) => Err(format!("its {name} ({other}) is no pooling that requant knows")),
        }
    }

    fn to_value(&self) -> Value {
        Value::u32(match self {
            Self::None => 0,
            Self::Mean => 1,
            Self::Cls => 2,
            Self::Last => 3,
            Self::Rank => 4,
        })
    }
}

fn has(wrong_kind: Problem) -> Problem {
    format!("it has {wrong_kind}")
}
