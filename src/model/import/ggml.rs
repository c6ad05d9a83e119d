//! Imports a model from a ggml, ggmf or ggjt file, the formats before GGUF. It undoes what the
//! file's converter did to the weights, so the result equals an import of the original checkpoint.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::assemble::{TensorPool, assemble};
use super::faults::{misfit, missing};
use super::rearrange::rearrange;
use crate::container::ggml::{Dialect, Ggml};
use crate::container::{Fault, Problem};
use crate::model::families;
use crate::model::family::Family;
use crate::model::hyperparameters::{Heads, Hyperparameters, Rope};
use crate::model::module::Module;
use crate::model::role::Role;
use crate::model::structure::{Pairs, RowLayout};
use crate::model::transformer::Transformer;
use crate::tensor::Matrix;

/// What one converter's files call the weights. `#` stands for the layer's number.
type WeightNames = &'static [(Role, &'static str)];

/// How to get a bias's name from its weight's: the first ending is replaced by the second.
const BIAS_ENDINGS: [(&str, &str); 3] = [(".weight", ".bias"), ("/w", "/b"), ("/g", "/b")];

const LLAMA: WeightNames = &[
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

const BLOOM: WeightNames = &[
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

const GPT_NEOX: WeightNames = &[
    (Role::Embedding, "gpt_neox.embed_in.weight"),
    (Role::FinalNorm, "gpt_neox.final_layer_norm.weight"),
    (Role::Output, "embed_out.weight"),
    // transformers 5 has this name for the LM head.
    (Role::Output, "lm_head.weight"),
    (Role::AttentionNorm, "gpt_neox.layers.#.input_layernorm.weight"),
    (Role::Qkv, "gpt_neox.layers.#.attention.query_key_value.weight"),
    (Role::AttentionOutput, "gpt_neox.layers.#.attention.dense.weight"),
    (Role::FfnNorm, "gpt_neox.layers.#.post_attention_layernorm.weight"),
    (Role::Up, "gpt_neox.layers.#.mlp.dense_h_to_4h.weight"),
    (Role::Down, "gpt_neox.layers.#.mlp.dense_4h_to_h.weight"),
];

const STARCODER: WeightNames = &[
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

pub fn from_ggml(file: &Ggml) -> Result<Transformer, Fault> {
    let family = families::with_architecture(file.dialect.name()).first().copied();
    let family = family.expect("each dialect is named after an architecture");
    let matrices = file.tensors.iter().map(|tensor| (tensor.name().into(), tensor.matrix.clone()));
    let mut tensors = GgmlTensors { dialect: file.dialect, matrices: matrices.collect() };
    let hyperparameters = read_hyperparameters(file, family, &tensors)?;
    let mut model = assemble(file.path(), family, hyperparameters, &mut tensors)?;

    let embedding = model.embedding();
    if embedding.weights.rows != file.tokens.len() {
        return Err(misfit(&embedding.name, &embedding.weights));
    }
    // Every converter writes the LM head, so a file without one has been truncated.
    let Some(head) = model.outer.get(Role::Output) else {
        return Err(missing(&tensors.name_of(Role::Output, None)));
    };
    if are_equal(&head.weights, &embedding.weights) {
        model.outer.remove(Role::Output);
    }
    match file.dialect {
        Dialect::Llama => unpermute(&mut model),
        Dialect::StarCoder => restore_mqa(&mut model),
        Dialect::Bloom | Dialect::GptNeox => {}
    }
    Ok(model)
}

/// Reads the hyperparameters from the header. Those that it lacks get transformers' defaults.
fn read_hyperparameters(
    file: &Ggml,
    family: &Family,
    tensors: &GgmlTensors,
) -> Result<Hyperparameters, Problem> {
    let queries = file.field("n_head");
    let len = file.field("n_embd") / queries.max(1);
    // The header has no field for Llama 2's GQA, so the number of KV heads comes from the shape of
    // K.
    let key_matrix = tensors.matrices.get(&tensors.name_of(Role::Key, Some(0)));
    let kv_heads = key_matrix.map_or(queries, |matrix| matrix.rows / len.max(1));
    let heads = Heads::new(queries, kv_heads, len)?;

    let defaults = (family.defaults)();
    let default = |key: &str| defaults[key].as_f64().unwrap_or_default();
    let epsilon = default(family.epsilon_key);
    let context = match file.field("n_ctx") {
        0 => default("max_position_embeddings") as usize,
        stated => stated,
    };
    let layers = file.field("n_layer");
    let mut model = Hyperparameters::new(layers, heads, context, epsilon, family.routing)?;
    model.use_parallel_residual = file.field("par_res") != 0;

    let rope = |len| Rope::new(Rope::USUAL_BASE, len, heads, Pairs::Halves);
    model.rope = match file.dialect {
        // llama.cpp ignored the header's n_rot in a Llama file, and rotated the whole head.
        Dialect::Llama => Some(rope(len)?),
        Dialect::GptNeox => Some(rope(file.field("n_rot"))?),
        Dialect::Bloom | Dialect::StarCoder => None,
    };
    Ok(model)
}

/// The tensors that have not been used yet.
struct GgmlTensors {
    dialect: Dialect,
    matrices: HashMap<String, Matrix>,
}

impl TensorPool for GgmlTensors {
    fn take_module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        model: &Hyperparameters,
    ) -> Result<Option<Module>, Fault> {
        let name = self.name_of(role, layer);
        let Some(weights) = self.matrices.remove(&name) else { return Ok(None) };
        let mut module = Module::new(role, layer, name, weights);
        module.bias = BIAS_ENDINGS.iter().find_map(|(of_weight, of_bias)| {
            let stem = module.name.strip_suffix(of_weight)?;
            self.matrices.remove(&format!("{stem}{of_bias}"))
        });
        // BLOOM's converter has regrouped its fused QKV already, and GPT-NeoX's has not.
        if self.dialect == Dialect::GptNeox {
            rearrange(&mut module, [RowLayout::QkvByHead], model)?;
        }
        Ok(Some(module))
    }

    fn name_of(&self, role: Role, layer: Option<usize>) -> String {
        let table = match self.dialect {
            Dialect::Llama => LLAMA,
            Dialect::Bloom => BLOOM,
            Dialect::GptNeox => GPT_NEOX,
            Dialect::StarCoder => STARCODER,
        };
        let number = layer.unwrap_or(0).to_string();
        let rows = table.iter().filter(|&&(own, _)| own == role);
        let names: Vec<_> = rows.map(|(_, name)| name.replace('#', &number)).collect();
        let in_file = names.iter().find(|&name| self.matrices.contains_key(name));
        in_file.or(names.first()).cloned().unwrap_or_default()
    }

    fn left_over(&self) -> Option<&str> {
        self.matrices.keys().map(String::as_str).min()
    }
}

/// Undoes the `permute` with which Llama's converter interleaved the halves of each head of Q and
/// K. With GQA, ipex-llm's converter permutes K as if it had (Q heads / KV heads) heads, which is
/// right only where that happens to be the number of KV heads.
fn unpermute(model: &mut Transformer) {
    let heads = model.hyperparameters.heads();
    let assumed_kv_heads = heads.queries / heads.keys;
    let is_mistaken = ![1, heads.keys].contains(&assumed_kv_heads)
        && heads.kv_width().is_multiple_of(2 * assumed_kv_heads);
    if is_mistaken {
        model.hyperparameters.caveats.push(format!(
            "ipex-llm orders the rows of K as if its {} heads were {assumed_kv_heads}, and requant undoes that; if another tool wrote the file, check the model's answers",
            heads.keys
        ));
    }
    for module in model.modules_mut() {
        let head_len = match module.role {
            Role::Key if is_mistaken => heads.kv_width() / assumed_kv_heads,
            Role::Query | Role::Key => heads.len,
            _ => continue,
        };
        let stored_row = |row: usize| {
            let in_head = row % head_len;
            let pair = in_head % (head_len / 2);
            let half = in_head / (head_len / 2);
            row - in_head + 2 * pair + half
        };
        let order = (0..module.weights.rows).map(stored_row).collect();
        module.weights = module.weights.clone().reordered(order);
    }
}

/// Restores MQA. StarCoder's converter repeated the single KV head for every Q head, so keeping one
/// copy shrinks the KV cache. A model whose KV heads are not all equal is left unchanged.
fn restore_mqa(model: &mut Transformer) {
    let heads = model.hyperparameters.heads();
    let first_key = heads.query_width();
    let first_value = 2 * heads.query_width();
    let rows_of_head = |first: usize, head: usize| {
        let start = first + head * heads.len;
        start..start + heads.len
    };
    let repeats_heads = |qkv: &Matrix| {
        let is_copy = |first, head| {
            are_equal(&qkv.slice(rows_of_head(first, 0)), &qkv.slice(rows_of_head(first, head)))
        };
        (1..heads.queries).all(|head| is_copy(first_key, head) && is_copy(first_value, head))
    };
    let is_mqa = model.modules().filter(|module| module.role == Role::Qkv).all(|qkv| {
        let bias_as_column = qkv.bias.clone().map(|bias| bias.recut(1));
        repeats_heads(&qkv.weights) && bias_as_column.iter().all(repeats_heads)
    });
    if !is_mqa {
        return;
    }
    let kept_rows = [0..first_key, rows_of_head(first_key, 0), rows_of_head(first_value, 0)];
    let kept_rows: Arc<[usize]> = kept_rows.into_iter().flatten().collect();
    for qkv in model.modules_mut().filter(|module| module.role == Role::Qkv) {
        qkv.weights = qkv.weights.clone().reordered(kept_rows.clone());
        qkv.bias = qkv.bias.take().map(|bias| bias.with_columns(kept_rows.clone()));
    }
    model.hyperparameters.set_heads(Heads { keys: 1, ..heads });
}

/// Whether two stored matrices of one shape have the same bytes. It holds only a few rows at a
/// time.
fn are_equal(first: &Matrix, second: &Matrix) -> bool {
    const ROWS: usize = 256;
    let agree_in = |rows: Range<usize>| {
        let spans = first.mapped(rows.clone()).zip(second.mapped(rows));
        spans.is_some_and(|(a, b)| a.visit(|a| b.visit(|b| a == b)))
    };
    (0..first.rows).step_by(ROWS).all(|start| agree_in(start..first.rows.min(start + ROWS)))
}
