//! The keys from which llama.cpp builds a tokenizer.

use super::{Algorithm, Vocabulary};
use crate::container::gguf::{Metadata, Value};

pub fn add_to(metadata: &mut Metadata, vocabulary: &Vocabulary) {
    for (key, value) in ggml_keys(vocabulary) {
        metadata.set(&format!("tokenizer.ggml.{key}"), value);
    }
    add_chat_templates(metadata, vocabulary);
}

/// The keys under `tokenizer.ggml`.
fn ggml_keys(vocabulary: &Vocabulary) -> Vec<(&'static str, Value)> {
    let Vocabulary { tokens, algorithm, special, suppressed, segments, .. } = vocabulary;
    let mut keys = match algorithm {
        Algorithm::BytePairs { pre_tokenizer, merges } => vec![
            ("model", Value::text("gpt2")),
            ("pre", Value::text(pre_tokenizer)),
            ("merges", Value::strings(merges.iter())),
        ],
        Algorithm::SentencePiece { scores, adds_space } => vec![
            ("model", Value::text("llama")),
            ("pre", Value::text("default")),
            ("scores", Value::f32s(scores)),
            ("add_space_prefix", Value::bool(*adds_space)),
        ],
        Algorithm::Gemma4 { merges } => vec![
            ("model", Value::text("gemma4")),
            ("merges", Value::strings(merges.iter())),
            ("add_space_prefix", Value::bool(false)),
        ],
        Algorithm::Unigram { scores, normalizer } => {
            let mut keys = vec![
                ("model", Value::text("t5")),
                ("pre", Value::text("default")),
                ("scores", Value::f32s(scores)),
                ("add_space_prefix", Value::bool(normalizer.adds_space)),
                ("remove_extra_whitespaces", Value::bool(normalizer.removes_extra_spaces)),
            ];
            if !normalizer.charsmap.is_empty() {
                keys.push(("precompiled_charsmap", Value::u8s(&normalizer.charsmap)));
            }
            keys
        }
        Algorithm::WordPiece { lowercases, strips_accents } => vec![
            ("model", Value::text("bert")),
            ("pre", Value::text("default")),
            ("normalizer.lowercase", Value::bool(*lowercases)),
            ("normalizer.strip_accents", Value::bool(*strips_accents)),
        ],
    };
    keys.extend(segments.map(|count| ("token_type_count", Value::count(count))));
    keys.push(("tokens", Value::strings(tokens.iter().map(|token| &token.text))));
    keys.push(("token_type", Value::i32s(tokens.iter().map(|token| token.kind as i32))));
    let ids = [
        ("bos_token_id", special.bos),
        ("eos_token_id", special.eos),
        ("eot_token_id", special.eot),
        ("eom_token_id", special.eom),
        ("unknown_token_id", special.unknown),
        // The misspelling is llama.cpp's own.
        ("seperator_token_id", special.separator),
        ("padding_token_id", special.padding),
        ("mask_token_id", special.mask),
    ];
    keys.extend(ids.into_iter().filter_map(|(key, id)| Some((key, Value::count(id?)))));
    if !suppressed.is_empty() {
        keys.push(("suppress_tokens", Value::i32s(suppressed.iter().map(|&id| id as i32))));
    }
    keys.push(("add_bos_token", Value::bool(special.adds_bos)));
    keys.push(("add_eos_token", Value::bool(special.adds_eos)));
    if special.separator.is_some() {
        keys.push(("add_sep_token", Value::bool(special.adds_separator)));
    }
    keys
}

fn add_chat_templates(metadata: &mut Metadata, vocabulary: &Vocabulary) {
    let mut names = Vec::new();
    for (name, template) in &vocabulary.chat_templates {
        if name == "default" {
            metadata.set("tokenizer.chat_template", Value::text(template));
        } else {
            metadata.set(&format!("tokenizer.chat_template.{name}"), Value::text(template));
            names.push(name);
        }
    }
    if !names.is_empty() {
        metadata.set("tokenizer.chat_templates", Value::strings(names.iter()));
    }
}
