//! Which files of a repository a job needs. Many hold the same weights several times over.

use std::collections::BTreeSet;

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
