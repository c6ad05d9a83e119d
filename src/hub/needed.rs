//! Which files of a repository a job needs. Many hold the same weights several times over.

use std::collections::BTreeSet;

/// The starts of names that are needed with any extension in [`EXTENSIONS`], or with none.
const STARTS: [&str; 15] = [
    "added_tokens",
    "chat_template",
    "config",
    "copying",
    "licence",
    "license",
    "merges",
    "modules",
    "notice",
    "readme",
    "special_tokens_map",
    "tekken",
    "tokenizer",
    "use_policy",
    "vocab",
];
const EXTENSIONS: [&str; 4] = ["json", "jinja", "md", "txt"];

/// A quantized checkpoint gets a copy of the Python files, which its config may name.
const ENDS: [&str; 4] = ["config.json", ".model", ".tiktoken", ".py"];

pub enum Weights<'a> {
    File(&'a str),
    Index(&'a str),
}

/// The set of weights that `Checkpoint::open_folder` would take.
pub fn weights(files: &BTreeSet<String>) -> Result<Weights<'_>, &'static str> {
    let ending = |suffix: &str| -> Vec<_> {
        // Mistral's `consolidated` files are the same weights under other names.
        let is_candidate = |name: &&str| !name.contains('/') && !name.starts_with("consolidated");
        let candidates = files.iter().map(String::as_str).filter(is_candidate);
        candidates.filter(|name| name.ends_with(suffix)).collect()
    };
    let usual = |suffix: &str| files.get(&format!("model{suffix}")).map(String::as_str);
    let only = |suffix: &str| match ending(suffix)[..] {
        [name] => Some(name),
        _ => usual(suffix),
    };
    let has = |suffix: &str| files.iter().any(|name| name.ends_with(suffix));
    let index = only(".safetensors.index.json").filter(|_| usual(".safetensors").is_none());
    match (index, only(".safetensors")) {
        (Some(index), _) => Ok(Weights::Index(index)),
        (None, Some(name)) => Ok(Weights::File(name)),
        _ if has(".safetensors") => Err("its safetensors files are not one model in \
             transformers' layout; download the ones that you want, and name their path"),
        _ if has(".gguf") || has(".onnx") => Err("it has no safetensors weights; download the \
             GGUF or ONNX file that you want, and name its path"),
        _ if has(".bin") => Err("it has no safetensors weights, only PyTorch pickles"),
        _ => Err("it has no safetensors weights"),
    }
}

/// Configs, tokenizer files, chat templates, the model card and the licence.
pub fn is_side_file(path: &str) -> bool {
    let path = path.to_lowercase();
    // The modules of sentence-transformers, such as 2_Dense, are part of the model.
    let is_module = |it: &str| it.split_once('_').is_some_and(|it| it.0.parse::<u8>().is_ok());
    match path.split('/').collect::<Vec<_>>()[..] {
        [name] => {
            let is_text = name.rsplit_once('.').is_none_or(|it| EXTENSIONS.contains(&it.1));
            (is_text && STARTS.iter().any(|start| name.starts_with(start)))
                || ENDS.iter().any(|end| name.ends_with(end))
        }
        ["additional_chat_templates", name] => name.ends_with(".jinja"),
        [folder, "config.json" | "model.safetensors"] => is_module(folder),
        _ => false,
    }
}
