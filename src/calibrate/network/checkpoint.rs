//! A network as transformers reads it from a checkpoint.

use std::collections::HashMap;
use std::f64::consts::TAU;
use std::fmt::Debug;

use super::{Description, Heads, Network, Rope, names};
use crate::calibrate::tokens::CHUNK_LEN;
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::container::checkpoint::setting::{Object, Setting, setting_of};
use crate::error::{Error, Result};
use crate::tensor::Matrix;

const LLAMA_FAMILY: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

/// Constants that older versions of transformers saved, and that none reads.
const BUFFERS: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

pub fn describe(model: &Checkpoint) -> Result<Description, Problem> {
    let config = Config(model);
    if config.model_type()? == "gpt2" { config.gpt2() } else { config.llama(outline(model)?) }
}

/// A model of the Llama family, with its modules in their places, and no check that it would run.
pub fn outline(model: &Checkpoint) -> Result<Description, Problem> {
    let config = Config(model);
    let model_type = match config.model_type()? {
        "" => return Err("no model_type in a config.json".into()),
        known if LLAMA_FAMILY.contains(&known) => known,
        other => return Err(format!("the architecture '{other}'")),
    };
    let stated = LlamaSettings::read(model)?;
    let queries = needed("num_attention_heads", stated.num_attention_heads)?;
    let head_len = match stated.head_dim {
        Some(len) => len,
        None if model_type == "qwen3" => 128,
        None => needed("hidden_size", stated.hidden_size)? / queries.max(1),
    };
    Ok(Description {
        names: &names::LLAMA,
        tensors: config.tensors()?,
        block_count: needed("num_hidden_layers", stated.num_hidden_layers)?,
        heads: Heads::new(queries, stated.num_key_value_heads.unwrap_or(queries), head_len)?,
        epsilon: stated.rms_norm_eps.unwrap_or(1e-6) as f32,
        rope: Some(Rope::default()),
    })
}

impl Network {
    /// Tells a setting of the wrong kind from the other reasons why a model has no outline.
    pub fn check_settings(model: &Checkpoint) -> Result<()> {
        let check = || {
            let is_llama = LLAMA_FAMILY.contains(&Config(model).model_type()?);
            if is_llama { LlamaSettings::read(model).map(drop) } else { Ok(()) }
        };
        check().map_err(|problem| Error::input(&model.path, format!("it has {problem}")))
    }
}

/// What an outline takes from the config, under transformers' names.
struct LlamaSettings {
    hidden_size: Option<usize>,
    num_hidden_layers: Option<usize>,
    num_attention_heads: Option<usize>,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f64>,
}

impl LlamaSettings {
    fn read(model: &Checkpoint) -> Result<Self, Problem> {
        Ok(Self {
            hidden_size: model.setting("hidden_size")?,
            num_hidden_layers: model.setting("num_hidden_layers")?,
            num_attention_heads: model.setting("num_attention_heads")?,
            num_key_value_heads: model.setting("num_key_value_heads")?,
            head_dim: model.setting("head_dim")?,
            rms_norm_eps: model.setting("rms_norm_eps")?,
        })
    }
}

fn needed<T>(key: &str, value: Option<T>) -> Result<T, Problem> {
    value.ok_or_else(|| format!("no {key} in its config.json"))
}

struct Config<'a>(&'a Checkpoint);

