//! A model as a file from before GGUF holds it. What that file's converter did to the weights is
//! undone, so that the model is the one that its checkpoint would give.

use std::collections::HashMap;
use std::ops::Range;

use super::rearrange::rearrange;
use super::{Tensors, assemble, misfit, missing};
use crate::container::ggml::{Dialect, Ggml};
use crate::container::gguf::Value;
use crate::container::{Fault, Problem};
use crate::model::{Family, Heads, Hyperparameters, Module, Norm, Pairs, Role, Rope, Transformer};
use crate::tensor::Matrix;

/// No header has it, and this is transformers' default.
const ROPE_BASE: f64 = 10_000.0;

/// The names of the weights. `#` is the layer.
type Names = &'static [(Role, &'static str)];

const LLAMA: Names = &[
    (Role::Embedding, "tok_embeddings.weight"),
    (Role::FinalNorm, "norm.weight"),
    (Role::Output, "output.weight"),
    (Role::AttentionNorm, "layers.#.attention_norm.weight"),
    (Role::Query, "layers.#.attention.wq.weight"),
    (Role::Key, "layers.#.attention.wk.weight"),
    (Role::Value, "layers.#.attention.wv.weight"),
    (Role::AttentionOutput, "layers.#.attention.wo.weight"),
    (Role::FfnNorm, "layers.#.ffn_norm.weight"),
    (Role::Gate, "layers.#.feed_forward.w1.weight"),
    (Role::Down, "layers.#.feed_forward.w2.weight"),
    (Role::Up, "layers.#.feed_forward.w3.weight"),
];

const BLOOM: Names = &[
    (Role::Embedding, "tok_embeddings.weight"),
    (Role::EmbeddingNorm, "norm.weight"),
    (Role::FinalNorm, "output_norm.weight"),
    (Role::Output, "output.weight"),
    (Role::AttentionNorm, "layers.#.attention_norm.weight"),
    (Role::Qkv, "layers.#.attention.query_key_value.weight"),
    (Role::AttentionOutput, "layers.#.attention.wo.weight"),
    (Role::FfnNorm, "layers.#.ffn_norm.weight"),
    (Role::Up, "layers.#.feed_forward.w1.weight"),
    (Role::Down, "layers.#.feed_forward.w2.weight"),
];

const GPT_NEOX: Names = &[
    (Role::Embedding, "gpt_neox.embed_in.weight"),
    (Role::FinalNorm, "gpt_neox.final_layer_norm.weight"),
    (Role::Output, "embed_out.weight"),
    // Its name in transformers 5.
    (Role::Output, "lm_head.weight"),
    (Role::AttentionNorm, "gpt_neox.layers.#.input_layernorm.weight"),
    (Role::Qkv, "gpt_neox.layers.#.attention.query_key_value.weight"),
    (Role::AttentionOutput, "gpt_neox.layers.#.attention.dense.weight"),
    (Role::FfnNorm, "gpt_neox.layers.#.post_attention_layernorm.weight"),
    (Role::Up, "gpt_neox.layers.#.mlp.dense_h_to_4h.weight"),
    (Role::Down, "gpt_neox.layers.#.mlp.dense_4h_to_h.weight"),
];

const STARCODER: Names = &[
    (Role::Embedding, "model/wte"),
    (Role::Positions, "model/wpe"),
    (Role::FinalNorm, "model/ln_f/g"),
    (Role::Output, "model/lm_head"),
    (Role::AttentionNorm, "model/h#/ln_1/g"),
    (Role::Qkv, "model/h#/attn/c_attn/w"),
    (Role::AttentionOutput, "model/h#/attn/c_proj/w"),
    (Role::FfnNorm, "model/h#/ln_2/g"),
    (Role::Up, "model/h#/mlp/c_fc/w"),
    (Role::Down, "model/h#/mlp/c_proj/w"),
];

impl Transformer {
    pub fn from_ggml(file: &Ggml) -> Result<Self, Fault> {
        let family = Family::ALL.into_iter().find(|it| it.architecture == file.dialect.name());
        let family = family.expect("each dialect is named after an architecture");
        let matrices = file.tensors.iter().map(|it| (it.name().into(), it.matrix.clone()));
        let mut tensors = Named { dialect: file.dialect, family, matrices: matrices.collect() };
        let hyperparameters = hyperparameters(file, &tensors)?;
        let mut model = assemble(file.path(), family, hyperparameters, &mut tensors)?;
        let embedding = model.embedding();
        if embedding.weights.rows != file.tokens.len() {
            return Err(misfit(&embedding.name, &embedding.weights));
        }
        // Every converter writes the output matrix, so a file without one has lost its end.
        let output = model.outer.get(Role::Output);
        let output = output.ok_or_else(|| missing(&tensors.name_of(Role::Output, None)))?;
        if are_equal(&output.weights, &embedding.weights) {
            model.outer.0.retain(|it| it.role != Role::Output);
        }
        match file.dialect {
            Dialect::Llama => restore_halves(&mut model),
            Dialect::StarCoder => share_keys(&mut model),
            Dialect::Bloom | Dialect::GptNeox => {}
        }
        Ok(model)
    }
}

