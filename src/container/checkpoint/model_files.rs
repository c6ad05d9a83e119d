//! Which files belong to a model besides its weights. Downloads and copies both go by this list, so
//! whatever else a folder holds, such as training data and logs, stays where it is.

use std::path::Path;

use super::weight_files::{PYTORCH_WEIGHTS, USUAL_WEIGHTS};

/// Where transformers saves every chat template but the default one.
pub const TEMPLATE_FOLDER: &str = "additional_chat_templates";

/// What transformers, sentence-transformers and diffusers look for, in lower case.
const NAMES: [&str; 34] = [
    "added_tokens.json",
    "audio_tokenizer_config.json",
    "bpe.codes",
    "byte_maps.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "dict.txt",
    "emoji.json",
    "entity_vocab.json",
    "generation_config.json",
    "merges.txt",
    "model_index.json",
    "modules.json",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "prophetnet.tokenizer",
    "scheduler_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "system_prompt.txt",
    "target_vocab.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "vocab.json",
    "vocab.txt",
    "word_pronunciation.json",
    "word_shape.json",
];

/// The vocabularies of SentencePiece and tiktoken, which have many names.
const VOCABULARY_EXTENSIONS: [&str; 3] = ["model", "spm", "tiktoken"];

/// How the names of the model card and of the terms of use start.
const DOCUMENTS: [&str; 8] = [
    "copying",
    "licence",
    "license",
    "model_license",
    "notice",
    "readme",
    "usage_policy",
    "use_policy",
];
const DOCUMENT_EXTENSIONS: [&str; 4] = ["", "md", "pdf", "txt"];

/// Configs, tokenizer files, chat templates, Python code, the model card and the licence. `path` is
/// relative to the model's folder, with `/` as its separator.
pub fn is_side_file(path: &str) -> bool {
    let path = path.to_lowercase();
    match path.split('/').collect::<Vec<_>>()[..] {
        [name] => is_read_by_loaders(name) || is_document(name) || name.ends_with(".py"),
        [TEMPLATE_FOLDER, name] => name.ends_with(".jinja"),
        [folder, name] if is_module_folder(folder) => {
            is_read_by_loaders(name) || name == USUAL_WEIGHTS
        }
        // A processor saves its second tokenizer in a folder such as `qformer_tokenizer`.
        [folder, name] => folder.ends_with("_tokenizer") && is_read_by_loaders(name),
        _ => false,
    }
}

/// Whether it is the weights of a module of sentence-transformers as a PyTorch file. They count only
/// if the module has no safetensors.
pub fn is_pickle_of_module(path: &str) -> bool {
    matches!(path.split_once('/'), Some((folder, PYTORCH_WEIGHTS)) if is_module_folder(folder))
}

/// Whether it is a JSON file of settings, as opposed to a vocabulary.
pub fn is_config(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    ["config.json", "config_sentence_transformers.json", "model_index.json", "modules.json"]
        .iter()
        .any(|end| name.ends_with(end))
}

/// Whether it has the form that sentence-transformers gives a module's folder, such as `2_Dense`.
pub fn is_module_folder(name: &str) -> bool {
    name.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok())
}

fn is_read_by_loaders(name: &str) -> bool {
    // Mistral puts the version of its chat format after the name, as in `tokenizer.model.v3`.
    NAMES.contains(&name)
        || VOCABULARY_EXTENSIONS.contains(&extension_of(name))
        || name.starts_with("tokenizer.model.v")
}

/// Whether a file of this name holds terms of use, which a copy of the model has to pass on.
pub fn is_terms_of_use(name: &str) -> bool {
    let name = name.to_lowercase();
    is_document(&name) && !name.starts_with("readme")
}

fn is_document(name: &str) -> bool {
    // The last part of `LICENSE-Apache-2.0` is no extension.
    let extension = extension_of(name).trim_start_matches(|letter: char| letter.is_ascii_digit());
    DOCUMENTS.iter().any(|start| name.starts_with(start))
        && DOCUMENT_EXTENSIONS.contains(&extension)
}

fn extension_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(_, extension)| extension)
}
