//! Folders that Finder and Explorer have been in, or whose file system ignores case.

use std::fs;

use serde_json::json;

use super::checkpoint::{JOB, folder_with_checkpoint, listed_files};
use crate::support::run::FAILED_JOB;

const CLUTTER: [&str; 5] =
    [".DS_Store", "._model.safetensors", "Thumbs.db", "Desktop.ini", "more_tokenizer/desktop.ini"];

#[test]
fn what_a_file_manager_leaves_in_an_output_does_not_protect_it() {
    let scratch = folder_with_checkpoint();
    scratch.requant(JOB).succeeds();
    for flags in ["", "--resume"] {
        for name in CLUTTER {
            scratch.write(&format!("out/{name}"), "icon positions");
        }
        scratch.requant(&format!("{JOB} {flags}")).succeeds();
    }
    scratch.write("out/Thumbs.db.txt", "the user's own");
    scratch.requant(JOB).exits_with(FAILED_JOB).says("it holds Thumbs.db.txt");
}

#[test]
fn what_a_file_manager_leaves_in_an_input_is_not_copied() {
    let scratch = folder_with_checkpoint();
    for name in CLUTTER {
        scratch.write(&format!("in/{name}"), "icon positions");
    }
    scratch.requant(JOB).succeeds();
    // The separator is the same on Windows.
    let expected = json!(["config.json", "model.safetensors", "more_tokenizer/vocab.txt"]);
    assert_eq!(listed_files(&scratch), expected);
}

#[test]
fn a_side_file_whose_name_has_changed_case_survives_a_resume() {
    let scratch = folder_with_checkpoint();
    let job = format!("{JOB} --resume");
    scratch.requant(&job).succeeds();
    fs::rename(
        scratch.path("in/more_tokenizer/vocab.txt"),
        scratch.path("in/more_tokenizer/moving"),
    )
    .unwrap();
    fs::rename(
        scratch.path("in/more_tokenizer/moving"),
        scratch.path("in/more_tokenizer/VOCAB.txt"),
    )
    .unwrap();
    for _ in 0..2 {
        scratch.requant(&job).succeeds();
        assert_eq!(scratch.read("out/more_tokenizer/VOCAB.txt"), b"notes");
    }
}
