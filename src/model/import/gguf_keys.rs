//! Hyperparameters from the keys of a GGUF file, with llama.cpp's defaults.

use super::gguf::Named;
use crate::container::Problem;
use crate::container::gguf::{Metadata, Value};
use crate::model::{
    Family, Heads, Hyperparameters, Latent, Mixer, Pairs, Positions, Role, Rope, RopeScaling,
};

/// Keys that the runtime reads by name.
const OWN_FLAGS: [&str; 2] = ["use_parallel_residual", "expert_weights_norm"];
const OWN_NUMBERS: [&str; 12] = [
    "attention.scale",
    "embedding_scale",
    "residual_scale",
    "logit_scale",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention.sliding_window",
    "expert_gating_func",
    "expert_weights_scale",
    "expert_group_count",
    "expert_group_used_count",
    "rope.scaling.yarn_log_multiplier",
];

/// Every n-th layer of these is a full one, unless the file says otherwise.
const SLIDING_PERIODS: [(&str, usize); 4] =
    [("gemma2", 2), ("gemma3", 6), ("gemma4", 6), ("gpt-oss", 2)];

struct Keys<'a> {
    metadata: &'a Metadata,
    family: &'a Family,
}

/// Takes those of `tensors` that hold hyperparameters.
pub fn read(
    metadata: &Metadata,
    family: &Family,
    tensors: &mut Named,
) -> Result<Hyperparameters, Problem> {
    let keys = Keys { metadata, family };
    if metadata.flag(&keys.full("attention.causal"))? == Some(false) {
        return Err("attention that is not causal".into());
    } else if family.positions != Positions::Alibi
        && keys.number("attention.max_alibi_bias")? > Some(0.0)
    {
        return Err(keys.full("attention.max_alibi_bias"));
    } else if !family.has(Role::Router) && keys.count("expert_count")? > Some(0) {
        return Err(keys.full("expert_count"));
    }
    let epsilon_key = family.norm.gguf_epsilon_key();
    let epsilon = keys.number(epsilon_key)?.ok_or_else(|| keys.missing(epsilon_key))?;
    let layers =
        keys.need("block_count")?.saturating_sub(keys.count("nextn_predict_layers")?.unwrap_or(0));
    let context = keys.count("context_length")?.unwrap_or(0);
    let mut model = Hyperparameters::dense(layers, Heads::new(1, 1, 1)?, context, epsilon)?;
    for key in OWN_FLAGS {
        model.own_keys.extend(metadata.flag(&keys.full(key))?.map(|it| (key, Value::bool(it))));
    }
    for key in OWN_NUMBERS {
        model.own_keys.extend(keys.number(key)?.map(|it| (key, Value::f32(it as f32))));
    }
    keys.read_layers(&mut model, tensors)?;
    if let Positions::Rope { in_gguf: pairs, .. } = family.positions {
        keys.read_rope(&mut model, pairs, tensors)?;
    }
    check_layers(&model).map(|()| model)
}

/// The layers may differ, but each has to fit its RoPE and the keys that it shares.
fn check_layers(model: &Hyperparameters) -> Result<(), Problem> {
    for (index, layer) in model.layers.iter().enumerate() {
        let own = model.sliding_rope.as_ref().filter(|_| layer.mixer == Mixer::Sliding);
        let lender = model.layers[..index].iter().rfind(|it| it.mixer == layer.mixer);
        if own.or(model.rope.as_ref()).is_some_and(|rope| rope.len > layer.heads.len) {
            return Err(format!("heads in layer {index} that are shorter than their RoPE"));
        } else if layer.shares_kv && lender.is_none_or(|it| it.heads != layer.heads) {
            return Err(format!("no keys for layer {index} to share"));
        }
    }
    Ok(())
}

