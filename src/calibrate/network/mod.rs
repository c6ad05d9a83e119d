//! A decoder-only transformer, apart from how a container names and describes its parts.

mod checkpoint;
mod gguf;
mod names;

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use crate::container::checkpoint::Checkpoint;
use crate::container::{Container, Problem};
use crate::error::{Error, Result};
use crate::io::hash_of;
use crate::tensor::Matrix;
use names::Names;
pub use names::imatrix_name;

const SUPPORTED: &str =
    "it runs Llama, Mistral, Qwen2, Qwen3 and GPT-2, and --stats serves any other";

pub struct Network {
    pub embedding: Linear,
    pub positions: Option<Linear>,
    pub blocks: Vec<Block>,
    pub final_norm: Norm,
    /// The embedding again, if the two are tied.
    pub head: Linear,
    pub heads: Heads,
    pub epsilon: f32,
    pub rope: Option<Rope>,
    /// A hash of all that it computes with.
    pub identity: u64,
}

pub struct Block {
    pub attention_norm: Norm,
    /// Queries, keys and values, or one layer for all three.
    pub attention_inputs: Vec<Linear>,
    /// For each query and each key.
    pub head_norms: Option<[Norm; 2]>,
    pub attention_output: Linear,
    pub ffn_norm: Norm,
    /// A gate for SiLU and what it multiplies, or one layer for GELU.
    pub ffn_inputs: Vec<Linear>,
    pub ffn_output: Linear,
}

#[derive(Clone)]
pub struct Linear {
    /// That of its weight.
    pub name: String,
    pub weights: Matrix,
    pub bias: Option<Vec<f32>>,
}

pub struct Norm {
    pub name: String,
    pub gains: Vec<f32>,
    pub bias: Option<Vec<f32>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub queries: usize,
    /// Each key and value serves an equal share of the queries.
    pub keys: usize,
    pub len: usize,
}

#[derive(Debug, Default)]
pub struct Rope {
    /// Radians per position, for each pair of values at the start of a head.
    pub frequencies: Vec<f32>,
    /// Instead of the first half with the second.
    pub pairs_neighbours: bool,
}

/// What a container says of a model.
struct Description {
    names: &'static Names,
    tensors: HashMap<String, Matrix>,
    block_count: usize,
    heads: Heads,
    epsilon: f32,
    /// Only GPT-2 has none.
    rope: Option<Rope>,
}

impl Network {
    pub fn of(model: &Container) -> Result<Self> {
        match model {
            Container::Gguf(model) => Self::assemble(model.shards[0].path(), gguf::describe(model)),
            Container::Checkpoint(model) => {
                Self::assemble(&model.path, checkpoint::describe(model))
            }
            Container::Onnx(_) => {
                Err(Error::Usage("calibration does not run an ONNX model".into()))
            }
        }
    }

    /// For finding out which module feeds which in a model of the Llama family, not for running it.
    pub fn outline(model: &Checkpoint) -> Result<Self> {
        Self::assemble(&model.path, checkpoint::outline(model))
    }

    fn assemble(path: &Path, description: Result<Description, Problem>) -> Result<Self> {
        Assembly { path, description: description.map_err(|problem| refusal(path, problem))? }
            .network()
    }

    pub fn width(&self) -> usize {
        self.embedding.weights.columns
    }

    pub fn layers(&self) -> impl Iterator<Item = &Linear> {
        self.blocks.iter().flat_map(Block::groups).flatten()
    }

    pub fn takes_input(&self, weight: &str) -> bool {
        self.layers().chain([&self.head]).any(|layer| layer.name == weight)
    }
}

impl Block {
    /// The layers by the input that they share, in the order in which they run.
    pub fn groups(&self) -> [&[Linear]; 4] {
        let alone = std::slice::from_ref;
        [
            &self.attention_inputs,
            alone(&self.attention_output),
            &self.ffn_inputs,
            alone(&self.ffn_output),
        ]
    }
}

impl Linear {
    pub fn rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.weights.read_rows(&self.name, rows)
    }
}

impl Heads {
    /// Far above any model's, and small enough to multiply.
    const MOST: usize = 1 << 16;

    fn new(queries: usize, keys: usize, len: usize) -> Result<Self, Problem> {
        let is_sound = [queries, keys, len].iter().all(|it| (1..=Self::MOST).contains(it))
            && queries.is_multiple_of(keys);
        is_sound
            .then_some(Self { queries, keys, len })
            .ok_or(format!("{queries} heads of {len} values over {keys} keys"))
    }

    /// Of all the queries, keys and values of a token.
    pub fn widths(self) -> [usize; 3] {
        [self.queries, self.keys, self.keys].map(|count| count * self.len)
    }
}

impl Rope {
    fn new(base: f64, len: usize, heads: Heads, pairs_neighbours: bool) -> Result<Self, Problem> {
        if !(2..=heads.len).contains(&len) || len % 2 == 1 {
            return Err(format!("a rotation of {len} values in a head of {}", heads.len));
        }
        let frequency = |pair| base.powf(-2.0 * pair as f64 / len as f64) as f32;
        Ok(Self { frequencies: (0..len / 2).map(frequency).collect(), pairs_neighbours })
    }
}

