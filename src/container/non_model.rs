//! Explains files that are often mistaken for a model.

use super::{ggml, gguf};

/// What the file is instead of a model, if that can be told from its first bytes.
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
