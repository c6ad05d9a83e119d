//! Reads environment variables as Python's `huggingface_hub` does. An empty one counts as unset.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

pub fn text(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

pub fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

pub fn seconds(variable: &str, default: u32) -> Duration {
    let count = text(variable).and_then(|value| value.parse().ok());
    Duration::from_secs(count.unwrap_or(default).into())
}

/// A `~` that no shell has expanded means the home folder, as it does in Python.
pub fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}
