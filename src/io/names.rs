//! Edits the names of files, which need not be UTF-8.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap_lex::OsStrExt;

use super::hash_of;

/// On most file systems, in bytes.
const LONGEST_NAME: usize = 255;

pub fn replace(name: &OsStr, from: &str, to: &str) -> OsString {
    name.split(from).collect::<Vec<_>>().join(to.as_ref())
}

/// What comes before and after the last `separator`.
pub fn split_last<'a>(name: &'a OsStr, separator: &str) -> Option<(OsString, &'a OsStr)> {
    let parts: Vec<_> = name.split(separator).collect();
    let (last, before) = parts.split_last().filter(|(_, before)| !before.is_empty())?;
    Some((before.join(separator.as_ref()), last))
}

pub fn strip_suffix(name: &OsStr, suffix: &str) -> Option<OsString> {
    split_last(name, suffix).filter(|(_, rest)| rest.is_empty()).map(|(stem, _)| stem)
}

/// Whether Finder or Explorer leaves files of this name in the folders that it shows. macOS keeps a
/// file's extended attributes in `._<name>` where the file system has none.
pub fn is_file_manager_clutter(name: &OsStr) -> bool {
    let is_named = |clutter: &&str| name.eq_ignore_ascii_case(clutter);
    name.starts_with("._") || [".DS_Store", "Thumbs.db", "desktop.ini"].iter().any(is_named)
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// `.<name>.<suffix>`. Every run uses the same name, so leftovers of killed runs do not pile up.
pub(super) fn hidden_sibling(path: &Path, suffix: &str) -> PathBuf {
    let (own, mut name) = (path.file_name().unwrap_or_default(), OsString::from("."));
    if own.len() + suffix.len() + 2 <= LONGEST_NAME {
        name.push(own);
    } else {
        name.push(format!("{:016x}", hash_of(own)));
    }
    name.push(format!(".{suffix}"));
    folder_of(path).join(name)
}
