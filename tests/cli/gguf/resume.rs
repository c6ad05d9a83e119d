//! `--resume` goes on after any end, and never mixes in what another job wrote.

use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use super::fixtures::imatrix::Imatrix;
use super::fixtures::tensor::{BF16, Tensor};
use super::fixtures::{folder_with, models};
use crate::support::run::REQUANT;
use crate::support::scratch::Scratch;
use crate::support::weights::Texture;

const JOB: &str = "model.gguf {type}.gguf IQ3_S,Q8_0 --backend cpu --threads 1";

/// A model that takes long enough to be killed many times.
fn slow_model() -> Scratch {
    let mut model = models::ordinary();
    let extra = |index| {
        Tensor::random(&format!("blk.0.extra_{index}.weight"), &[256, 256], BF16, Texture::Ordinary)
    };
    model.tensors.extend((0..60).map(extra));
    folder_with(&model)
}

/// Starts the job, and kills it once `name` has more than `len` bytes, unless it ends first.
fn kill_when(scratch: &Scratch, options: &str, name: &str, len: u64) {
    let mut command = scratch.command(REQUANT, &format!("{JOB} {options}"));
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    let is_time = || scratch.path(name).metadata().is_ok_and(|it| it.len() > len);
    while child.try_wait().unwrap().is_none() && !is_time() {
        thread::sleep(Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();
}

fn outputs(scratch: &Scratch) -> [Vec<u8>; 2] {
    ["IQ3_S.gguf", "Q8_0.gguf"].map(|name| scratch.read(name))
}

#[test]
fn a_job_that_is_killed_again_and_again_ends_with_the_same_bytes() {
    let (scratch, undisturbed) = (slow_model(), slow_model());
    for records in (0..70).step_by(7) {
        kill_when(&scratch, "--resume", ".IQ3_S.gguf.resume", 24 * records);
    }
    let report = scratch.requant(&format!("{JOB} --resume --json")).succeeds().json();
    undisturbed.requant(JOB).succeeds();
    assert!(outputs(&scratch) == outputs(&undisturbed));
    assert!(report["resumed_bytes"].as_u64().unwrap() > scratch.read("Q8_0.gguf").len() as u64 / 2);
}

#[test]
fn a_run_without_the_flag_clears_away_what_a_killed_one_left() {
    let scratch = slow_model();
    kill_when(&scratch, "--resume", ".IQ3_S.gguf.resume", 200);
    scratch.requant(JOB).succeeds();
    assert_eq!(Vec::from_iter(scratch.names()), ["IQ3_S.gguf", "Q8_0.gguf", "model.gguf"]);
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
