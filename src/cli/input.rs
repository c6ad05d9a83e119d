//! Opens the model that an argument names: a path, or `hf:owner/name`.

use std::io;
use std::path::Path;

use requant::{Error, Model};

use super::arguments::Common;
use super::progress;

const HUB_PREFIX: &str = "hf:";

pub fn open(input: &Path, common: &Common) -> Result<Model, Error> {
    // A path that exists wins, whatever it looks like.
    let Some(text) = input.to_str().filter(|_| input.symlink_metadata().is_err()) else {
        return Model::open(input);
    };
    let Some(repository) = text.strip_prefix(HUB_PREFIX) else {
        return Model::open(input).map_err(|error| with_hint(error, text));
    };
    let folder = requant::download(repository, progress::listener(common));
    progress::hide();
    Model::open(folder?)
}

fn with_hint(mut error: Error, input: &str) -> Error {
    if let Error::Read { cause, .. } = &mut error
        && cause.kind() == io::ErrorKind::NotFound
        && resembles_a_repository(input)
    {
        let hint = format!("{cause}; to download it from Hugging Face, write {HUB_PREFIX}{input}");
        *cause = io::Error::new(cause.kind(), hint);
    }
    error
}

fn resembles_a_repository(input: &str) -> bool {
    let id = input.split_once('@').map_or(input, |(id, _)| id);
    let is_word = |word: &str| word.starts_with(|it: char| it.is_ascii_alphanumeric());
    let is_file = [".gguf", ".onnx", ".safetensors", ".bin"].iter().any(|it| id.ends_with(it));
    id.split('/').count() == 2 && id.split('/').all(is_word) && !is_file
}