impl<'a> Config<'a> {
    fn model_type(&self) -> Result<&'a str, Problem> {
        Ok(setting_of(&self.0.config, "model_type")?.unwrap_or_default())
    }

    fn llama(&self, outline: Description) -> Result<Description, Problem> {
        self.expect("hidden_act", "silu")?;
        let slides =
            self.model_type()? == "mistral" || self.0.setting("use_sliding_window")? == Some(true);
        if slides && self.0.setting("sliding_window")?.is_some_and(|it: usize| it < CHUNK_LEN) {
            return Err(format!("a sliding_window of fewer than {CHUNK_LEN} tokens"));
        }
        Ok(Description { rope: Some(self.rope(outline.heads)?), ..outline })
    }

    fn gpt2(&self) -> Result<Description, Problem> {
        self.expect("activation_function", "gelu_new")?;
        self.expect("scale_attn_weights", true)?;
        self.expect("scale_attn_by_inverse_layer_idx", false)?;
        let as_linear = |(name, matrix): (String, Matrix)| {
            let name = name.strip_prefix("transformer.").unwrap_or(&name).to_string();
            let is_conv1d = name.contains(".c_") && name.ends_with(".weight");
            (name, if is_conv1d { matrix.transposed() } else { matrix })
        };
        let queries = self.count("n_head")?;
        Ok(Description {
            names: &names::GPT2,
            tensors: self.tensors()?.into_iter().map(as_linear).collect(),
            block_count: self.count("n_layer")?,
            heads: Heads::new(queries, queries, self.count("n_embd")? / queries.max(1))?,
            epsilon: self.0.setting::<f64>("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
            rope: None,
        })
    }

    /// transformers has moved these settings from the top of the config into an object.
    fn rope(&self, heads: Heads) -> Result<Rope, Problem> {
        let none = Object::new();
        let parameters: &Object = self.0.setting("rope_parameters")?.unwrap_or(&none);
        let scaling: Option<&Object> = self.0.setting("rope_scaling")?;
        let scaling = scaling.filter(|it| !it.is_empty()).unwrap_or(parameters);
        if let Some((key, _)) = scaling.iter().find(|(_, value)| value.is_object()) {
            return Err(format!("RoPE settings of its own for {key}"));
        }
        let number = |key: &str| {
            let places =
                [setting_of(scaling, key), self.0.setting(key), setting_of(parameters, key)];
            match places.into_iter().find_map(Result::transpose).transpose()? {
                Some(number) if number <= 0f64 => Err(format!("a {key} of {number}")),
                found => Ok(found),
            }
        };
        let factor =
            |key: &str| number(key)?.ok_or_else(|| format!("no {key} in its RoPE scaling"));
        if number("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return Err("a partial_rotary_factor".into());
        }
        let rope_type = setting_of(scaling, "rope_type")?.or(setting_of(scaling, "type")?);
        let mut rope =
            Rope::new(number("rope_theta")?.unwrap_or(10_000.0), heads.len, heads, false)?;
        for frequency in &mut rope.frequencies {
            *frequency *= match rope_type {
                None | Some("default") => 1.0,
                Some("linear") => 1.0 / factor("factor")?,
                // Pairs that turn often within the original context are left alone.
                Some("llama3") => {
                    let turns =
                        factor("original_max_position_embeddings")? * f64::from(*frequency) / TAU;
                    let (low, high) = (factor("low_freq_factor")?, factor("high_freq_factor")?);
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    kept + (1.0 - kept) / factor("factor")?
                }
                Some(other) => return Err(format!("the RoPE scaling '{other}'")),
            } as f32;
        }
        Ok(rope)
    }

    fn tensors(&self) -> Result<HashMap<String, Matrix>, Problem> {
        let used = self
            .0
            .tensors
            .iter()
            .filter(|it| !BUFFERS.iter().any(|suffix| it.name.ends_with(suffix)));
        used.map(|it| {
            Ok((
                it.name.clone(),
                it.matrix().ok_or_else(|| format!("the {} tensor '{}'", it.dtype, it.name))?,
            ))
        })
        .collect()
    }

    fn count(&self, key: &str) -> Result<usize, Problem> {
        needed(key, self.0.setting(key)?)
    }

    fn expect<T: Setting<'a> + PartialEq + Debug>(
        &self,
        key: &str,
        usual: T,
    ) -> Result<(), Problem> {
        let other = self.0.setting::<T>(key)?.filter(|it| *it != usual);
        other.map_or(Ok(()), |it| Err(format!("the {key} {it:?}")))
    }
}
