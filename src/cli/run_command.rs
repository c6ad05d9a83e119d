//! The command that runs an output, for the end of a summary and for a model card.

use std::path::Path;

use requant::{Output, Task};

const PIPELINE: &str = "import sys, transformers; print(transformers.pipeline('text-generation', sys.argv[1])('Hello'))";
const SESSION: &str = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])";

/// The last line of a job's summary. None if the output is not on disk, or has no usual program.
pub fn advice(outputs: &[Output]) -> Option<String> {
    let model = most_usual(outputs).filter(|model| model.path.is_file() || model.path.is_dir())?;
    if let Some(words) = words(model, outputs, Path::to_path_buf) {
        return Some(format!("run it: {}", shell_line(&words)?));
    }
    let loads_in_comfyui = model.loaders.as_ref().is_some_and(|all| all.contains(&"ComfyUI"));
    loads_in_comfyui.then(|| "run it: put it in ComfyUI's models/diffusion_models".into())
}

/// Q4_K_M, which is also what `llama-cli -hf` takes by default, or else the first model.
pub fn most_usual(outputs: &[Output]) -> Option<&Output> {
    let mut models = outputs.iter().filter(|output| output.companion.is_none());
    models.clone().find(|model| model.type_name == "Q4_K_M").or_else(|| models.next())
}

/// `outputs` holds the model's companions. `place` gives a path as the command should have it.
pub fn words<P: AsRef<Path>>(
    model: &Output,
    outputs: &[Output],
    place: impl Fn(&Path) -> P,
) -> Option<Vec<String>> {
    let argument = |output: &Output| as_argument(place(&output.path).as_ref());
    let path = &*argument(model);
    let loads_in = |name| model.loaders.as_ref().is_some_and(|loaders| loaders.contains(&name));
    let words: &[&str] = match model.task {
        _ if model.nodes.is_some() => &["python", "-c", SESSION, path],
        _ if loads_in("mlx-lm") => &["mlx_lm.generate", "--model", path, "--prompt", "Hello"],
        _ if loads_in("vLLM") => &["vllm", "serve", path],
        Some(_) if loads_in("transformers") => &["python", "-c", PIPELINE, path],
        Some(task) if model.layout.is_none() => {
            return Some(for_llama_cpp(task, model, outputs, argument));
        }
        _ => return None,
    };
    Some(words.iter().map(|&word| word.into()).collect())
}

fn for_llama_cpp(
    task: Task,
    model: &Output,
    outputs: &[Output],
    argument: impl Fn(&Output) -> String,
) -> Vec<String> {
    let mmproj = companion(model, outputs, "mmproj");
    let (program, flags): (_, &[&str]) = match task {
        Task::Embedding => ("llama-server", &["--embedding"]),
        Task::Reranking => ("llama-server", &["--reranking"]),
        Task::Completion if mmproj.is_none() => ("llama-completion", &["-p", "Hello", "-n", "64"]),
        _ => ("llama-cli", &[]),
    };
    let mut words = vec![program.into(), "-m".into(), argument(model)];
    if let Some(mmproj) = mmproj {
        words.extend(["--mmproj".into(), argument(mmproj)]);
    }
    if let Some(memory) = model.run_memory {
        words.extend(["-c".into(), memory.context.to_string()]);
    }
    words.extend(flags.iter().map(|&flag| flag.into()));
    words
}

/// The companion of this `kind` that lies beside the model.
pub fn companion<'a>(model: &Output, outputs: &'a [Output], kind: &str) -> Option<&'a Output> {
    let mut of_kind = outputs.iter().filter(|output| output.companion == Some(kind));
    of_kind.find(|output| output.path.parent() == model.path.parent())
}

/// A path that starts with a hyphen would be taken for a flag.
pub fn as_argument(path: &Path) -> String {
    let text = path.display().to_string();
    if text.starts_with('-') { format!("./{text}") } else { text }
}

/// None if a word has a control character, which could not be pasted into a terminal.
pub fn shell_line(words: &[String]) -> Option<String> {
    let is_plain = words.iter().all(|word| !word.contains(char::is_control));
    shlex::try_join(words.iter().map(String::as_str)).ok().filter(|_| is_plain)
}
