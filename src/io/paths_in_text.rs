//! Finds the absolute paths in free text, such as a doc string or a tag, and leaves their file names.

use super::names::is_home;

/// PyTorch names nodes like `/encoder/layer.0/Add`. So a Unix path counts as one only if it starts
/// in one of these folders, or ends in a file's extension.
const ROOTS: &[&str] = &[
    "home",
    "Users",
    "root",
    "tmp",
    "var",
    "private",
    "mnt",
    "media",
    "Volumes",
    "opt",
    "usr",
    "srv",
    "data",
    "scratch",
    "work",
    "workspace",
    "content",
    "kaggle",
    "app",
    "nfs",
];

/// None if the text holds no path.
pub fn without_paths(text: &str) -> Option<String> {
    let mut cleaned = String::new();
    let mut copied = 0;
    let mut scanned = 0;
    for (separator, _) in text.match_indices(['/', '\\']) {
        if separator < scanned {
            continue;
        }
        let Some(start) = path_start(text, separator).filter(|&start| start >= scanned) else {
            continue;
        };
        let is_unix = start == separator && text[start..].starts_with('/');
        scanned = separator + path_len(&text[separator..], is_unix);
        let parts: Vec<_> =
            text[separator..scanned].split(['/', '\\']).filter(|part| !part.is_empty()).collect();
        let [first, .., last] = parts[..] else { continue };
        // `A:\n\n` in a prompt is no drive, and `\\s+\\w.x` in a regular expression no server.
        let has_drive = start < separator && !first.starts_with(['n', 'r', 't']);
        let is_name = |next: char| next.is_alphanumeric() || " ._-$~@".contains(next);
        let names_file = first.chars().all(is_name) && has_extension(last);
        if has_drive || names_file || ROOTS.contains(&first) {
            cleaned.push_str(&text[copied..start]);
            cleaned.push_str(if is_home(&parts) { "~" } else { last });
            copied = scanned;
        }
    }
    (copied > 0).then(|| cleaned + &text[copied..])
}

/// Where the path begins whose first separator this is: there, or at a drive letter before it.
fn path_start(text: &str, separator: usize) -> Option<usize> {
    let starts_word = |start: usize| {
        let before = text[..start].chars().next_back();
        before.is_none_or(|before| before.is_whitespace() || "\"'`([{<=,;:".contains(before))
    };
    let (before, after) = text.split_at(separator);
    match (before.as_bytes(), after.as_bytes()) {
        ([.., letter, b':'], _) if letter.is_ascii_alphabetic() && starts_word(separator - 2) => {
            Some(separator - 2)
        }
        // The slashes after a URL's scheme.
        (_, [b'/', b'/', ..]) => None,
        (_, [b'/', ..]) if before.ends_with(':') || before.ends_with("file://") => Some(separator),
        (_, [b'/', ..] | [b'\\', b'\\', ..]) if starts_word(separator) => Some(separator),
        _ => None,
    }
}

/// A folder's name may have spaces, so a path goes on if one of the next words has a separator inside.
fn path_len(text: &str, is_unix: bool) -> usize {
    const MOST_WORDS_IN_A_NAME: usize = 4;
    let ends_path = |next: char| {
        next.is_control() || "\"'`()[]{}<>,;:|*?".contains(next) || (is_unix && next == '\\')
    };
    let mut len = 0;
    let mut word_start = 0;
    let mut words_since = 0;
    loop {
        let rest = &text[word_start..];
        let word = &rest[..rest.find(|next| next == ' ' || ends_path(next)).unwrap_or(rest.len())];
        let word_end = word_start + word.len();
        if word_start > 0 && word.starts_with(['/', '\\']) {
            return len;
        }
        if word.contains(['/', '\\']) {
            len = word_end;
            words_since = 0;
        }
        words_since += 1;
        let goes_on = text[word_end..].starts_with(' ') && !has_extension(word);
        if !goes_on || words_since == MOST_WORDS_IN_A_NAME {
            return len;
        }
        word_start = word_end + 1;
    }
}

fn has_extension(name: &str) -> bool {
    // A sentence may end with the name.
    name.trim_end_matches('.').rsplit_once('.').is_some_and(|(stem, extension)| {
        !stem.is_empty()
            && extension.starts_with(|first: char| first.is_ascii_lowercase())
            && extension.chars().all(|next| next.is_ascii_lowercase() || next.is_ascii_digit())
    })
}
