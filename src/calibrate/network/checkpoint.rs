//! A network as transformers reads it from a checkpoint.

use std::collections::HashMap;
use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::{Description, Heads, Rotation, names};
use crate::calibrate::tokens::CHUNK_LEN;
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::format::Order;
use crate::source::Matrix;

/// Constants that older versions of transformers saved, and that none reads.
const BUFFERS: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

pub fn describe(model: &Checkpoint) -> Result<Description, Problem> {
    let config = Config(model);
    if config.model_type() == "gpt2" { config.gpt2() } else { config.llama(outline(model)?) }
}

/// A model of the Llama family, with its modules in their places, and no check that it would run.
pub fn outline(model: &Checkpoint) -> Result<Description, Problem> {
    let config = Config(model);
    let queries = match config.model_type() {
        "llama" | "mistral" | "qwen2" | "qwen3" => config.count("num_attention_heads")?,
        "" => return Err("no model_type in a config.json".into()),
        other => return Err(format!("the architecture '{other}'")),
    };
    let usual_len = if config.model_type() == "qwen3" {
        128
    } else {
        config.count("hidden_size")? / queries.max(1)
    };
    let keys = config.count("num_key_value_heads").unwrap_or(queries);
    Ok(Description {
        names: &names::LLAMA,
        tensors: config.tensors()?,
        block_count: config.count("num_hidden_layers")?,
        heads: Heads::new(queries, keys, config.count("head_dim").unwrap_or(usual_len))?,
        epsilon: config.number("rms_norm_eps").unwrap_or(1e-6) as f32,
        rotation: Some(Rotation::default()),
    })
}

struct Config<'a>(&'a Checkpoint);

impl Config<'_> {
    fn model_type(&self) -> &str {
        self.0.config.get("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    fn llama(&self, outline: Description) -> Result<Description, Problem> {
        self.expect("hidden_act", json!("silu"))?;
        let slides = self.model_type() == "mistral"
            || self.0.setting("use_sliding_window") == Some(&json!(true));
        if slides && self.count("sliding_window").is_ok_and(|window| window < CHUNK_LEN) {
            return Err(format!("a sliding_window of fewer than {CHUNK_LEN} tokens"));
        }
        Ok(Description { rotation: Some(self.rotation(outline.heads)?), ..outline })
    }

    fn gpt2(&self) -> Result<Description, Problem> {
        self.expect("activation_function", json!("gelu_new"))?;
        self.expect("scale_attn_weights", json!(true))?;
        self.expect("scale_attn_by_inverse_layer_idx", json!(false))?;
        let as_linear = |(name, matrix): (String, Matrix)| {
            let name = name.strip_prefix("transformer.").unwrap_or(&name).to_string();
            let is_conv1d = name.contains(".c_") && name.ends_with(".weight");
            let turned = Matrix {
                rows: matrix.columns,
                columns: matrix.rows,
                order: Order::ColumnMajor,
                ..matrix.clone()
            };
            (name, if is_conv1d { turned } else { matrix })
        };
        let queries = self.count("n_head")?;
        Ok(Description {
            names: &names::GPT2,
            tensors: self.tensors()?.into_iter().map(as_linear).collect(),
            block_count: self.count("n_layer")?,
            heads: Heads::new(queries, queries, self.count("n_embd")? / queries.max(1))?,
            epsilon: self.number("layer_norm_epsilon").unwrap_or(1e-5) as f32,
            rotation: None,
        })
    }

    /// transformers has moved these settings from the top of the config into an object.
    fn rotation(&self, heads: Heads) -> Result<Rotation, Problem> {
        let settings = self
            .0
            .setting("rope_scaling")
            .or(self.0.setting("rope_parameters"))
            .unwrap_or(&Value::Null);
        let number = |key: &str| {
            settings[key]
                .as_f64()
                .or(self.number(key))
                .or_else(|| self.0.setting("rope_parameters")?[key].as_f64())
        };
        let needed = |key: &str| number(key).ok_or_else(|| format!("no {key} in its RoPE scaling"));
        if number("partial_rotary_factor").is_some_and(|share| share != 1.0) {
            return Err("a partial_rotary_factor".into());
        }
        let mut rotation =
            Rotation::new(number("rope_theta").unwrap_or(10_000.0), heads.len, heads, false)?;
        for frequency in &mut rotation.frequencies {
            *frequency *= match settings["rope_type"].as_str().or(settings["type"].as_str()) {
                None | Some("default") => 1.0,
                Some("linear") => 1.0 / needed("factor")?,
                // Pairs that turn often within the original context are left alone.
                Some("llama3") => {
                    let turns =
                        needed("original_max_position_embeddings")? * f64::from(*frequency) / TAU;
                    let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    kept + (1.0 - kept) / needed("factor")?
                }
                Some(other) => return Err(format!("the RoPE scaling '{other}'")),
            } as f32;
        }
        Ok(rotation)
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

    fn number(&self, key: &str) -> Option<f64> {
        self.0.setting(key)?.as_f64()
    }

    fn count(&self, key: &str) -> Result<usize, Problem> {
        let count = self.0.setting(key).and_then(Value::as_u64);
        count.map(|it| it as usize).ok_or_else(|| format!("no {key} in its config.json"))
    }

    fn expect(&self, key: &str, usual: Value) -> Result<(), Problem> {
        self.0
            .setting(key)
            .filter(|it| **it != usual)
            .map_or(Ok(()), |it| Err(format!("the {key} {it}")))
    }
}
