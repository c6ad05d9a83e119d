//! How the words of a command line are read.

use std::fs;

use super::cases::DIGESTS;
use super::fixtures::{folder_with, models};
use crate::support::run::WRONG_USAGE;
use crate::support::scratch::Scratch;

/// Checks that the arguments make `output` the ordinary model in Q4_K_M.
#[track_caller]
fn assert_writes(scratch: &Scratch, arguments: &str, output: &str) {
    let run = scratch.requant(arguments);
    run.succeeds();
    assert!(DIGESTS.matches("ordinary/Plain/Q4_K_M", &scratch.read(output)), "{run}");
    fs::remove_file(scratch.path(output)).unwrap();
}

#[test]
fn options_may_stand_anywhere() {
    let scratch = folder_with(&models::ordinary());
    for arguments in [
        "--backend cpu model.gguf out.gguf Q4_K_M",
        "model.gguf --backend cpu out.gguf Q4_K_M",
        "model.gguf out.gguf --backend=cpu Q4_K_M",
        "model.gguf out.gguf Q4_K_M --backend cpu 2",
    ] {
        assert_writes(&scratch, arguments, "out.gguf");
    }
}

#[test]
fn a_type_may_be_in_any_case_an_alias_or_a_number() {
    let scratch = folder_with(&models::ordinary());
    for spelling in ["q4_k_m", "Q4_K", "15"] {
        assert_writes(
            &scratch,
            &format!("model.gguf out.gguf {spelling} --backend cpu"),
            "out.gguf",
        );
    }
}

#[test]
fn the_default_output_lies_beside_the_input() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("models")).unwrap();
    models::ordinary().write(&scratch.path("models/model.gguf"));
    for words in ["Q4_K_M", "q4_k_m 2"] {
        let arguments = format!("models/model.gguf {words} --backend cpu");
        assert_writes(&scratch, &arguments, "models/ggml-model-Q4_K_M.gguf");
    }
}

#[test]
fn a_folder_receives_a_file_named_for_the_model_and_the_type() {
    let scratch = folder_with(&models::ordinary());
    fs::create_dir(scratch.path("old")).unwrap();
    assert_writes(&scratch, "model.gguf old Q4_K_M --backend cpu", "old/model-Q4_K_M.gguf");
    assert_writes(&scratch, "model.gguf new/ Q4_K_M --backend cpu", "new/model-Q4_K_M.gguf");
}

#[test]
fn a_model_is_known_by_its_content_even_when_named_like_a_command() {
    let scratch = Scratch::new();
    models::ordinary().write(&scratch.path("bench"));
    assert_writes(&scratch, "./bench out.gguf Q4_K_M --backend cpu", "out.gguf");
}

#[test]
fn wrong_usage_has_its_own_exit_code() {
    let scratch = folder_with(&models::ordinary());
    for arguments in [
        "",
        "model.gguf",
        "model.gguf out.gguf",
        "model.gguf out.gguf Q4_0 many",
        "model.gguf out.gguf Q4_0 2 extra",
        "model.gguf out.gguf Q4_0 --backend abacus",
        "model.gguf out.gguf Q4_0 --no-such-option",
        "model.gguf out.gguf Q4_0 --imatrix",
    ] {
        let run = scratch.leaves_no_trace("out.gguf", || scratch.requant(arguments));
        run.exits_with(WRONG_USAGE);
    }
}

#[test]
fn a_wrong_type_gets_the_nearest_name() {
    let scratch = folder_with(&models::ordinary());
    for (wrong, nearest) in [("Q4_KM", "Q4_K_M"), ("q80", "Q8_0"), ("IQ4XS", "IQ4_XS")] {
        let run = scratch.requant(&format!("model.gguf out.gguf {wrong}"));
        run.exits_with(WRONG_USAGE).says(nearest);
    }
}