fn hyperparameters(file: &Ggml, tensors: &Named) -> Result<Hyperparameters, Problem> {
    let queries = file.field("n_head");
    let len = file.field("n_embd") / queries.max(1);
    // Llama 2 brought grouped heads, and the header got no field for them.
    let key = tensors.matrices.get(&tensors.name_of(Role::Key, Some(0)));
    let heads = Heads::new(queries, key.map_or(queries, |it| it.rows / len.max(1)), len)?;
    let defaults = (tensors.family.defaults)();
    let default = |key: &str| defaults[key].as_f64().unwrap_or_default();
    let epsilon = default(if tensors.family.norm == Norm::Layer {
        "layer_norm_epsilon"
    } else {
        "rms_norm_eps"
    });
    let context = match file.field("n_ctx") {
        0 => default("max_position_embeddings") as usize,
        stated => stated,
    };
    let mut model = Hyperparameters::dense(file.field("n_layer"), heads, context, epsilon)?;
    let turned = match file.dialect {
        // llama.cpp never trusted this file's n_rot.
        Dialect::Llama => Some(len),
        Dialect::GptNeox => {
            model.set("use_parallel_residual", Value::bool(file.field("par_res") != 0));
            Some(file.field("n_rot"))
        }
        Dialect::Bloom | Dialect::StarCoder => None,
    };
    model.rope = turned.map(|len| Rope::new(ROPE_BASE, len, heads, Pairs::Halves)).transpose()?;
    Ok(model)
}

/// The tensors that have not been used yet.
struct Named {
    dialect: Dialect,
    family: &'static Family,
    matrices: HashMap<String, Matrix>,
}

impl Tensors for Named {
    fn module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        model: &Hyperparameters,
    ) -> Result<Option<Module>, Fault> {
        let name = self.name_of(role, layer);
        let Some(weights) = self.matrices.remove(&name) else { return Ok(None) };
        let endings = [(".weight", ".bias"), ("/w", "/b"), ("/g", "/b")];
        let bias = endings.iter().find_map(|(weight, bias)| {
            self.matrices.remove(&format!("{}{bias}", name.strip_suffix(weight)?))
        });
        let mut module = Module { role, layer, name, weights, stacked: None, bias };
        // BLOOM's converter has regrouped its fused matrix already, and GPT-NeoX's has not.
        if self.dialect == Dialect::GptNeox {
            rearrange(&mut module, self.family.layout, true, model)?;
        }
        Ok(Some(module))
    }

    fn name_of(&self, role: Role, layer: Option<usize>) -> String {
        let names = match self.dialect {
            Dialect::Llama => LLAMA,
            Dialect::Bloom => BLOOM,
            Dialect::GptNeox => GPT_NEOX,
            Dialect::StarCoder => STARCODER,
        };
        let number = layer.unwrap_or(0).to_string();
        let names = names.iter().filter(|it| it.0 == role).map(|it| it.1.replace('#', &number));
        // The first that the file has, or else the first.
        names.min_by_key(|name| !self.matrices.contains_key(name)).unwrap_or_default()
    }

    fn left_over(&self) -> Option<&str> {
        self.matrices.keys().map(String::as_str).min()
    }
}

/// Llama's converter interleaved the halves of each head of Q and K. With grouped heads, ipex-llm's
/// takes K for `queries / keys` heads, which is right only where that equals `keys`.
fn restore_halves(model: &mut Transformer) {
    let Heads { queries, keys, len } = model.hyperparameters.heads();
    let mistaken = queries / keys;
    let is_mistaken = ![1, keys].contains(&mistaken) && (keys * len).is_multiple_of(2 * mistaken);
    if is_mistaken {
        model.hyperparameters.caveats.push(format!(
            "ipex-llm orders the rows of K as if its {keys} heads were {mistaken}, and requant undoes that; if another tool wrote the file, check the model's answers"
        ));
    }
    for module in model.layers.iter_mut().flat_map(|layer| &mut layer.0) {
        let head_len = match module.role {
            Role::Key if is_mistaken => keys * len / mistaken,
            Role::Query | Role::Key => len,
            _ => continue,
        };
        let half = head_len / 2;
        let stored_row =
            |row: usize| row - row % head_len + 2 * (row % half) + row % head_len / half;
        let order = (0..module.weights.rows).map(stored_row).collect();
        module.weights = module.weights.clone().reordered(order);
    }
}

/// StarCoder's converter repeated its one head of keys and of values for each query. One copy makes
/// the KV cache that many times smaller. A model whose heads differ keeps them all.
fn share_keys(model: &mut Transformer) {
    let Heads { queries, len, .. } = model.hyperparameters.heads();
    let head = |part: usize, index: usize| {
        let start = (part * queries + index) * len;
        start..start + len
    };
    let repeats = |matrix: &Matrix| {
        let is_copy =
            |part, index| are_equal(&matrix.slice(head(part, 0)), &matrix.slice(head(part, index)));
        (1..queries).all(|index| is_copy(1, index) && is_copy(2, index))
    };
    let is_shared = model.modules().filter(|it| it.role == Role::Qkv).all(|module| {
        repeats(&module.weights) && module.bias.iter().all(|bias| repeats(&bias.clone().recut(1)))
    });
    if !is_shared {
        return;
    }
    let kept = || (0..queries * len).chain(head(1, 0)).chain(head(2, 0)).collect();
    for module in model.layers.iter_mut().flat_map(|layer| &mut layer.0) {
        if module.role == Role::Qkv {
            module.weights = module.weights.clone().reordered(kept());
            module.bias = module.bias.take().map(|bias| bias.with_columns(kept()));
        }
    }
    model.hyperparameters.layers.iter_mut().for_each(|layer| layer.heads.keys = 1);
}

/// Whether two stored matrices of one shape have the same bytes. It holds only a few rows at a time.
fn are_equal(first: &Matrix, second: &Matrix) -> bool {
    const ROWS: usize = 256;
    let agree_in = |rows: Range<usize>| {
        let spans = first.mapped(rows.clone()).zip(second.mapped(rows));
        spans.is_some_and(|(a, b)| a.visit(|a| b.visit(|b| a == b)))
    };
    (0..first.rows).step_by(ROWS).all(|start| agree_in(start..first.rows.min(start + ROWS)))
}
