//! A file that a job will write.

use std::path::{Path, PathBuf};

/// A file whose size and layout are known. Bytes that no literal or task fills are zero.
pub struct OutputFile {
    pub path: PathBuf,
    pub len: u64,
    /// Bytes known at planning time, such as headers, each with its offset.
    pub literals: Vec<(u64, Vec<u8>)>,
    /// Limits the mode to 0640.
    #[cfg_attr(not(unix), expect(dead_code, reason = "only Unix has modes"))]
    pub is_private: bool,
    /// What it may overwrite. None for a model, which may overwrite any file.
    pub kind: Option<OutputKind>,
    /// A fingerprint of the model that it is made from, which the manifest of its folder keeps.
    pub source: Option<u64>,
}

/// An output, such as an imatrix, that may overwrite only a file of the same kind. If a user
/// forgets its name on a command line, the next argument, often a model, is taken for it.
#[derive(Clone, Copy)]
pub struct OutputKind {
    /// For messages, with its article: "an HTML page".
    pub name: &'static str,
    pub is_text: bool,
    pub recognizes: fn(&Path) -> bool,
}

impl OutputFile {
    pub fn new(path: impl Into<PathBuf>, len: u64, header: Vec<u8>) -> Self {
        Self {
            path: path.into(),
            len,
            literals: vec![(0, header)],
            is_private: false,
            kind: None,
            source: None,
        }
    }

    pub fn holding(path: impl Into<PathBuf>, bytes: Vec<u8>) -> Self {
        Self::new(path, bytes.len() as u64, bytes)
    }

    pub fn of_kind(self, kind: OutputKind) -> Self {
        Self { kind: Some(kind), ..self }
    }
}
