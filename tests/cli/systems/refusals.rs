//! What SMB shares and virus scanners refuse costs no output. strace plays their part.

use std::fs;

use super::checkpoint::{JOB, folder_with_checkpoint};
use crate::gguf::fixtures::{folder_with, models};
use crate::support::needs::strace;
use crate::support::run::{FAILED_JOB, REQUANT, Run};
use crate::support::scratch::Scratch;

/// `fault` is in the syntax of strace's `inject`.
fn with_fault(scratch: &Scratch, calls: &str, fault: &str, job: &str) -> Run {
    let options = format!("-f -qq -o /dev/null -e trace={calls} -e inject={calls}:{fault}");
    Run::of(scratch.command("strace", &options).arg(REQUANT).args(job.split_whitespace()))
}

/// The weights that [`JOB`] writes when nothing is refused.
fn undisturbed() -> Vec<u8> {
    let scratch = folder_with_checkpoint();
    scratch.requant(JOB).succeeds();
    scratch.read("out/model.safetensors")
}

#[test]
fn a_file_system_without_fsync_gets_its_output() {
    let Some(()) = strace() else { return };
    let expected = undisturbed();
    for code in ["EOPNOTSUPP", "EINVAL", "ENOSYS", "ENOTTY"] {
        let scratch = folder_with_checkpoint();
        with_fault(&scratch, "fsync", &format!("error={code}"), JOB).succeeds();
        assert!(scratch.read("out/model.safetensors") == expected, "{code}");
    }
}

#[test]
fn a_rename_waits_for_a_file_that_is_held_for_a_moment() {
    let Some(()) = strace() else { return };
    let scratch = folder_with_checkpoint();
    // Every other attempt fails. The second run also has to move the first one's folder aside.
    for code in ["EACCES", "EBUSY"] {
        with_fault(&scratch, "/^rename", &format!("error={code}:when=1+2"), JOB).succeeds();
        assert!(scratch.read("out/model.safetensors") == undisturbed(), "{code}");
        assert_eq!(Vec::from_iter(scratch.names()), ["in", "out"]);
    }
}

#[test]
fn a_file_that_stays_in_use_keeps_its_finished_successor_beside_it() {
    let Some(()) = strace() else { return };
    let scratch = folder_with(&models::ordinary());
    scratch.requant_on_cpu("model.gguf expected.gguf Q8_0").succeeds();
    scratch.write("out.gguf", "loaded by a server");
    with_fault(&scratch, "/^rename", "error=EACCES", "model.gguf out.gguf Q8_0 --backend cpu")
        .exits_with(FAILED_JOB)
        .says("rename the finished output beside it, .out.gguf.partial");
    assert_eq!(scratch.read("out.gguf"), b"loaded by a server");
    assert!(scratch.read(".out.gguf.partial") == scratch.read("expected.gguf"));
}

#[test]
fn a_folder_that_stays_in_use_keeps_its_finished_successor_beside_it() {
    let Some(()) = strace() else { return };
    let scratch = folder_with_checkpoint();
    // One rename looks for `.out.previous`, and three are of the files inside the folder.
    with_fault(&scratch, "/^rename", "error=EACCES:when=5+", JOB)
        .exits_with(FAILED_JOB)
        .says(".out.partial");
    fs::rename(scratch.path(".out.partial"), scratch.path("out")).unwrap();
    assert!(scratch.read("out/model.safetensors") == undisturbed());
    // It has its manifest too, or it could not be replaced.
    scratch.requant(JOB).succeeds();
}
