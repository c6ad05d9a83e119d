//! The Modelfile, from which `ollama create` takes one model of a release.

use requant::{Output, Task};

use super::files::{file_name, paths_of};
use crate::run_command::{companion, most_usual};

/// The model that Ollama gets. It loads no shards and no reranker, and a Modelfile has no way to
/// escape a quote.
pub fn model_for(outputs: &[Output]) -> Option<Output> {
    let suits = |output: &&Output| {
        let is_gguf = output.layout.is_none() && output.task.is_some();
        let is_whole = paths_of(output).iter().all(|path| *path == output.path);
        let is_plain = !file_name(&output.path).contains(|it: char| it == '"' || it.is_control());
        is_gguf && is_whole && is_plain && output.task != Some(Task::Reranking)
    };
    most_usual(&Vec::from_iter(outputs.iter().filter(suits).cloned())).cloned()
}

/// Ollama finds the chat template and the stop tokens in the file.
pub fn modelfile(model: &Output, outputs: &[Output]) -> Vec<String> {
    let files = [model].into_iter().chain(companion(model, outputs, "mmproj"));
    files.map(|output| format!("FROM \"./{}\"", file_name(&output.path))).collect()
}
