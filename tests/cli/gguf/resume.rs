//! `--resume` goes on after any end, and never mixes in what another job wrote.

use std::fs;

use super::fixtures::imatrix::Imatrix;
use super::fixtures::{folder_with, models};
use crate::support::scratch::Scratch;

const JOB: &str = "model.gguf {type}.gguf IQ3_S,Q8_0 --backend cpu --threads 1";

fn outputs(scratch: &Scratch) -> [Vec<u8>; 2] {
    ["IQ3_S.gguf", "Q8_0.gguf"].map(|name| scratch.read(name))
}

#[test]
fn a_finished_output_is_skipped_unless_it_has_changed() {
    let scratch = folder_with(&models::ordinary());
    let modified = |name| scratch.path(name).metadata().unwrap().modified().unwrap();
    scratch.requant(&format!("{JOB} --resume")).succeeds();
    let (expected, first_time) = (outputs(&scratch), modified("Q8_0.gguf"));
    scratch.write("IQ3_S.gguf", "damaged");
    scratch.requant(&format!("{JOB} --resume")).succeeds();
    assert_eq!(modified("Q8_0.gguf"), first_time);
    assert!(outputs(&scratch) == expected);
}

#[test]
fn a_changed_source_imatrix_or_option_starts_over() {
    let mut model = models::ordinary();
    let (scratch, mut imatrix) = (folder_with(&model), Imatrix::for_model(&model));
    let assert_starts_over = |options: &str| {
        let job = format!("Q4_K_M --imatrix imatrix {options}");
        scratch
            .requant_on_cpu(&format!("model.gguf out.gguf {job} --resume"))
            .succeeds()
            .says("started over");
        scratch.requant_on_cpu(&format!("model.gguf fresh.gguf {job}")).succeeds();
        assert!(scratch.read("out.gguf") == scratch.read("fresh.gguf"));
    };
    imatrix.write_gguf(&scratch.path("imatrix"));
    scratch.requant_on_cpu("model.gguf out.gguf Q4_K_M --imatrix imatrix --resume").succeeds();

    imatrix.sums_mut(models::FFN_UP)[0] *= 1000.0;
    imatrix.write_gguf(&scratch.path("imatrix"));
    assert_starts_over("");

    model.tensor_mut(models::FFN_UP).set(0, 1.0);
    fs::remove_file(scratch.path("model.gguf")).unwrap();
    model.write(&scratch.path("model.gguf"));
    assert_starts_over("");
    assert_starts_over("--pure");
}

#[test]
fn a_source_that_is_overwritten_and_given_its_old_time_starts_over() {
    let scratch = folder_with(&models::sample());
    let job = "model.gguf out.gguf Q8_0 --resume";
    scratch.requant_on_cpu(job).succeeds();
    let mut bytes = scratch.read("model.gguf");
    let len = bytes.len();
    bytes[len - len / 16..].fill(0);
    let modified = scratch.path("model.gguf").metadata().unwrap().modified().unwrap();
    scratch.write("model.gguf", bytes);
    let input = fs::File::options().write(true).open(scratch.path("model.gguf")).unwrap();
    input.set_modified(modified).unwrap();
    scratch.requant_on_cpu(job).succeeds().says("started over");
}

/// strace sends the signal at a given system call, so the speed of the machine does not matter.
#[cfg(target_os = "linux")]
mod killed {
    use std::os::unix::process::ExitStatusExt;

    use super::*;
    use crate::support::needs::strace;
    use crate::support::run::{REQUANT, Run};

    const SIGKILL: i32 = 9;

    /// Whether the job was killed at the `nth` of these calls in one thread. If not, it succeeded.
    fn is_killed_at(scratch: &Scratch, calls: &str, nth: usize) -> bool {
        let options = format!(
            "-f -qq -o /dev/null -e trace={calls} -e inject={calls}:signal=KILL:when={nth}"
        );
        let mut command = scratch.command("strace", &options);
        command.arg(REQUANT).args(JOB.split_whitespace()).arg("--resume");
        let output = command.output().unwrap();
        let is_killed = output.status.signal() == Some(SIGKILL);
        if !is_killed {
            Run::finished(&command, output).succeeds();
        }
        is_killed
    }

    fn undisturbed() -> [Vec<u8>; 2] {
        let scratch = folder_with(&models::ordinary());
        scratch.requant(JOB).succeeds();
        outputs(&scratch)
    }

    #[test]
    fn again_and_again_it_still_ends_with_the_same_bytes() {
        let Some(()) = strace() else { return };
        let model = models::ordinary();
        let (scratch, writes) = (folder_with(&model), 2 * model.tensors.len());
        // Five writes a run: every other kill falls between the two outputs of one tensor.
        let mut kills = 0;
        while is_killed_at(&scratch, "pwrite64", 6) {
            kills += 1;
            assert!(!scratch.names().iter().any(|name| name.starts_with(['I', 'Q'])));
            assert!(kills < writes, "the runs do not go on from each other");
        }
        assert!(kills >= writes / 6, "only {kills} kills landed");
        assert!(outputs(&scratch) == undisturbed());
    }

    #[test]
    fn at_any_stage_it_keeps_what_it_wrote() {
        let Some(()) = strace() else { return };
        let expected = undisturbed();
        let total = expected.iter().map(Vec::len).sum::<usize>() as u64;
        // Before a tensor is written, before the journal notes one, and at each step of the commit.
        let commit = [("fsync", 1), ("fsync", 2), ("/^rename", 1), ("/^rename", 2)];
        for (calls, nth) in [("pwrite64", 30), ("write", 30)].into_iter().chain(commit) {
            let scratch = folder_with(&models::ordinary());
            assert!(is_killed_at(&scratch, calls, nth), "no kill landed at {calls} {nth}");
            let report = scratch.requant(&format!("{JOB} --resume --json")).succeeds().json();
            assert!(outputs(&scratch) == expected, "{calls} {nth}");
            let resumed = report["resumed_bytes"].as_u64().unwrap();
            assert!((total / 2..=total).contains(&resumed), "{resumed} after {calls} {nth}");
        }
    }

    #[test]
    fn a_run_without_the_flag_clears_away_what_it_left() {
        let Some(()) = strace() else { return };
        let scratch = folder_with(&models::ordinary());
        assert!(is_killed_at(&scratch, "pwrite64", 10));
        assert!(scratch.names().len() > 1);
        scratch.requant(JOB).succeeds();
        assert_eq!(Vec::from_iter(scratch.names()), ["IQ3_S.gguf", "Q8_0.gguf", "model.gguf"]);
    }
}
