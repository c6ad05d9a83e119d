//! Jobs in which the names of the files matter: split models, and outputs that are left unnamed.

use std::collections::BTreeMap;
use std::fs;

use super::fixtures::folder_with;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::{self, LLAMA, Transformer};
use super::fixtures::shards::folder_with_shards;
use super::llama_cpp::LlamaCpp;
use crate::support::digests::{Digests, sha256};
use crate::support::run::{FAILED_JOB, Run};
use crate::support::scratch::Scratch;

const DIGESTS: &str = "tests/cli/gguf/digests/file_sets.sha256";

const FIRST: &str = "model-00001-of-00003.gguf";
const SECOND: &str = "model-00002-of-00003.gguf";
const THIRD: &str = "model-00003-of-00003.gguf";

type Folder = fn() -> Scratch;

/// Command lines in llama-quantize's order, where `FIRST` stands for the first shard.
#[rustfmt::skip]
const JOBS: &[(&str, Folder, &[&str])] = &[
    ("whole", || folder_with(&models::ordinary()), &[
        "model.gguf Q4_0", "model.gguf q5_k_m 1", "model.gguf Q4_K", "model.gguf 15",
        "model.gguf 30", "model.gguf copy",
        "--keep-split model.gguf out.gguf Q4_0", "--keep-split model.gguf Q4_0",
    ]),
    ("split", || split_at(&[20, 45]), &[
        "FIRST out.gguf Q4_K_M", "FIRST out.gguf COPY", "FIRST Q4_0",
        "--keep-split FIRST out.gguf Q4_K_M", "--keep-split FIRST out Q8_0",
        "--keep-split FIRST Q4_0", "--keep-split FIRST out.gguf COPY",
        "--keep-split --imatrix imatrix.gguf FIRST out.gguf Q4_0",
        "--keep-split --override-kv general.name=str:new FIRST out.gguf Q4_0",
        "--prune-layers 10,11 FIRST out.gguf Q4_K_M",
    ]),
    ("bare-first-shard", || split_at(&[0, 45]), &[
        "FIRST out.gguf Q4_K_M", "--keep-split FIRST out.gguf Q4_K_M",
    ]),
];

/// Three shards whose tensors are not in the order that a merged output has.
fn split_at(cuts: &[usize; 2]) -> Scratch {
    let model = Transformer { blocks: 12, ..LLAMA }.build();
    let scratch = folder_with_shards(&model, cuts);
    Imatrix::for_model(&model).write_gguf(&scratch.path("imatrix.gguf"));
    scratch
}

/// The digest of every file that a program writes, by job and file name.
fn files_written_by(program: impl Fn(&Scratch, &str) -> Run) -> BTreeMap<String, String> {
    let mut digests = BTreeMap::new();
    for (input, folder, jobs) in JOBS {
        for job in *jobs {
            let scratch = folder();
            let inputs = scratch.names();
            program(&scratch, &job.replace("FIRST", FIRST)).succeeds();
            for output in scratch.names().difference(&inputs) {
                digests.insert(format!("{input}/{job}/{output}"), sha256(&scratch.read(output)));
            }
        }
    }
    digests
}

#[test]
fn every_job_writes_the_files_on_record() {
    let (recorded, written) = (Digests::load(DIGESTS), files_written_by(Scratch::requant_on_cpu));
    let wrong = recorded.differences(&written);
    assert!(wrong.is_empty(), "missing, surplus or different: {wrong:#?}");
}

#[test]
fn digests_are_those_of_llama_quantize() {
    let Some(llama) = LlamaCpp::reference_build_or_skip() else { return };
    let written = files_written_by(|scratch, job| llama.run(scratch, "llama-quantize", job));
    Digests::load(DIGESTS).check_or_record(&written);
}

#[track_caller]
fn assert_refused_naming(scratch: &Scratch, input: &str, named: &str) {
    for flags in ["", "--keep-split", "--dry-run"] {
        let job = format!("{input} out.gguf Q4_0 {flags}");
        let run = scratch.leaves_no_trace("out.gguf", || scratch.requant_on_cpu(&job));
        run.exits_with(FAILED_JOB).says(named);
    }
}

#[test]
fn a_missing_shard_is_named() {
    for missing in [SECOND, THIRD] {
        let scratch = split_at(&[20, 45]);
        fs::remove_file(scratch.path(missing)).unwrap();
        assert_refused_naming(&scratch, FIRST, missing);
    }
}

#[test]
fn a_later_shard_as_the_input_points_to_the_first() {
    assert_refused_naming(&split_at(&[20, 45]), SECOND, FIRST);
}

#[test]
fn a_shard_in_the_place_of_another_is_named() {
    let scratch = split_at(&[20, 45]);
    scratch.write(THIRD, scratch.read(SECOND));
    assert_refused_naming(&scratch, FIRST, THIRD);
}

#[test]
fn a_failure_in_the_last_shard_leaves_none_of_the_earlier_ones() {
    let mut model = models::ordinary();
    model.tensor_mut("output.weight").set(0, f32::NAN);
    assert_eq!(model.tensors.last().unwrap().name, "output.weight");
    let scratch = folder_with_shards(&model, &[5, 10]);
    let job = || scratch.requant_on_cpu(&format!("{FIRST} out.gguf Q4_0 --keep-split"));
    scratch.leaves_no_trace("out-00001-of-00003.gguf", job).exits_with(FAILED_JOB).says("NaN");
}