impl Keys<'_> {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.family.architecture)
    }

    fn missing(&self, key: &str) -> Problem {
        format!("no {}", self.full(key))
    }

    fn number(&self, key: &str) -> Result<Option<f64>, Problem> {
        self.metadata.number(&self.full(key))
    }

    fn count(&self, key: &str) -> Result<Option<usize>, Problem> {
        self.metadata.hyperparameter(key)
    }

    fn need(&self, key: &str) -> Result<usize, Problem> {
        self.count(key)?.ok_or_else(|| self.missing(key))
    }

    /// None unless the key holds an array, of counts or of flags.
    fn of_layer(&self, key: &str, layer: usize) -> Option<usize> {
        let value = &self.metadata.get(&self.full(key))?.to_json(1024)[layer];
        value.as_u64().or(value.as_bool().map(Into::into)).map(|it| it as usize)
    }

    fn read_layers(&self, model: &mut Hyperparameters, tensors: &Named) -> Result<(), Problem> {
        let queries = self.need("attention.head_count")?;
        let len = self
            .count("attention.key_length")?
            .unwrap_or(self.need("embedding_length")? / queries.max(1));
        let sliding_len = self.count("attention.key_length_swa")?.unwrap_or(len);
        let first_shared = model
            .layers
            .len()
            .saturating_sub(self.count("attention.shared_kv_layers")?.unwrap_or(0));
        let is_gemma4 = self.family.architecture == "gemma4";
        for (index, layer) in model.layers.iter_mut().enumerate() {
            let has = |role: Role| {
                self.family.has(role) && tensors.contains_key(&role.gguf_name(Some(index)))
            };
            layer.mixer = if has(Role::Convolution) { Mixer::DeltaNet } else { self.mixer(index)? };
            let keys = match self.of_layer("attention.head_count_kv", index) {
                Some(keys) => keys,
                None => self.count("attention.head_count_kv")?.unwrap_or(queries),
            };
            layer.heads = Heads::new(
                queries,
                keys,
                if layer.mixer == Mixer::Sliding { sliding_len } else { len },
            )?;
            layer.has_experts = has(Role::Router);
            layer.is_dense = self.family.has(Role::Down) && (!layer.has_experts || is_gemma4);
            layer.has_experts |= !layer.is_dense;
            layer.shares_kv = is_gemma4 && index >= first_shared;
            layer.keys_are_values = is_gemma4 && !has(Role::Value);
        }
        model.experts_used = self.count("expert_used_count")?.unwrap_or(0);
        model.per_layer_width = self.count("embedding_length_per_layer_input")?.unwrap_or(0);
        if self.family.has(Role::Convolution) {
            let [values, keys, len] =
                ["ssm.time_step_rank", "ssm.group_count", "ssm.state_size"].map(|it| self.need(it));
            model.delta_heads = Some(Heads::new(values?, keys?, len?)?);
        }
        if self.family.has(Role::KvA) {
            let len = |key| Heads::new(1, 1, self.need(key)?).map(|it| it.len);
            let (rope_len, heads) = (
                len("rope.dimension_count")?,
                Heads::new(queries, queries, len("attention.key_length_mla")?)?,
            );
            let (kv_rank, value_len) =
                (len("attention.kv_lora_rank")?, len("attention.value_length_mla")?);
            model.layers.iter_mut().for_each(|layer| layer.heads = heads);
            model.latent = Some(Latent {
                query_rank: self.count("attention.q_lora_rank")?.unwrap_or(0),
                kv_rank,
                rope_len,
                value_len,
            });
        }
        Ok(())
    }

    fn mixer(&self, layer: usize) -> Result<Mixer, Problem> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let usual = SLIDING_PERIODS.iter().find(|it| it.0 == self.family.architecture);
        let slides = match (usual, self.of_layer(PATTERN, layer)) {
            (None, _) => false,
            (_, Some(flag)) => flag == 1,
            (Some(usual), None) => {
                !(layer + 1).is_multiple_of(self.count(PATTERN)?.unwrap_or(usual.1))
            }
        };
        Ok(if slides { Mixer::Sliding } else { Mixer::Full })
    }

    fn read_rope(
        &self,
        model: &mut Hyperparameters,
        pairs: Pairs,
        tensors: &mut Named,
    ) -> Result<(), Problem> {
        let heads = model.heads();
        let base = self.number("rope.freq_base")?.unwrap_or(10_000.0);
        let mut rope = Rope::new(
            base,
            self.count("rope.dimension_count")?.unwrap_or(heads.len),
            heads,
            pairs,
        )?;
        let mut divisors = |name: &str| {
            let Some(tensor) = tensors.remove(name) else { return Ok(None) };
            let fits = tensor.format().is_float() && tensor.weights() == rope.len / 2;
            fits.then(|| tensor.matrix.read_all(name).ok())
                .flatten()
                .map(Some)
                .ok_or(format!("a damaged {name}"))
        };
        let (short, long) =
            (divisors("rope_factors_short.weight")?, divisors("rope_factors_long.weight")?);
        let per_pair = divisors(RopeScaling::TENSOR)?;
        let factor = self.number("rope.scaling.factor")?.or(self.number("rope.scale_linear")?);
        let kind = self.metadata.text(&self.full("rope.scaling.type"))?;
        let factor = factor.filter(|&it| it != 0.0 && kind != Some(b"none")).unwrap_or(1.0);
        let original_context =
            self.count("rope.scaling.original_context_length")?.unwrap_or(model.context);
        let attention_factor = self.number("rope.scaling.attn_factor")?.unwrap_or(1.0);
        rope.scaling = match (kind.unwrap_or(b"linear"), short.zip(long), per_pair) {
            (_, Some((short, long)), _) => {
                RopeScaling::LongRope { short, long, original_context, attention_factor }
            }
            _ if attention_factor != 1.0 => return Err(self.full("rope.scaling.attn_factor")),
            (b"yarn", _, None) => RopeScaling::Yarn { factor, original_context },
            (b"linear" | b"none", _, None) => RopeScaling::Linear(factor),
            (b"linear" | b"none", _, Some(each)) => {
                RopeScaling::PerPair(each.iter().map(|it| it * factor as f32).collect())
            }
            (other, ..) => {
                return Err(format!("the RoPE scaling '{}'", String::from_utf8_lossy(other)));
            }
        };
        model.rope = Some(rope);
        let sliding = model.layers.iter().find(|it| it.mixer == Mixer::Sliding);
        if let Some(layer) = sliding.filter(|_| self.family.has_sliding_rope()) {
            let base = self.number("rope.freq_base_swa")?.unwrap_or(10_000.0);
            let len = self.count("rope.dimension_count_swa")?.unwrap_or(layer.heads.len);
            model.sliding_rope = Some(Rope::new(base, len, layer.heads, pairs)?);
        }
        Ok(())
    }
}
