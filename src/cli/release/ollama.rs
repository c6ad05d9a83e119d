//! The Modelfile, from which `ollama create` takes one model of a release.

use requant::{ChatFrame, Output, Task};
use serde_json::json;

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

pub fn modelfile(model: &Output, outputs: &[Output], frame: Option<&ChatFrame>) -> Vec<String> {
    let files = [model].into_iter().chain(companion(model, outputs, "mmproj"));
    let mut lines: Vec<_> =
        files.map(|output| format!("FROM \"./{}\"", file_name(&output.path))).collect();
    lines.extend(model.run_memory.map(|memory| format!("PARAMETER num_ctx {}", memory.context)));
    lines.extend(frame.map(|frame| format!("TEMPLATE \"\"\"{}\"\"\"", go_template(frame))));
    lines
}

/// Ollama does not run a file's Jinja template. It takes the nearest of a few of its own, and if none
/// is near, it passes a question with no frame at all.
fn go_template(frame: &ChatFrame) -> String {
    // Go reads a JSON string, in which a model's text cannot become an action or end the template.
    let text = |text: &str| {
        let pieces = text.split('"').map(|piece| json!(piece).to_string());
        let pieces = Vec::from_iter(pieces.map(|piece| piece[1..piece.len() - 1].to_owned()));
        format!("{{{{ \"{}\" }}}}", pieces.join("\\u0022"))
    };
    let start = text(&frame.start);
    let [before_system, after_system] = match &frame.around_system {
        Some([before, after]) => [text(before), text(after)],
        None => [start.clone(), text("\n\n")],
    };
    let before_answer = text(&frame.before_answer);
    let before_question = text(&frame.before_question);
    let before_reply = text(&frame.before_reply);
    [
        "{{- if .System }}",
        &before_system,
        "{{ .System }}",
        &after_system,
        "{{ else }}",
        &start,
        "{{ end }}\n",
        "{{- range $index, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $index)) 1 }}\n",
        "{{- if eq .Role \"user\" }}{{ .Content }}{{ if $last }}",
        &before_reply,
        "{{ else }}",
        &before_answer,
        "{{ end }}\n",
        "{{- else if eq .Role \"assistant\" }}{{ .Content }}{{ if not $last }}",
        &before_question,
        "{{ end }}{{ end }}\n",
        "{{- end }}",
    ]
    .concat()
}
