//! Takes the paths of the user's machine out of configs and model cards. Trainers record where they
//! found a model, a tokenizer or a data set, and such a path often holds a user's or a project's name.

use std::cmp::Reverse;

use super::json::{Json, Object};
use crate::io::names::{looks_like_absolute_path, without_folders};
use crate::io::paths_in_text::without_paths;

/// Keys that end in these hold text for the model, in which `/*/` may be a token and is no path.
const TEXT_KEYS: [&str; 7] =
    ["_token", "_tokens", "_tokens_decoder", "_template", "prompt", "prompts", "stop_strings"];

/// What a path into a home folder contains.
const HOMES: [&str; 5] = ["/home/", "/Users/", "/root/", r":\Users\", ":/Users/"];

/// Leaves only the file's name of each absolute path. Tells whether there was any.
pub fn shorten_in_object(object: &mut Object) -> bool {
    let mut has_changed = false;
    for (key, value) in object {
        if !TEXT_KEYS.iter().any(|end| key.ends_with(end)) {
            has_changed |= shorten_in_json(value);
        }
    }
    has_changed
}

pub fn shorten_in_json(value: &mut Json) -> bool {
    match value {
        Json::String(text) if looks_like_absolute_path(text) => {
            *text = without_folders(text).into();
            true
        }
        Json::Array(items) => {
            let mut has_changed = false;
            for item in items {
                has_changed |= shorten_in_json(item);
            }
            has_changed
        }
        Json::Object(object) => shorten_in_object(object),
        _ => false,
    }
}

/// Shortens the paths in a model card's YAML front matter, where transformers' `Trainer` records
/// them, and any path into a home folder. Other paths are examples, such as `/path/to/model`.
pub fn shorten_in_card(card: &str) -> String {
    let front_matter =
        card.trim_start().strip_prefix("---").and_then(|rest| rest.split_once("\n---"));
    let front_matter = front_matter.map_or("", |(yaml, _)| yaml);
    // A value of YAML may have spaces in it.
    let values = front_matter.lines().map(|line| {
        let value = line.split_once(": ").map_or(line, |(_, value)| value);
        value.trim().trim_start_matches("- ").trim_matches(['"', '\''])
    });
    let in_homes = words_of(card).filter(|word| HOMES.iter().any(|home| word.contains(home)));
    let mut paths: Vec<_> = values.chain(words_of(front_matter)).chain(in_homes).collect();
    paths.retain(|path| looks_like_absolute_path(path));
    // The longest come first, since one path may start with another.
    paths.sort_by_key(|path| (Reverse(path.len()), *path));
    paths.dedup();

    // A path may also stand inside a value, as in PEFT's tag `base_model:adapter:PATH`.
    let mut card = match without_paths(front_matter) {
        Some(yaml) => card.replacen(front_matter, &yaml, 1),
        None => card.into(),
    };
    for path in paths {
        card = card.replace(path, without_folders(path));
    }
    card
}

fn words_of(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| letter.is_whitespace() || "\"'`,=()[]{}<>".contains(letter))
}
