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
    let own = path.file_name().unwrap_or_default();
    let mut name = OsString::from(".");
    if own.len() + suffix.len() + 2 <= LONGEST_NAME {
        name.push(own);
    } else {
        name.push(format!("{:016x}", hash_of(own)));
    }
    name.push(format!(".{suffix}"));
    folder_of(path).join(name)
}

/// With `/` as the separator on every system, since folders are copied between them. Bytes that are
/// not UTF-8 become U+FFFD, since JSON cannot hold them.
pub fn portable(name: &Path) -> String {
    let parts: Vec<_> = name.iter().map(|part| part.to_string_lossy()).collect();
    parts.join("/")
}

/// On any system, since a file may have been made on another.
fn is_absolute(path: &[u8]) -> bool {
    match path {
        [b'/', ..] | [b'~', b'/' | b'\\', ..] | [b'\\', b'\\', ..] => true,
        [drive, b':', b'/' | b'\\', ..] => drive.is_ascii_alphabetic(),
        _ => false,
    }
}

/// For a text that need not be a path. It has to be one line, and to name a folder and something in it.
pub fn looks_like_absolute_path(text: &str) -> bool {
    let mut names = text.split(['/', '\\']).filter(|name| name.contains(char::is_alphanumeric));
    is_absolute(text.as_bytes()) && !text.contains('\n') && names.nth(1).is_some()
}

/// How an output stores a path: an absolute one as its last name alone, and any other as it is.
pub fn stored_path(path: &[u8]) -> &[u8] {
    let mut names = path.rsplit(|byte| b"/\\".contains(byte));
    if is_absolute(path) { names.find(|name| !name.is_empty()).unwrap_or_default() } else { path }
}

/// Whether these parts of a path, without any drive, lead to a home folder. Its name is the user's.
pub fn is_home(parts: &[&str]) -> bool {
    matches!(parts, ["home" | "Users", _])
}

/// [`stored_path`] for text.
pub fn without_folders(path: &str) -> &str {
    let parts = path.split(['/', '\\']).filter(|part| !part.is_empty() && !part.ends_with(':'));
    if is_absolute(path.as_bytes()) && is_home(&Vec::from_iter(parts)) {
        return "~";
    }
    // Cutting at ASCII leaves UTF-8 whole.
    str::from_utf8(stored_path(path.as_bytes())).unwrap_or_default()
}
