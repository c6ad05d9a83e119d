//! How a failure ends the program: a line on standard error, for `--json` a JSON error, and a status.

use requant::ErrorKind;
use serde_json::json;

use super::arguments::FIRST_SCREEN;
use super::failure::Failure;
use super::terminal::{note, print_json};

/// Tells the user, and returns the exit status.
pub fn report(failure: &Failure, as_json: bool) -> i32 {
    match failure {
        Failure::Arguments(error) => _ = error.print(),
        Failure::NoArguments => FIRST_SCREEN.lines().for_each(note),
        _ => note(format_args!("requant: {failure}")),
    }
    for partial in requant::kept_progress() {
        note(format_args!(
            "its progress is kept in {}; run the same command again to go on from there",
            partial.display()
        ));
    }
    if as_json {
        // If this write fails too, standard error already has the message.
        let _ = print_json(&json!({ "error": failure.describe() }));
    }
    match failure.kind() {
        ErrorKind::Usage => 2,
        // What a shell reports for a program that Ctrl-C killed.
        ErrorKind::Interrupted => 130,
        _ => 1,
    }
}
