//! Warnings about the chosen formats, where they differ from what a user may expect.

use std::collections::BTreeMap;

use crate::container::gguf::{Gguf, MAGIC};
use crate::recipe::Reason;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::{GgufChoice, names_of};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Fallback {
    columns: usize,
    block_len: usize,
    used: String,
    wanted: String,
}

pub fn of_choices(model: &Gguf, choices: &[GgufChoice], file_type: FileType) -> Vec<String> {
    let mut fallbacks = BTreeMap::<_, usize>::new();
    for choice in choices {
        if let Reason::Fallback { columns, wanted, .. } = choice.reason {
            let block_len = wanted.geometry().block_len;
            let fallback = Fallback {
                columns,
                block_len,
                used: choice.to.to_string(),
                wanted: wanted.to_string(),
            };
            *fallbacks.entry(fallback).or_default() += 1;
        }
    }
    let mut warnings = Vec::new();
    for (Fallback { columns, block_len, used, wanted }, count) in fallbacks {
        let tensors_use = if count == 1 { "tensor uses" } else { "tensors use" };
        warnings.push(format!(
            "rows of {columns} weights do not divide into blocks of {block_len}, so {count} {tensors_use} {used} instead of {wanted}"
        ));
    }
    if let Some(names) = names_of(choices, |choice| choice.requantizes()) {
        warnings.push(format!(
            "{names} were quantized before; that loss stays, and any new loss adds to it"
        ));
    }
    let is_gguf_already = model.shards[0].starts_with(MAGIC);
    let changes_nothing = !choices.iter().any(GgufChoice::is_conversion);
    if is_gguf_already && changes_nothing && file_type != FileType::COPY {
        warnings
            .push("every tensor already has the format that it would get, and is copied".into());
    }
    warnings
}
