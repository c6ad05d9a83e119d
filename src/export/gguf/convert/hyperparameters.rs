//! The keys from which llama.cpp builds a model.

use super::tensors::half_format;
use crate::container::gguf::{Metadata, Value};
use crate::error::terms::OVERRIDE_KV;
use crate::model::{Hyperparameters, Modules, Role, Rope, RopeScaling, Transformer};
use crate::recipe::catalog::FileType;

type Keys = Vec<(&'static str, Value)>;

pub fn add_to(metadata: &mut Metadata, model: &Transformer, warnings: &mut Vec<String>) {
    let Hyperparameters { rope, sliding_rope, own_keys, caveats, .. } = &model.hyperparameters;
    let mut keys = sizes(model, context(model, warnings));
    keys.extend(rope.iter().flat_map(rope_keys));
    if let Some(Rope { base, len, .. }) = sliding_rope {
        keys.push(("rope.freq_base_swa", Value::f32(*base as f32)));
        keys.push(("rope.dimension_count_swa", Value::count(*len)));
    }
    // The family's own come last, and so take the place of the usual ones.
    for (key, value) in keys.into_iter().chain(own_keys.iter().cloned()) {
        metadata.set(&format!("{}.{key}", model.family.architecture), value);
    }
    if let Some(types) = model.outer.get(Role::TokenTypes) {
        metadata.set("tokenizer.ggml.token_type_count", Value::count(types.weights.rows));
    }
    let file_type = FileType::around(half_format(model));
    metadata.set("general.file_type", Value::u32(file_type.map_or(0, FileType::id)));
    warnings.extend(caveats.iter().cloned());
}

fn context(model: &Transformer, warnings: &mut Vec<String>) -> usize {
    let Hyperparameters { context, sliding_window, .. } = model.hyperparameters;
    let context = model.outer.get(Role::Positions).map_or(context, |table| table.weights.rows);
    let Some(window) = sliding_window.filter(|window| (1..context).contains(window)) else {
        return context;
    };
    let (name, architecture) = (model.family.name, model.family.architecture);
    warnings.push(format!(
        "llama.cpp has no sliding window for {name}, so the file gives a context of {window} tokens instead of {context}; {OVERRIDE_KV} {architecture}.context_length=int:{context} lifts that"
    ));
    window
}

/// One count, or one for each layer if they differ.
fn by_layer(counts: Vec<usize>) -> Value {
    match counts.iter().all(|count| *count == counts[0]) {
        true => Value::count(counts[0]),
        false => Value::i32s(counts.iter().map(|&count| count as i32)),
    }
}

fn sizes(model: &Transformer, context: usize) -> Keys {
    let (hyperparameters, heads) = (&model.hyperparameters, model.hyperparameters.heads());
    let columns = |role| model.find(role).map(|module| module.weights.columns);
    // Where there is no dense feed-forward, this is the width of an expert.
    let usual = columns(Role::Down).or(columns(Role::ExpertDown)).unwrap_or(0);
    let ffn_width = |layer: &Modules| layer.get(Role::Down).map_or(usual, |it| it.weights.columns);
    let mut keys = vec![
        ("block_count", Value::count(model.layers.len())),
        ("context_length", Value::count(context)),
        ("embedding_length", Value::count(model.width())),
        ("feed_forward_length", by_layer(model.layers.iter().map(ffn_width).collect())),
        ("attention.head_count", Value::count(heads.queries)),
        (
            "attention.head_count_kv",
            by_layer(hyperparameters.layers.iter().map(|it| it.heads.keys).collect()),
        ),
        ("attention.key_length", Value::count(heads.len)),
        ("attention.value_length", Value::count(heads.len)),
        (model.family.norm.gguf_epsilon_key(), Value::f32(hyperparameters.epsilon)),
        ("vocab_size", Value::count(model.embedding().weights.rows)),
    ];
    let (expert, shared) = (columns(Role::ExpertDown), columns(Role::SharedDown));
    let experts = model.find(Role::Router).map(|router| router.weights.rows);
    let optional = [
        ("expert_count", experts),
        ("expert_used_count", experts.and(Some(hyperparameters.experts_used))),
        ("expert_feed_forward_length", expert),
        ("expert_shared_feed_forward_length", shared),
        (
            "expert_shared_count",
            shared
                .zip(expert)
                .map(|(shared, each)| shared / each)
                .filter(|_| !model.family.has(Role::SharedRouter)),
        ),
        ("ssm.conv_kernel", columns(Role::Convolution)),
    ];
    keys.extend(optional.into_iter().filter_map(|(key, count)| Some((key, Value::count(count?)))));
    keys
}

fn rope_keys(Rope { base, len, scaling, .. }: &Rope) -> Keys {
    let number = |value: &f64| Value::f32(*value as f32);
    let mut keys =
        vec![("rope.freq_base", number(base)), ("rope.dimension_count", Value::count(*len))];
    let name = match scaling {
        RopeScaling::None | RopeScaling::PerPair(_) => return keys,
        RopeScaling::Linear(factor) => {
            keys.push(("rope.scaling.factor", number(factor)));
            "linear"
        }
        RopeScaling::Yarn { factor, original_context } => {
            keys.push(("rope.scaling.factor", number(factor)));
            keys.push(("rope.scaling.original_context_length", Value::count(*original_context)));
            "yarn"
        }
        RopeScaling::LongRope { original_context, attention_factor, .. } => {
            keys.push(("rope.scaling.attn_factor", number(attention_factor)));
            keys.push(("rope.scaling.original_context_length", Value::count(*original_context)));
            "longrope"
        }
    };
    keys.push(("rope.scaling.type", Value::text(name)));
    keys
}
