//! A network as llama.cpp reads it from a GGUF file.

use std::collections::HashMap;

use super::{Description, Heads, Rope, names};
use crate::container::Problem;
use crate::container::gguf::Gguf;
use crate::tensor::Matrix;

/// Keys that change what a model computes, unless they have this value.
const NEUTRAL: [(&str, f64); 4] = [
    ("expert_count", 0.0),
    ("rope.scaling.attn_factor", 1.0),
    ("attention.scale", 0.0),
    ("attention.max_alibi_bias", 0.0),
];

pub fn describe(model: &Gguf) -> Result<Description, Problem> {
    let (metadata, architecture) = (&model.metadata, model.metadata.architecture());
    if !["llama", "qwen2", "qwen3", "gpt2"].contains(&&*architecture) {
        return Err(format!("the architecture '{architecture}'"));
    }
    let full = |key: &str| format!("{architecture}.{key}");
    let number = |key: &str| metadata.number(&full(key));
    let count = |key: &str| metadata.hyperparameter(key);
    let needed = |key: &str| count(key)?.ok_or_else(|| format!("no {}", full(key)));
    for (key, neutral) in NEUTRAL {
        if number(key)?.is_some_and(|it| it != neutral) {
            return Err(full(key));
        }
    }
    if metadata.flag(&full("attention.causal"))? == Some(false) {
        return Err("attention that is not causal".into());
    }

    let queries = needed("attention.head_count")?;
    let len =
        count("attention.key_length")?.unwrap_or(needed("embedding_length")? / queries.max(1));
    let heads = Heads::new(queries, count("attention.head_count_kv")?.unwrap_or(queries), len)?;
    let mut tensors: HashMap<String, _> =
        model.tensors.iter().map(|it| (it.name().into(), it.matrix.clone())).collect();
    let (mut rope, mut epsilon_key) = (None, "attention.layer_norm_epsilon");
    if architecture != "gpt2" {
        let (base, len) = (
            number("rope.freq_base")?.unwrap_or(10_000.0),
            count("rope.dimension_count")?.unwrap_or(len),
        );
        let mut plain = Rope::new(base, len, heads, architecture == "llama")?;
        let stretch = match metadata.text(&full("rope.scaling.type"))? {
            Some(b"none") => None,
            Some(b"linear") | None => {
                number("rope.scaling.factor")?.or(number("rope.scale_linear")?)
            }
            Some(other) => {
                return Err(format!("the RoPE scaling '{}'", String::from_utf8_lossy(other)));
            }
        };
        let divisors = tensors.remove("rope_freqs.weight").filter(|_| architecture == "llama");
        slow_down(&mut plain, stretch.filter(|&it| it != 0.0).unwrap_or(1.0) as f32, divisors)?;
        (rope, epsilon_key) = (Some(plain), "attention.layer_norm_rms_epsilon");
    }
    let epsilon = number(epsilon_key)?.ok_or_else(|| format!("no {}", full(epsilon_key)))? as f32;
    Ok(Description {
        names: &names::GGUF,
        tensors,
        block_count: needed("block_count")?,
        heads,
        epsilon,
        rope,
    })
}

fn slow_down(rope: &mut Rope, stretch: f32, divisors: Option<Matrix>) -> Result<(), Problem> {
    let count = rope.frequencies.len();
    let divisors = match divisors {
        None => Some(vec![1.0; count]),
        Some(it) if it.format.is_float() && it.weights() == count => it.read_all("").ok(),
        Some(_) => None,
    };
    let divisors = divisors.ok_or("a damaged rope_freqs.weight")?;
    rope.frequencies.iter_mut().zip(divisors).for_each(|(it, divisor)| *it /= stretch * divisor);
    Ok(())
}
