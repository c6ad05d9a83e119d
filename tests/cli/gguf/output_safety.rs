//! Nothing appears at the output path until it is whole, and the input is never written.

use super::cases::peer_output;
use super::fixtures::{folder_with, models};
use crate::support::run::FAILED_JOB;
use crate::support::scratch::Scratch;

#[track_caller]
fn assert_input_is_protected(scratch: &Scratch, output: &str) {
    let (names, input) = (scratch.names(), scratch.read("model.gguf"));
    let run = scratch.requant_on_cpu(&format!("model.gguf {output} Q4_0"));
    run.exits_with(FAILED_JOB).says("is the input");
    assert_eq!(scratch.names(), names);
    assert!(scratch.read("model.gguf") == input, "the input changed after {run}");
}

#[test]
fn a_longer_earlier_output_is_replaced_whole() {
    let scratch = folder_with(&models::ordinary());
    scratch.write("out.gguf", vec![0xff; 1 << 20]);
    let names = scratch.names();
    scratch.requant_on_cpu("model.gguf out.gguf Q4_0").succeeds();
    assert!(scratch.read("out.gguf") == peer_output("ordinary/Plain/Q4_0"));
    assert_eq!(scratch.names(), names);
}

#[test]
fn the_output_cannot_be_the_input() {
    let scratch = folder_with(&models::ordinary());
    std::fs::hard_link(scratch.path("model.gguf"), scratch.path("twin.gguf")).unwrap();
    for output in ["model.gguf", "./model.gguf", "twin.gguf"] {
        assert_input_is_protected(&scratch, output);
    }
}

#[test]
fn an_output_that_cannot_be_created_is_named() {
    let scratch = folder_with(&models::ordinary());
    scratch.write("plain-file", "");
    let run = scratch.requant_on_cpu("model.gguf plain-file/out.gguf Q4_0");
    run.exits_with(FAILED_JOB).says("cannot write").says("plain-file");
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::symlink;
    use std::process::Stdio;
    use std::time::Duration;
    use std::{fs, thread};

    use super::*;
    use crate::gguf::fixtures::tensor::{BF16, Tensor};
    use crate::support::run::{REQUANT, Run};

    const INTERRUPTED: i32 = 130;

    /// Sends a signal to requant as soon as it has begun a file.
    fn signal_while_writing(scratch: &Scratch, signal: &str, arguments: &str) -> Run {
        let names = scratch.names();
        let mut command = scratch.command(REQUANT, arguments);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            if scratch.names() != names {
                let kill = format!("kill -{signal} {}", child.id());
                Run::of(scratch.command("sh", "-c").arg(kill)).succeeds();
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        Run::finished(&command, child.wait_with_output().unwrap())
    }

    #[test]
    fn the_output_cannot_be_a_symbolic_link_to_the_input() {
        let scratch = folder_with(&models::ordinary());
        symlink("model.gguf", scratch.path("link.gguf")).unwrap();
        symlink(".", scratch.path("here")).unwrap();
        assert_input_is_protected(&scratch, "link.gguf");
        assert_input_is_protected(&scratch, "here/model.gguf");
    }

    #[test]
    fn the_output_has_the_permissions_of_any_new_file() {
        let scratch = folder_with(&models::ordinary());
        scratch.requant_on_cpu("model.gguf out.gguf Q4_0").succeeds();
        let permissions = |name| fs::metadata(scratch.path(name)).unwrap().permissions();
        assert_eq!(permissions("out.gguf"), permissions("model.gguf"));
    }

    #[test]
    fn a_full_disk_leaves_no_trace() {
        // A limit on file size fails a write as a full disk does, and needs no privileges.
        let script = r#"ulimit -f 16 && exec "$0" model.gguf out.gguf Q8_0 --backend cpu"#;
        let scratch = folder_with(&models::ordinary());
        let job = || Run::of(scratch.command("sh", "-c").args([script, REQUANT]));
        let run = scratch.leaves_no_trace("out.gguf", job);
        run.exits_with(FAILED_JOB).says("cannot write").says("out.gguf");
    }

    #[test]
    fn a_signal_ends_a_step_that_never_reports_progress() {
        // Opening a pipe that nobody reads waits for ever. By then the first type has its file.
        let scratch = folder_with(&models::ordinary());
        Run::of(&mut scratch.command("mkfifo", "Q8_0")).succeeds();
        let arguments = "model.gguf {type} Q4_0,Q8_0 --backend cpu --json";
        let job = || signal_while_writing(&scratch, "INT", arguments);
        let run = scratch.leaves_no_trace("Q4_0", job);
        assert_eq!(run.exits_with(INTERRUPTED).json()["error"]["kind"], "interrupted");
    }

    #[test]
    fn a_signal_leaves_no_trace() {
        // A billion weights on one thread: the job cannot finish before the signal arrives.
        let mut model = models::ordinary();
        model.tensors.push(Tensor::hole("filler.weight", &[1 << 15, 1 << 15], BF16));
        let scratch = folder_with(&model);
        for signal in ["INT", "TERM"] {
            let arguments = "model.gguf out.gguf Q2_K 1 --backend cpu";
            let job = || signal_while_writing(&scratch, signal, arguments);
            scratch.leaves_no_trace("out.gguf", job).exits_with(INTERRUPTED).says("interrupted");
        }
    }
}
