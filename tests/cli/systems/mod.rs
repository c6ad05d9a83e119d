//! The file rules of Windows and macOS. requant keeps them on every system, so Linux tests them.

mod checkpoint;
mod folders;
#[cfg(target_os = "linux")]
mod handles;
mod paths;
#[cfg(target_os = "linux")]
mod refusals;

use std::fs;

use crate::gguf::fixtures::{folder_with_text, models};
use crate::support::scratch::Scratch;

const RESUMED_BEST: &str = "model.gguf out.gguf Q4_0 --effort best --calibration text.txt \
    --context 32 --chunks 2 --resume --backend cpu --threads 1";

/// A folder as [`RESUMED_BEST`] leaves it when it is killed before its rename, and the output.
fn killed_before_the_rename() -> (Scratch, Vec<u8>) {
    let scratch = folder_with_text(&models::sample());
    scratch.requant(RESUMED_BEST).succeeds();
    let output = scratch.read("out.gguf");
    fs::rename(scratch.path("out.gguf"), scratch.path(".out.gguf.partial")).unwrap();
    (scratch, output)
}

#[test]
fn effort_best_resumes_from_its_partial_file() {
    let (scratch, expected) = killed_before_the_rename();
    let report = scratch.requant(&format!("{RESUMED_BEST} --json")).succeeds().json();
    assert!(report["resumed_bytes"].as_u64().unwrap() > expected.len() as u64 * 9 / 10);
    assert!(scratch.read("out.gguf") == expected);
}
