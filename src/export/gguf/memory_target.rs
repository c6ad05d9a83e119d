//! Turns a limit on the memory in which a model runs into a limit on its file.

use indicatif::HumanBytes;

use crate::container::gguf::Gguf;
use crate::error::terms::{TARGET_CONTEXT, TARGET_MEMORY, TARGET_SIZE};
use crate::error::{Error, Result};
use crate::loader::llama_cpp::RunMemory;
use crate::model::{Purpose, import};
use crate::recipe::RoomToRun;
use crate::recipe::gguf::Target;

const USUAL_CONTEXT: usize = 8192;

/// Takes all that llama.cpp needs besides this file's weights off the `target`.
pub fn reserve(
    target: &mut Target,
    file: &Gguf,
    room: RoomToRun,
    dropped_layers: &[usize],
    warnings: &mut Vec<String>,
) -> Result<RunMemory> {
    let unknown = |what: &str| format!("{TARGET_MEMORY} cannot size it: {what}; use {TARGET_SIZE}");
    let model = import::from_gguf(file)
        .map_err(|fault| fault.within(|what| unknown(&what)).in_file(&file.path))?;
    if model.purpose() != Purpose::Generating {
        return Err(Error::input(&file.path, unknown("it is an embedder or a reranker")));
    }
    let trained = model.hyperparameters.context;
    let context = room.context.unwrap_or(USUAL_CONTEXT.min(trained));
    if context > trained {
        warnings.push(format!(
            "{TARGET_CONTEXT} is longer than the {trained} tokens that the model was trained for"
        ));
    }

    let memory = RunMemory::of(&model, context, dropped_layers);
    let mut description = format!(
        "llama.cpp needs {} beside the model's file for a {TARGET_CONTEXT} of {context}",
        HumanBytes(memory.bytes())
    );
    if room.companion_bytes > 0 {
        description += &format!(", and {} for its other files", HumanBytes(room.companion_bytes));
    }
    target.reserve(memory.bytes() + room.companion_bytes, description)?;
    Ok(memory)
}
