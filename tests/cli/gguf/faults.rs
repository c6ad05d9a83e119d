//! Whatever the system refuses, the job ends, and an earlier output is whole.

use std::fs::File;

use super::cases::peer_output;
use super::fixtures::{folder_with, models};
use crate::support::needs::strace;
use crate::support::run::{FAILED_JOB, REQUANT, Run};
use crate::support::scratch::Scratch;

const EARLIER: &str = "an earlier output";

/// Fails the `nth` of these system calls in each thread.
fn with_fault(scratch: &Scratch, calls: &str, nth: usize, arguments: &str) -> Run {
    let options =
        format!("-f -qq -o /dev/null -e trace={calls} -e inject={calls}:error=EIO:when={nth}");
    let mut command = scratch.command("strace", &options);
    Run::of(command.arg(REQUANT).args(arguments.split_whitespace()).args(["--backend", "cpu"]))
}

#[test]
fn a_failed_write_sync_or_rename_leaves_every_earlier_output() {
    let Some(()) = strace() else { return };
    let scratch = folder_with(&models::ordinary());
    scratch.write("out-Q8_0.gguf", EARLIER);
    // Two files step aside, and two take their places.
    let renames = (1..=4).map(|nth| ("/^rename", nth));
    let faults = [("pwrite64", 1), ("pwrite64", 3), ("ftruncate", 2), ("fsync", 1), ("fsync", 2)];
    for (calls, nth) in faults.into_iter().chain(renames) {
        let job = || with_fault(&scratch, calls, nth, "model.gguf out-{type}.gguf Q4_0,Q8_0 1");
        scratch.leaves_no_trace("out-Q4_0.gguf", job).exits_with(FAILED_JOB).says("cannot write");
        assert_eq!(scratch.read("out-Q8_0.gguf"), EARLIER.as_bytes(), "{calls} {nth}");
    }
}

#[test]
fn a_thread_that_cannot_start_is_no_panic() {
    let Some(()) = strace() else { return };
    let scratch = folder_with(&models::ordinary());
    // The first thread only waits for Ctrl-C. Then one or two plan, and two encode.
    for nth in 2..=4 {
        let job = || with_fault(&scratch, "/^clone", nth, "model.gguf out.gguf Q4_0 2");
        let run = scratch.leaves_no_trace("out.gguf", job);
        run.exits_with(FAILED_JOB).says("cannot start a thread");
    }
    let run = with_fault(&scratch, "/^clone", 2, "compare model.gguf model.gguf");
    run.exits_with(FAILED_JOB).says("cannot start a thread");
}

#[test]
fn a_killed_run_leaves_the_earlier_output_and_the_next_clears_up() {
    let Some(()) = strace() else { return };
    let scratch = folder_with(&models::ordinary());
    scratch.write("out.gguf", EARLIER);
    let names = scratch.names();
    let killer = "-f -qq -o /dev/null -e trace=fsync -e inject=fsync:signal=KILL";
    let job = "model.gguf out.gguf Q8_0 --backend cpu".split(' ');
    Run::of(scratch.command("strace", killer).arg(REQUANT).args(job));
    assert!(scratch.read("out.gguf") == EARLIER.as_bytes() && scratch.names() != names);

    scratch.requant_on_cpu("model.gguf out.gguf Q4_0").succeeds();
    assert_eq!(scratch.names(), names);
}

#[test]
fn nobody_has_to_read_the_reports() {
    let scratch = folder_with(&models::ordinary());
    for arguments in [
        "model.gguf out.gguf Q4_0 --backend cpu --json --verbose",
        "inspect model.gguf",
        "types",
        "completions zsh",
    ] {
        let (_, writer) = std::io::pipe().unwrap();
        Run::of(
            scratch.command(REQUANT, arguments).stdout(writer.try_clone().unwrap()).stderr(writer),
        )
        .succeeds();
    }
    assert!(scratch.read("out.gguf") == peer_output("ordinary/Plain/Q4_0"));
}

#[test]
fn a_report_that_cannot_be_written_is_an_error() {
    let scratch = folder_with(&models::ordinary());
    let run = Run::of(
        scratch.command(REQUANT, "inspect model.gguf").stdout(File::create("/dev/full").unwrap()),
    );
    run.exits_with(FAILED_JOB).says("cannot write to standard output");
}
