//! The name of a repository, and of a revision in it.

use std::io;
use std::path::Path;

use crate::error::{Error, Result};

pub struct Repository {
    /// `owner/name`.
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// What stands for a path in messages.
    label: String,
}

impl Repository {
    /// Both parts become paths in the cache and in URLs, so they are held to the hub's own rules.
    pub fn parse(text: &str) -> Result<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let is_word = |word: &str| {
            let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
            is_safe_path(word) && word.chars().all(is_allowed)
        };
        let is_id = id.split('/').count() == 2 && id.split('/').all(is_word) && !id.contains("--");
        if !is_id || !is_safe_path(revision) {
            return Err(Error::Usage(format!(
                "'{text}' is not the name of a repository; expected owner/name or \
                 owner/name@revision"
            )));
        }
        Ok(Self { id: id.into(), revision: revision.into(), label: format!("hf:{text}") })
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
    let is_odd = |it: char| it.is_control() || matches!(it, '\\' | ':');
    path.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.contains(is_odd))
}
