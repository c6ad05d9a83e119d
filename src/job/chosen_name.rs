//! Keeps a name that requant chose from replacing another model's output. Two folders may both be
//! called `model`, and every GGUF file in one folder has the default `ggml-model-<TYPE>.gguf`.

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
    // Opening a pipe would block.
    let can_be_model = path.is_file() || path.is_dir();
    can_be_model && Container::open(path).is_ok_and(|earlier| !is_made_from(&earlier, source))
}

pub fn refusal(path: &Path) -> Error {
    let problem =
        "it was made from another model; name another output, or name this one to replace it";
    Error::write(path)(io::Error::new(io::ErrorKind::AlreadyExists, problem))
}
