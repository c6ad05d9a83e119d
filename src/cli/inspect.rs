//! `requant inspect`.

use std::path::Path;

use indicatif::{HumanBytes, HumanCount};
use requant::{StoredTensor, TypeTotal};

use super::Failure;
use super::arguments::Common;
use super::input::InputArgument;
use super::terminal::Column::{Left, Right};
use super::terminal::{dimensions, print_json, print_lines, table};

/// Metadata values are cut to this many characters, or a chat template would fill the screen.
const LONGEST_VALUE: usize = 100;

pub fn run(path: &Path, common: &Common) -> Result<(), Failure> {
    let contents =
        InputArgument::find(path, common)?.look(None, |model| Ok(model.inspect()))?.value;
    if common.json {
        return print_json(&contents);
    }
    let entry = |(key, value): (&str, String)| match value.char_indices().nth(LONGEST_VALUE) {
        Some((end, _)) if !common.verbose => [key.into(), format!("{}…", &value[..end])],
        _ => [key.into(), value],
    };
    let tensor = |StoredTensor { name, shape, type_name, bytes, .. }| {
        [name, dimensions(&shape), type_name, HumanBytes(bytes).to_string()]
    };
    let total = |TypeTotal { type_name, tensors, weights, bytes, .. }| {
        let share = format!("{:.1}%", 100.0 * bytes as f64 / contents.bytes as f64);
        let weights = HumanCount(weights).to_string();
        let bytes = HumanBytes(bytes).to_string();
        [type_name, tensors.to_string(), weights, bytes, share]
    };
    let summary = format!(
        "{}: {}, {}, {:.2} bits per weight",
        path.display(),
        contents.container,
        HumanBytes(contents.bytes),
        contents.bits_per_weight
    );
    let sections = [
        table([Left("key"), Left("value")], contents.metadata().map(entry)),
        table(
            [Left("tensor"), Left("shape"), Left("type"), Right("size")],
            contents.tensors.into_iter().map(tensor),
        ),
        table(
            [Left("type"), Right("tensors"), Right("weights"), Right("size"), Right("share")],
            contents.types.into_iter().map(total),
        ),
        vec![summary],
    ];
    print_lines(&sections.join(&String::new()))
}
