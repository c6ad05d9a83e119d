//! The keys from which llama.cpp builds a model and its tokenizer.

use super::half_format;
use crate::container::gguf::{Metadata, Value};
use crate::model::vocabulary::{Algorithm, Vocabulary};
use crate::model::{Hyperparameters, RopeScaling, Transformer};
use crate::recipe::catalog::FileType;

pub fn of(
    name: &str,
    model: &Transformer,
    vocabulary: &Vocabulary,
    warnings: &mut Vec<String>,
) -> Metadata {
    let (mut metadata, architecture) = (Metadata::default(), model.family.architecture);
    metadata.set("general.architecture", text(architecture));
    metadata.set("general.type", text("model"));
    // By such a name llama.cpp takes a model for Phi-3, and fails to find Phi-3's tokens.
    if !["phi3", "phi-3"].iter().any(|it| name.to_lowercase().contains(it)) {
        metadata.set("general.name", text(name));
    }
    for (key, value) in hyperparameters(model, warnings) {
        metadata.set(&format!("{architecture}.{key}"), value);
    }
    let file_type = FileType::around(half_format(model));
    metadata.set("general.file_type", Value::u32(file_type.map_or(0, |it| it.id())));
    for (key, value) in tokenizer(vocabulary) {
        metadata.set(&format!("tokenizer.ggml.{key}"), value);
    }
    add_chat_templates(&mut metadata, vocabulary);
    metadata
}

fn text(text: &str) -> Value {
    Value::string(text.as_bytes())
}

fn count(count: usize) -> Value {
    Value::u32(count.try_into().unwrap_or(u32::MAX))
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
        ("block_count", count(layers)),
        ("context_length", count(context)),
        ("embedding_length", count(model.width())),
        ("feed_forward_length", count(ffn_width)),
        ("attention.head_count", count(heads.queries)),
        ("attention.head_count_kv", count(heads.keys)),
        ("attention.key_length", count(heads.len)),
        ("attention.value_length", count(heads.len)),
        (model.family.norm.gguf_epsilon_key(), Value::f32(epsilon)),
        ("vocab_size", count(model.embedding.weights.rows)),
    ];
    let Some(rope) = rope else { return keys };
    keys.push(("rope.freq_base", Value::f32(rope.base as f32)));
    keys.push(("rope.dimension_count", count(rope.len)));
    let (scaling, factor) = match rope.scaling {
        RopeScaling::None | RopeScaling::PerPair(_) => return keys,
        RopeScaling::Linear(factor) => ("linear", factor),
        RopeScaling::Yarn { factor, original_context } => {
            keys.push(("rope.scaling.original_context_length", count(original_context)));
            ("yarn", factor)
        }
    };
    keys.push(("rope.scaling.type", text(scaling)));
    keys.push(("rope.scaling.factor", Value::f32(factor as f32)));
    keys
}

fn tokenizer(
    Vocabulary { tokens, algorithm, special, .. }: &Vocabulary,
) -> Vec<(&'static str, Value)> {
    let mut keys = match algorithm {
        Algorithm::BytePairs { pre_tokenizer, merges } => vec![
            ("model", text("gpt2")),
            ("pre", text(pre_tokenizer.names[0])),
            ("merges", Value::strings(merges.iter())),
        ],
        Algorithm::SentencePiece { scores, adds_space } => vec![
            ("model", text("llama")),
            ("pre", text("default")),
            ("scores", Value::f32s(scores)),
            ("add_space_prefix", Value::bool(*adds_space)),
        ],
    };
    keys.push(("tokens", Value::strings(tokens.iter().map(|(text, _)| text))));
    keys.push(("token_type", Value::i32s(tokens.iter().map(|&(_, kind)| kind as i32))));
    let ids = [
        ("bos_token_id", special.bos),
        ("eos_token_id", special.eos),
        ("unknown_token_id", special.unknown),
        ("padding_token_id", special.padding),
    ];
    keys.extend(ids.into_iter().filter_map(|(key, id)| Some((key, count(id?)))));
    keys.push(("add_bos_token", Value::bool(special.adds_bos)));
    keys.push(("add_eos_token", Value::bool(special.adds_eos)));
    keys
}

fn add_chat_templates(metadata: &mut Metadata, vocabulary: &Vocabulary) {
    let mut names = Vec::new();
    for (name, template) in &vocabulary.chat_templates {
        if name == "default" {
            metadata.set("tokenizer.chat_template", text(template));
        } else {
            let name = name.replace(|it: char| !it.is_ascii_alphanumeric(), "_");
            metadata.set(&format!("tokenizer.chat_template.{name}"), text(template));
            names.push(name);
        }
    }
    if !names.is_empty() {
        metadata.set("tokenizer.chat_templates", Value::strings(names.iter()));
    }
}