fn refusal(path: &Path, what: Problem) -> Error {
    Error::input(path, format!("calibration cannot run a model with {what}; {SUPPORTED}"))
}

/// Takes each tensor out of a description as it finds its place. One that is left over belongs to
/// a feature that would otherwise be ignored.
struct Assembly<'a> {
    path: &'a Path,
    description: Description,
}

impl Assembly<'_> {
    fn network(mut self) -> Result<Network> {
        let Description { names, block_count, heads, epsilon, .. } = self.description;
        let matrices = self
            .description
            .tensors
            .values()
            .fold(0u64, |sum, matrix| sum.wrapping_add(hash_of(matrix)));
        let identity =
            hash_of((matrices, format!("{heads:?} {epsilon} {:?}", self.description.rope)));

        let embedding = self.linear(names.embedding, [None, None])?;
        let width = embedding.weights.columns;
        let positions = self
            .is_gpt2()
            .then(|| self.linear(names.positions, [None, Some(width)]))
            .transpose()?;
        let blocks =
            (0..block_count).map(|index| self.block(index, width)).collect::<Result<_>>()?;
        let final_norm = self.norm(names.final_norm, width)?;
        let head = if self.has(names.head) {
            self.linear(names.head, [None, Some(width)])?
        } else {
            embedding.clone()
        };
        if let Some(name) = self.description.tensors.keys().min() {
            return Err(refusal(self.path, format!("the tensor '{name}'")).in_tensor(name));
        }
        let rope = self.description.rope;
        Ok(Network {
            embedding,
            positions,
            blocks,
            final_norm,
            head,
            heads,
            epsilon,
            rope,
            identity,
        })
    }

    fn block(&mut self, index: usize, width: usize) -> Result<Block> {
        let Description { names, heads, .. } = self.description;
        let name = |part: &str| format!("{}.{index}.{part}", names.blocks);
        let (widths, is_gpt2) = (heads.widths(), self.is_gpt2());
        let mut linear = |part, rows, columns| self.linear(&name(part), [rows, Some(columns)]);

        let attention_inputs = match is_gpt2 {
            true => vec![linear(names.qkv, Some(widths.iter().sum()), width)?],
            false => (0..3)
                .map(|i| linear(names.q_k_v[i], Some(widths[i]), width))
                .collect::<Result<_>>()?,
        };
        let attention_output = linear(names.attention_output, Some(width), widths[0])?;
        let up = linear(names.up, None, width)?;
        let gate =
            (!is_gpt2).then(|| linear(names.gate, Some(up.weights.rows), width)).transpose()?;
        let ffn_output = linear(names.down, Some(width), up.weights.rows)?;
        let [query_norm, key_norm] = names.head_norms.map(name);
        let has_head_norms = !is_gpt2 && self.has(&query_norm);
        Ok(Block {
            attention_norm: self.norm(&name(names.attention_norm), width)?,
            attention_inputs,
            head_norms: match has_head_norms {
                true => {
                    Some([self.norm(&query_norm, heads.len)?, self.norm(&key_norm, heads.len)?])
                }
                false => None,
            },
            attention_output,
            ffn_norm: self.norm(&name(names.ffn_norm), width)?,
            ffn_inputs: gate.into_iter().chain([up]).collect(),
            ffn_output,
        })
    }

    fn is_gpt2(&self) -> bool {
        self.description.rope.is_none()
    }

    fn has(&self, module: &str) -> bool {
        self.description.tensors.contains_key(&format!("{module}.weight"))
    }

    fn linear(&mut self, module: &str, shape: [Option<usize>; 2]) -> Result<Linear> {
        let (name, bias) = (format!("{module}.weight"), format!("{module}.bias"));
        let weights = self.take(&name, shape)?;
        let has_bias = self.description.tensors.contains_key(&bias);
        let bias = has_bias.then(|| self.vector(&bias, weights.rows)).transpose()?;
        Ok(Linear { name, weights, bias })
    }

    fn norm(&mut self, module: &str, len: usize) -> Result<Norm> {
        let name = format!("{module}.weight");
        let bias =
            self.is_gpt2().then(|| self.vector(&format!("{module}.bias"), len)).transpose()?;
        Ok(Norm { gains: self.vector(&name, len)?, name, bias })
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.take(name, [Some(1), Some(len)])?.read_all(name)
    }

    fn take(&mut self, name: &str, shape: [Option<usize>; 2]) -> Result<Matrix> {
        let missing = || refusal(self.path, format!("no tensor '{name}'")).in_tensor(name);
        let matrix = self.description.tensors.remove(name).ok_or_else(missing)?;
        let Matrix { rows, columns, format, .. } = matrix;
        let fits = [rows, columns]
            .into_iter()
            .zip(shape)
            .all(|(len, wanted)| len > 0 && wanted.is_none_or(|it| it == len));
        if fits && format.holds_weights() {
            return Ok(matrix);
        }
        let problem = format!(
            "tensor '{name}' is {rows} by {columns} in {format}, which does not fit the rest of the model"
        );
        Err(Error::input(self.path, problem).in_tensor(name))
    }
}
