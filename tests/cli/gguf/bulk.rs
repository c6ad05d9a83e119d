//! Many types from one pass, many models, and shards of a bounded size.

use std::fs;

use super::fixtures::file::Gguf;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::{folder_with, models};
use crate::support::run::{FAILED_JOB, WRONG_USAGE, items};
use crate::support::scratch::Scratch;

/// A run for one type is what the other tests tie to the peer.
fn alone(scratch: &Scratch, type_and_options: &str) -> Vec<u8> {
    scratch.requant_on_cpu(&format!("model.gguf alone.gguf {type_and_options}")).succeeds();
    scratch.read("alone.gguf")
}

#[test]
fn each_of_many_types_equals_its_own_run() {
    let types = ["Q3_K_M", "Q4_K_S", "Q4_K_M", "Q8_0", "F16", "Q4_0", "IQ3_XS", "COPY"];
    let model = models::LLAMA.build();
    let scratch = folder_with(&model);
    Imatrix::for_model(&model).write_gguf(&scratch.path("imatrix"));
    scratch
        .requant_on_cpu(&format!("model.gguf out {} --imatrix imatrix", types.join(",")))
        .succeeds();
    assert_eq!(fs::read_dir(scratch.path("out")).unwrap().count(), types.len());
    for name in types {
        let expected = alone(&scratch, &format!("{name} --imatrix imatrix"));
        assert!(scratch.read(&format!("out/model-{name}.gguf")) == expected, "{name}");
    }
}

#[test]
fn a_gpu_encodes_many_types_from_one_upload() {
    if crate::support::needs::adapters().is_none() {
        return;
    }
    let scratch = folder_with(&models::ordinary());
    scratch.requant("model.gguf {type}.gguf Q8_0,F16,Q6_K,Q5_0 --backend gpu").succeeds();
    for name in ["Q8_0", "F16", "Q6_K", "Q5_0"] {
        assert!(scratch.read(&format!("{name}.gguf")) == alone(&scratch, name), "{name}");
    }
}

#[test]
fn a_list_needs_a_folder_or_a_pattern_and_counts_a_type_once() {
    let scratch = folder_with(&models::ordinary());
    scratch.requant_on_cpu("model.gguf out.gguf Q4_0,Q8_0").exits_with(WRONG_USAGE).says("{type}");
    let report = scratch
        .requant_on_cpu("model.gguf {type}.gguf q4_k,Q4_K_M,15,Q8_0 --json")
        .succeeds()
        .json();
    let paths: Vec<_> = items(&report["outputs"]).iter().map(|output| &output["path"]).collect();
    assert_eq!(paths, ["Q4_K_M.gguf", "Q8_0.gguf"]);
}

#[cfg(unix)]
#[test]
fn outputs_that_the_disk_cannot_hold_are_refused_up_front() {
    use super::fixtures::assert_refused;
    use super::fixtures::tensor::{BF16, Tensor};

    let scratch = Scratch::new();
    let disk = rustix::fs::statvfs(scratch.path("")).unwrap();
    let rows = (disk.f_bavail * disk.f_frsize / (2 << 20) + 4096) as usize;
    let mut model = models::ordinary();
    model.tensors.push(Tensor::hole("blk.0.huge.weight", &[1 << 20, rows], BF16));
    model.write(&scratch.path("model.gguf"));
    assert_refused(&scratch, "F16", "MiB free");
}

#[test]
fn a_bad_model_does_not_stop_a_batch() {
    let scratch = folder_with(&models::ordinary());
    scratch.write("empty.gguf", "");
    // Its outputs would have the names of the first model's.
    models::mixed_sources().write(&scratch.path("model-f16.gguf"));
    let run = scratch
        .requant_on_cpu("batch Q4_0,Q8_0 out empty.gguf model.gguf model-f16.gguf --pure --json");
    run.exits_with(FAILED_JOB)
        .says("the file is empty")
        .says("already the output")
        .says("2 of 3 models failed");
    let failed: Vec<_> = items(&run.json()["jobs"])
        .iter()
        .map(|job| job["failure"]["message"].is_string())
        .collect();
    assert_eq!(failed, [true, false, true]);
    assert!(scratch.read("out/model-Q4_0.gguf") == alone(&scratch, "Q4_0 --pure"));

    scratch.requant_on_cpu("batch Q4_9 out model.gguf").exits_with(WRONG_USAGE);
    scratch.requant_on_cpu("--pure batch Q4_0 out model.gguf").exits_with(WRONG_USAGE);
}

#[test]
fn shards_stay_under_their_limit_and_hold_the_whole_model() {
    let scratch = folder_with(&models::LLAMA.build());
    let whole = alone(&scratch, "Q8_0");
    let limit = whole.len() / 4;
    scratch
        .requant_on_cpu(&format!("model.gguf out/part.gguf Q8_0 --split-max-size {limit}"))
        .succeeds();
    let mut names: Vec<_> =
        fs::read_dir(scratch.path("out")).unwrap().map(|it| it.unwrap().path()).collect();
    names.sort();
    assert_eq!(names.len(), 5);
    let mut merged = Gguf::new();
    for name in names {
        let bytes = fs::read(name).unwrap();
        assert!(bytes.len() <= limit);
        merged.tensors.extend(Gguf::parse(&bytes).tensors);
    }
    assert_eq!(merged.tensor_difference(&Gguf::parse(&whole)), None);

    scratch.requant_on_cpu("model.gguf one.gguf Q8_0 --split-max-size 1GiB").succeeds();
    assert!(scratch.read("one.gguf") == whole);
    scratch
        .requant_on_cpu("model.gguf no.gguf Q8_0 --split-max-size 0.1k")
        .exits_with(WRONG_USAGE)
        .says("needs");
}
