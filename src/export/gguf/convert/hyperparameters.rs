//! The keys from which llama.cpp builds a model.

use super::half_format;
use crate::container::gguf::{Metadata, Value};
use crate::model::{Hyperparameters, RopeScaling, Transformer};
use crate::recipe::catalog::FileType;

pub fn add_to(metadata: &mut Metadata, model: &Transformer, warnings: &mut Vec<String>) {
    for (key, value) in hyperparameters(model, warnings) {
        metadata.set(&format!("{}.{key}", model.family.architecture), value);
    }
    let file_type = FileType::around(half_format(model));
    metadata.set("general.file_type", Value::u32(file_type.map_or(0, |it| it.id())));
}

fn hyperparameters(model: &Transformer, warnings: &mut Vec<String>) -> Vec<(&'static str, Value)> {
    let &Hyperparameters { layers, mut context, sliding_window, heads, epsilon, ref rope } =
        &model.hyperparameters;
    if let Some(positions) = &model.positions {
        context = positions.weights.rows;
    }
    if let Some(window) = sliding_window.filter(|&window| window < context) {
        warnings.push(format!(
            "llama.cpp has no sliding window for {}, so the file gives a context of {window} tokens instead of {context}",
            model.family.name
        ));
        context = window;
    }
    let ffn_width = model.layers.first().map_or(0, |layer| layer.ffn_output.weights.columns);
    let mut keys = vec![
        ("block_count", Value::count(layers)),
        ("context_length", Value::count(context)),
        ("embedding_length", Value::count(model.width())),
        ("feed_forward_length", Value::count(ffn_width)),
        ("attention.head_count", Value::count(heads.queries)),
        ("attention.head_count_kv", Value::count(heads.keys)),
        ("attention.key_length", Value::count(heads.len)),
        ("attention.value_length", Value::count(heads.len)),
        (model.family.norm.gguf_epsilon_key(), Value::f32(epsilon)),
        ("vocab_size", Value::count(model.embedding.weights.rows)),
    ];
    let Some(rope) = rope else { return keys };
    keys.push(("rope.freq_base", Value::f32(rope.base as f32)));
    keys.push(("rope.dimension_count", Value::count(rope.len)));
    let (scaling, factor) = match rope.scaling {
        RopeScaling::None | RopeScaling::PerPair(_) => return keys,
        RopeScaling::Linear(factor) => ("linear", factor),
        RopeScaling::Yarn { factor, original_context } => {
            keys.push(("rope.scaling.original_context_length", Value::count(original_context)));
            ("yarn", factor)
        }
    };
    keys.push(("rope.scaling.type", Value::text(scaling)));
    keys.push(("rope.scaling.factor", Value::f32(factor as f32)));
    keys
}
