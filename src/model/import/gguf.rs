//! A model as llama.cpp reads it from a GGUF file.

use std::collections::HashMap;

use super::{Tensors, assemble};
use crate::container::gguf::Gguf;
use crate::container::{Fault, Problem};
use crate::model::families::Positions;
use crate::model::names::bias_of;
use crate::model::{Family, Heads, Hyperparameters, Module, Role, Rope, RopeScaling, Transformer};
use crate::tensor::Matrix;

/// Keys that change what a model computes, unless they have this value.
const NEUTRAL: [(&str, f64); 4] = [
    ("expert_count", 0.0),
    ("rope.scaling.attn_factor", 1.0),
    ("attention.scale", 0.0),
    ("attention.max_alibi_bias", 0.0),
];

impl Transformer {
    pub fn from_gguf(model: &Gguf) -> Result<Self, Fault> {
        let architecture = model.metadata.architecture();
        let family = Family::ALL.into_iter().find(|it| it.runs && it.architecture == architecture);
        let family = family.ok_or_else(|| format!("the architecture '{architecture}'"))?;
        let mut tensors: HashMap<_, _> =
            model.tensors.iter().map(|it| (it.name().into(), it.matrix.clone())).collect();
        let hyperparameters = hyperparameters(model, family, &mut tensors)?;
        assemble(&model.path, family, hyperparameters, &mut tensors)
    }
}

impl Tensors for HashMap<String, Matrix> {
    fn module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        _: &Hyperparameters,
    ) -> Result<Option<Module>, Fault> {
        let name = role.gguf_name(layer);
        let Some(weights) = self.remove(&name) else { return Ok(None) };
        let bias = self.remove(&bias_of(&name));
        Ok(Some(Module { role, layer, name, weights, stacked: None, bias }))
    }

    fn name_of(&self, role: Role, layer: Option<usize>) -> String {
        role.gguf_name(layer)
    }

    fn left_over(&self) -> Option<&str> {
        self.keys().map(String::as_str).min()
    }
}

/// Takes those of `tensors` that hold hyperparameters.
fn hyperparameters(
    Gguf { metadata, .. }: &Gguf,
    family: &Family,
    tensors: &mut HashMap<String, Matrix>,
) -> Result<Hyperparameters, Problem> {
    let full = |key: &str| format!("{}.{key}", family.architecture);
    let missing = |key: &str| format!("no {}", full(key));
    let number = |key: &str| metadata.number(&full(key));
    let count = |key: &str| metadata.hyperparameter(key);
    let needed = |key: &str| count(key)?.ok_or_else(|| missing(key));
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
    let mut rope = None;
    if let Positions::Rope { in_gguf: pairs, .. } = family.positions {
        let base = number("rope.freq_base")?.unwrap_or(10_000.0);
        let plain = Rope::new(base, count("rope.dimension_count")?.unwrap_or(len), heads, pairs)?;
        let factor = match metadata.text(&full("rope.scaling.type"))? {
            Some(b"none") => None,
            Some(b"linear") | None => {
                number("rope.scaling.factor")?.or(number("rope.scale_linear")?)
            }
            Some(other) => {
                return Err(format!("the RoPE scaling '{}'", String::from_utf8_lossy(other)));
            }
        };
        let factor = factor.filter(|&it| it != 0.0).unwrap_or(1.0);
        let divisors = family
            .rope_types
            .contains(&"llama3")
            .then(|| tensors.remove(RopeScaling::TENSOR))
            .flatten();
        let scaling = match divisors {
            Some(divisors) => per_pair(&divisors, plain.len / 2, factor as f32)?,
            None => RopeScaling::Linear(factor),
        };
        rope = Some(Rope { scaling, ..plain });
    }
    let epsilon_key = family.norm.gguf_epsilon_key();
    let epsilon = number(epsilon_key)?.ok_or_else(|| missing(epsilon_key))?;
    let (layers, context) = (needed("block_count")?, count("context_length")?.unwrap_or(0));
    Ok(Hyperparameters { rope, ..Hyperparameters::dense(layers, heads, context, epsilon)? })
}

fn per_pair(divisors: &Matrix, pairs: usize, factor: f32) -> Result<RopeScaling, Problem> {
    let fits = divisors.format.is_float() && divisors.weights() == pairs;
    let divisors = fits.then(|| divisors.read_all("").ok()).flatten();
    let divisors = divisors.ok_or(format!("a damaged {}", RopeScaling::TENSOR))?;
    Ok(RopeScaling::PerPair(divisors.iter().map(|divisor| factor * divisor).collect()))
}
