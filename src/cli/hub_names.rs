//! `hf:` names in arguments, and in messages that would otherwise show a path in the cache.

use std::path::{MAIN_SEPARATOR, Path};
use std::sync::{Mutex, PoisonError};

use percent_encoding::percent_decode_str;
use requant::Error;

pub const HUB_PREFIX: &str = "hf:";

const PAGE_HOSTS: [&str; 4] = ["huggingface.co", "www.huggingface.co", "hf.co", "hf-mirror.com"];

/// A snapshot that the user has named with `hf:`.
struct SnapshotAlias {
    snapshot: String,
    /// `hf:owner/name`.
    repository: String,
    /// What follows the snapshot in the path that was named.
    inside: String,
    typed: String,
}

static ALIASES: Mutex<Vec<SnapshotAlias>> = Mutex::new(Vec::new());

/// The name on the hub, if the argument is one. A path that exists wins, whatever it looks like.
pub fn name_in(argument: &Path) -> Result<Option<&str>, Error> {
    let Some(text) = argument.to_str().filter(|_| argument.symlink_metadata().is_err()) else {
        return Ok(None);
    };
    let name = text.strip_prefix(HUB_PREFIX);
    match name_of_page(name.unwrap_or(text)) {
        Some(meant) => Err(Error::Usage(format!(
            "{text} is the address of a page; to download from it, write {HUB_PREFIX}{meant}"
        ))),
        None => Ok(name),
    }
}

/// Takes `owner/name` or `hf:owner/name`, with only the characters that the hub allows.
pub fn parse_repository(text: &str) -> Result<String, &'static str> {
    let id = text.strip_prefix(HUB_PREFIX).unwrap_or(text);
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    let is_word =
        |word: &str| word.starts_with(char::is_alphanumeric) && word.chars().all(is_allowed);
    match id.split_once('/') {
        Some((owner, name)) if is_word(owner) && is_word(name) => Ok(id.into()),
        _ => Err("expected a repository such as HuggingFaceTB/SmolLM2-135M"),
    }
}

/// Whether a path, or a name on the hub before its `@revision`, ends in `.gguf`.
pub fn names_gguf(argument: &Path) -> bool {
    let text = argument.to_string_lossy().to_lowercase();
    text.ends_with(".gguf") || (text.starts_with(HUB_PREFIX) && text.contains(".gguf@"))
}

/// `https://huggingface.co/owner/name/blob/v2/file` is `owner/name/file@v2`.
fn name_of_page(address: &str) -> Option<String> {
    let address = address.split(['?', '#']).next()?;
    let address = address.split_once("://").map_or(address, |(_, rest)| rest);
    let parts = address.split('/').filter(|part| !part.is_empty());
    let parts: Vec<_> = parts.map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
    let [host, owner, name, rest @ ..] = &parts[..] else { return None };
    if !PAGE_HOSTS.contains(&&**host) {
        return None;
    }
    let mut meant = format!("{owner}/{name}");
    if let [view, revision, path @ ..] = rest
        && ["blob", "resolve", "tree", "raw"].contains(&&**view)
    {
        for part in path {
            meant += &format!("/{part}");
        }
        if revision != "main" {
            meant += &format!("@{revision}");
        }
    }
    Some(meant)
}

/// Has messages say `typed`, an `hf:` name, in place of `path`.
pub fn remember(typed: &Path, path: &Path) {
    let typed = typed.display().to_string();
    let place = typed.split('@').next().unwrap_or_default();
    let parts: Vec<_> = place.trim_end_matches('/').split('/').collect();
    let Some((repository, inside)) = parts.split_at_checked(2) else { return };
    let Some(snapshot) = path.ancestors().nth(inside.len()) else { return };
    let alias = SnapshotAlias {
        snapshot: snapshot.display().to_string(),
        repository: repository.join("/"),
        inside: inside.iter().map(|part| format!("{MAIN_SEPARATOR}{part}")).collect(),
        typed: typed.clone(),
    };
    ALIASES.lock().unwrap_or_else(PoisonError::into_inner).push(alias);
}

/// Spells each path in a remembered snapshot as its `hf:` name.
pub fn as_typed(text: &str) -> String {
    let continues_path = |letter: char| letter.is_alphanumeric() || "/\\._-".contains(letter);
    let mut text = text.to_owned();
    for alias in ALIASES.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        let mut pieces = text.split(&alias.snapshot);
        let mut spelt = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            match piece.strip_prefix(&alias.inside).filter(|rest| !rest.starts_with(continues_path))
            {
                Some(rest) => spelt += &format!("{}{rest}", alias.typed),
                None => spelt += &format!("{}{piece}", alias.repository),
            }
        }
        text = spelt;
    }
    text
}
