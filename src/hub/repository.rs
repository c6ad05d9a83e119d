//! The name of a repository, and of a revision and a path in it.

use std::io;
use std::path::Path;

use crate::error::{Error, Result};

pub struct Repository {
    /// `owner/name`.
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// A file or a folder in it. Empty for all of it.
    pub path: String,
    /// The name as it was typed, which stands for a path in messages.
    pub label: String,
}

impl Repository {
    /// All parts become paths in the cache and in URLs, so they are held to the hub's own rules.
    pub fn parse(text: &str) -> Result<Self> {
        let (place, revision) = text.split_once('@').unwrap_or((text, "main"));
        let mut parts = place.trim_end_matches('/').splitn(3, '/');
        let [owner, name, path] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        let is_word = |word: &str| {
            let is_allowed =
                |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
            is_safe_path(word) && word.chars().all(is_allowed) && !word.contains("--")
        };
        let is_path = path.is_empty() || is_safe_path(path);
        let ends_in_file = revision.ends_with(".gguf") || revision.ends_with(".onnx");
        if !is_word(owner) || !is_word(name) || !is_path || !is_safe_path(revision) || ends_in_file
        {
            return Err(Error::Usage(format!(
                "'{text}' is not a name on the hub; expected owner/name or owner/name/path/file, \
                 with any @revision at the end"
            )));
        }
        Ok(Self {
            id: format!("{owner}/{name}"),
            revision: revision.into(),
            path: path.into(),
            label: format!("hf:{text}"),
        })
    }

    pub fn unreadable(&self, cause: impl Into<String>) -> Error {
        Error::read(Path::new(&self.label))(io::Error::other(cause.into()))
    }

    pub fn unsuitable(&self, problem: impl ToString) -> Error {
        Error::input(Path::new(&self.label), problem)
    }
}

/// Whether `path` stays inside any folder that it is joined to, on every system, and is not hidden.
pub fn is_safe_path(path: &str) -> bool {
    let is_odd = |letter: char| letter.is_control() || matches!(letter, '\\' | ':');
    path.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.contains(is_odd))
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}
