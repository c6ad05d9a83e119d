//! Turns the bytes of model files into views of their tensors, and back.

pub mod checkpoint;
mod cursor;
pub mod ggml;
pub mod gguf;
pub mod onnx;
pub mod protobuf;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::io::Source;

/// What is wrong with a file, worded to follow its path: "it is not a GGUF file".
pub type Problem = String;

/// A problem, and the tensor that it concerns, if any.
#[derive(Debug)]
pub struct Fault {
    problem: Problem,
    tensor: Option<String>,
}

impl Fault {
    /// Gives "tensor '`name`' `clause`".
    pub fn of_tensor(name: &str, clause: impl Display) -> Self {
        Self::naming(name, format!("tensor '{name}' {clause}"))
    }

    /// For a `problem` whose text already names the tensor.
    pub fn naming(tensor: &str, problem: Problem) -> Self {
        Self { problem, tensor: Some(tensor.into()) }
    }

    /// Puts the problem into a longer sentence.
    pub fn within(self, sentence: impl FnOnce(Problem) -> Problem) -> Self {
        Self { problem: sentence(self.problem), ..self }
    }

    pub fn in_file(self, path: &Path) -> Error {
        Error::Input { path: path.into(), problem: self.problem, tensor: self.tensor }
    }
}

impl<Text: Into<Problem>> From<Text> for Fault {
    fn from(problem: Text) -> Self {
        Self { problem: problem.into(), tensor: None }
    }
}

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
            return checkpoint::Checkpoint::open_folder(path)
                .map(|model| Self::Checkpoint(model.into()));
        }
        let file = Arc::new(Source::open(path)?);
        if file.starts_with(gguf::MAGIC) {
            return gguf::Gguf::read_with_shards(file).map(Self::Gguf);
        } else if let Some(magic) = ggml::magic_of(&file) {
            return ggml::Ggml::read(file, magic).map(Self::Ggml);
        } else if checkpoint::safetensors::looks_like_safetensors(&file) {
            return checkpoint::Checkpoint::open_file(file)
                .map(|model| Self::Checkpoint(model.into()));
        } else if onnx::looks_like_onnx(&file) {
            return onnx::Onnx::read(file).map(|model| Self::Onnx(model.into()));
        }
        Err(Error::input(
            path,
            explain_non_model(&file).unwrap_or("it is not a GGUF, ONNX or safetensors model"),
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
                let shards = model.shards.iter().chain(later.flat_map(|it| &it.1.shards));
                shards.map(|it| it.file.clone()).collect()
            }
        }
    }
}

/// Explains files that are often mistaken for a model, such as a Git LFS pointer.
pub fn explain_non_model(bytes: &[u8]) -> Option<&'static str> {
    let starts_with = |starts: &[&[u8]]| starts.iter().any(|start| bytes.starts_with(start));
    if bytes.is_empty() {
        Some("the file is empty")
    } else if gguf::MAGIC.starts_with(bytes) {
        Some("the file is truncated; download it again")
    } else if ggml::magic_of(bytes).is_some() {
        Some("it is a ggml model from before GGUF")
    } else if starts_with(&[b"<!DOCTYPE", b"<!doctype", b"<html"]) {
        Some("it is a web page; download the raw file instead")
    } else {
        explain_lfs_pointer(bytes)
    }
}

/// A clone without Git LFS has these in the place of its large files.
pub fn explain_lfs_pointer(bytes: &[u8]) -> Option<&'static str> {
    let is_pointer = bytes.starts_with(b"version https://git-lfs");
    is_pointer.then_some("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
}
