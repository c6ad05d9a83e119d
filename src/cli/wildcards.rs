//! Expands `*` and `?` in a list of paths, which cmd and PowerShell leave to the program.

use std::path::{Path, PathBuf};

use glob::MatchOptions;

/// As in a Unix shell, a pattern that matches nothing stays, and is later reported as missing.
pub fn expand(paths: &[PathBuf]) -> Vec<PathBuf> {
    let mut expanded = Vec::new();
    for path in paths {
        match matches_of(path) {
            Some(matches) if !matches.is_empty() => expanded.extend(matches),
            _ => expanded.push(path.clone()),
        }
    }
    expanded
}

fn matches_of(path: &Path) -> Option<Vec<PathBuf>> {
    let pattern = path.to_str()?;
    if !pattern.contains(['*', '?']) || path.symlink_metadata().is_ok() {
        return None;
    }
    let options = MatchOptions {
        case_sensitive: !cfg!(windows),
        require_literal_separator: true,
        // Leaves out partial outputs, and the `._model.gguf` that macOS puts beside a model.
        require_literal_leading_dot: true,
    };
    // On Windows a bracket is an ordinary character.
    let matches = glob::glob_with(&pattern.replace('[', "[[]"), options).ok()?;
    matches.collect::<Result<_, _>>().ok()
}
