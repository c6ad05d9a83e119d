//! Paths as users of Windows write them.

use std::fs;

use crate::gguf::fixtures::{folder_with, models};
use crate::support::run::{FAILED_JOB, items};

#[test]
fn batch_expands_the_wildcards_that_a_shell_did_not() {
    let scratch = folder_with(&models::ordinary());
    fs::create_dir(scratch.path("[old]")).unwrap();
    for name in ["a.gguf", "b.gguf", "._a.gguf", "a.txt"] {
        scratch.write(&format!("[old]/{name}"), scratch.read("model.gguf"));
    }
    let run = scratch.requant_on_cpu("batch Q8_0 out [old]/*.gguf mode?.gguf --json");
    assert_eq!(items(&run.succeeds().json()["jobs"]).len(), 3);
    for name in ["a", "b", "model"] {
        assert!(scratch.path(&format!("out/{name}-Q8_0.gguf")).exists(), "{run}");
    }
    scratch.requant_on_cpu("batch Q8_0 out *.onnx").exits_with(FAILED_JOB).says("*.onnx");
}

#[cfg(windows)]
#[test]
fn nul_swallows_the_output() {
    let scratch = folder_with(&models::ordinary());
    let names = scratch.names();
    for output in ["NUL", "nul", r"\\.\NUL"] {
        let run = scratch.requant_on_cpu(&format!("model.gguf {output} Q8_0"));
        assert_eq!(run.succeeds().stdout, "");
        assert_eq!(scratch.names(), names);
    }
}

#[cfg(windows)]
#[test]
fn a_name_with_a_colon_is_refused() {
    let scratch = folder_with(&models::ordinary());
    let run = scratch.requant_on_cpu("model.gguf llama:8b.gguf Q8_0");
    run.exits_with(FAILED_JOB).says("cannot have a colon");
}

#[cfg(windows)]
#[test]
fn the_main_thread_has_as_much_stack_as_on_unix() {
    // e_lfanew leads to the PE signature, and SizeOfStackReserve is 96 bytes past that.
    let program = fs::read(crate::support::run::REQUANT).unwrap();
    let number_at = |at: usize| u32::from_le_bytes(program[at..at + 4].try_into().unwrap());
    assert_eq!(number_at(number_at(0x3c) as usize + 96), 8 << 20);
}
