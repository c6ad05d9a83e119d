//! The keys of a quantized GGUF file: the source's, with those that llama-quantize changes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::override_kv;
use crate::container::gguf::{Gguf, Metadata, SPLIT_KEYS, Value};
use crate::error::Result;
use crate::export::summary::Task;
use crate::io::names::{looks_like_absolute_path, without_folders};
use crate::model::Pooling;
use crate::model::gguf_keys::GgufKeys;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::{GgufChoice, sort_key};

const FILE_TYPE_KEY: &str = "general.file_type";

/// Returns the output's metadata. The user's `overrides` are applied before the mix reads the keys,
/// since they may correct one that it needs.
pub fn for_output(model: &Gguf, file_type: FileType, overrides: &[String]) -> Result<Metadata> {
    let mut metadata = model.metadata.clone();
    shorten_paths(&mut metadata);
    for key in SPLIT_KEYS {
        metadata.remove(key);
    }
    metadata.set("general.quantization_version", Value::u32(2));
    let id = if file_type == FileType::COPY { own_file_type(model) } else { file_type.id() };
    metadata.set(FILE_TYPE_KEY, Value::u32(id));
    for argument in overrides {
        let (key, value) = override_kv::parse(argument)?;
        metadata.set(key, value);
    }
    Ok(metadata)
}

/// Sets `general.file_type` for a mix that has no number of its own. It gets the number of the file
/// that it was `copied` from, or else that of the format that holds the most weights.
pub fn label_mix(
    metadata: &mut Metadata,
    copied: Option<FileType>,
    choices: &[GgufChoice],
    overrides: &[String],
) {
    if overrides.iter().any(|argument| argument.starts_with(&format!("{FILE_TYPE_KEY}="))) {
        return;
    }
    let mut weights = BTreeMap::<_, usize>::new();
    for choice in choices {
        let id = FileType::around(choice.to).map_or(0, |file_type| file_type.id());
        *weights.entry(id).or_default() += choice.tensor.weights();
    }
    let main = weights.into_iter().max_by_key(|&(_, weights)| weights).map_or(0, |(id, _)| id);
    metadata.set(FILE_TYPE_KEY, Value::u32(copied.map_or(main, FileType::id)));
}

/// Shortens the local paths that other tools have recorded for a model or an imatrix.
fn shorten_paths(metadata: &mut Metadata) {
    for (key, value) in metadata.iter_mut() {
        if (key.starts_with("general.") || key.starts_with("quantize."))
            && value.array_len().is_none()
            && let Some(text) = value.to_text().map(String::from_utf8_lossy)
            && looks_like_absolute_path(&text)
        {
            *value = Value::text(without_folders(&text));
        }
    }
}

/// Returns the file type that the model states. If it states none, this does as llama.cpp does: it
/// takes the format with the most tensors, on a tie the one that reached that count first, and sets
/// `LLAMA_FTYPE_GUESSED`.
fn own_file_type(model: &Gguf) -> u32 {
    const GUESSED: u32 = 1024;
    if let Some(stated) = model.metadata.get(FILE_TYPE_KEY).and_then(Value::to_count) {
        return stated as u32;
    }
    let mut tensors: Vec<_> = model.tensors.iter().collect();
    tensors.sort_by_cached_key(|tensor| sort_key(tensor));
    let mut counts = HashMap::<_, usize>::new();
    let running_counts = tensors.iter().map(|tensor| {
        let count = counts.entry(tensor.format()).or_default();
        *count += 1;
        (tensor.format(), *count)
    });
    let commonest = running_counts.min_by_key(|&(_, count)| Reverse(count));
    let guess = commonest.and_then(|(format, _)| FileType::from_name(&format.to_string()).ok());
    guess.map_or(0, |file_type| file_type.id()) | GUESSED
}

/// What llama.cpp would run the file for. None if it has no vocabulary, like an mmproj or a denoiser.
pub fn task_of(metadata: &Metadata) -> Option<Task> {
    metadata.get("tokenizer.ggml.tokens")?;
    let pooling = GgufKeys::read(metadata).ok().and_then(|keys| keys.pooling_type.value);
    let causal = format!("{}.attention.causal", metadata.architecture());
    let is_encoder = metadata.flag(&causal).is_ok_and(|is_causal| is_causal == Some(false));
    Some(match pooling.unwrap_or(Pooling::None) {
        Pooling::Rank => Task::Reranking,
        Pooling::Mean | Pooling::Cls | Pooling::Last => Task::Embedding,
        Pooling::None if is_encoder => Task::Embedding,
        Pooling::None if metadata.get("tokenizer.chat_template").is_some() => Task::Chat,
        Pooling::None => Task::Completion,
    })
}
