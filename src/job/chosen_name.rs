//! Keeps an output whose name requant chose from replacing the output of another model. That could
//! happen because two folders may both be called `model`, and because all GGUF files in one folder
//! have the same default output, `ggml-model-<TYPE>.gguf`.

use std::io;
use std::path::Path;

use crate::container::Container;
use crate::error::Error;
use crate::io::recorded_source;
use crate::report::{fingerprint, is_made_from};

/// Whether there is a model at `path` that was not made from `source`.
pub fn holds_another_model(path: &Path, source: &Container) -> bool {
    if let Some(recorded) = recorded_source(path) {
        return recorded != fingerprint(source);
    }
    // Only a file or a folder is opened, since opening a pipe would block.
    let can_be_model = path.is_file() || path.is_dir();
    can_be_model && Container::open(path).is_ok_and(|earlier| !is_made_from(&earlier, source))
}

/// No option names a companion, such as an mmproj, so the remedy for one differs.
pub fn refusal(path: &Path, is_companion: bool) -> Error {
    let remedy = if is_companion { "remove this file" } else { "name this one to replace it" };
    let problem = format!("it was made from another model; name another output, or {remedy}");
    Error::write(path)(io::Error::new(io::ErrorKind::AlreadyExists, problem))
}
