//! Turns the bytes of model files into views of their tensors, and back.

pub mod checkpoint;
mod cursor;
mod fault;
pub mod ggml;
pub mod gguf;
mod non_model;
pub mod onnx;
pub mod protobuf;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::io::Source;
pub use fault::{Fault, Problem};
pub use non_model::{explain_lfs_pointer, explain_non_model};

pub enum Container {
    Gguf(gguf::Gguf),
    Ggml(ggml::Ggml),
    Onnx(Box<onnx::Onnx>),
    Checkpoint(Box<checkpoint::Checkpoint>),
}

impl Container {
    /// Detects the container from the file's content, never from its extension.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return checkpoint::open_folder(path).map(|model| Self::Checkpoint(model.into()));
        }
        let file = Arc::new(Source::open(path)?);
        if file.starts_with(gguf::MAGIC) {
            return gguf::read_with_shards(file).map(Self::Gguf);
        } else if let Some(magic) = ggml::magic_of(&file) {
            return ggml::Ggml::read(file, magic).map(Self::Ggml);
        } else if checkpoint::safetensors::looks_like_safetensors(&file)
            || checkpoint::pytorch::looks_like_pytorch(&file)
        {
            return checkpoint::open_file(file).map(|model| Self::Checkpoint(model.into()));
        } else if onnx::looks_like_onnx(&file) {
            return onnx::read(file).map(|model| Self::Onnx(model.into()));
        }
        Err(Error::input(
            path,
            explain_non_model(&file)
                .unwrap_or("it is not a GGUF, ONNX, safetensors or PyTorch model"),
        ))
    }

    /// The file or the folder that was opened.
    pub fn path(&self) -> &Path {
        match self {
            Self::Gguf(model) => &model.path,
            Self::Ggml(model) => model.path(),
            Self::Onnx(model) => model.file.path(),
            Self::Checkpoint(model) => &model.path,
        }
    }

    /// Fails if one of its files has changed since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.sources().iter().try_for_each(|source| source.check())
    }

    pub fn bytes(&self) -> u64 {
        let pipeline =
            if let Self::Checkpoint(model) = self { model.pipeline.as_ref() } else { None };
        let own: u64 = self.sources().iter().map(|source| source.len() as u64).sum();
        own + pipeline.map_or(0, |it| it.bytes)
    }

    /// The path that was opened, and every other file that holds its tensors.
    pub fn paths(&self) -> Vec<PathBuf> {
        let sources = self.sources();
        let others = sources.iter().map(|source| source.path()).filter(|&path| path != self.path());
        [self.path()].into_iter().chain(others).map(Into::into).collect()
    }

    /// The files that hold its tensors.
    pub fn sources(&self) -> Vec<Arc<Source>> {
        match self {
            Self::Gguf(model) => model.shards.clone(),
            Self::Ggml(model) => vec![model.file.clone()],
            Self::Onnx(model) => {
                [&model.file].into_iter().chain(&model.data_files).cloned().collect()
            }
            Self::Checkpoint(model) => {
                let later = model.pipeline.iter().flat_map(|it| &it.later_denoisers);
                let shards =
                    model.shards.iter().chain(later.flat_map(|denoiser| &denoiser.model.shards));
                shards.map(|it| it.file.clone()).collect()
            }
        }
    }
}
