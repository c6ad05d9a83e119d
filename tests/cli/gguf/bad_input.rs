//! Damaged and mistaken inputs: each is refused with its cause, and leaves the folder as it was.

use super::fixtures::file::{Gguf, Value};
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::{self, FFN_UP, SHALLOW, Transformer};
use super::fixtures::tensor::{BF16, F16, F32, Tensor};
use super::fixtures::{assert_refused, folder_with, quantize};
use crate::support::needs;
use crate::support::run::FAILED_JOB;
use crate::support::scratch::Scratch;
use crate::support::weights::{Random, Texture};

const NOT_FINITE: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

#[track_caller]
fn assert_bytes_refused(bytes: &[u8], cause: &str) {
    let scratch = Scratch::new();
    scratch.write("model.gguf", bytes);
    assert_refused(&scratch, "Q4_0", cause).says("model.gguf");
}

/// Checks the refusal with the imatrix in each of its formats.
#[track_caller]
fn assert_imatrix_refused(imatrix: &Imatrix, cause: &str) {
    let scratch = folder_with(&models::ordinary());
    for write in [Imatrix::write_gguf, Imatrix::write_legacy] {
        write(imatrix, &scratch.path("importance"));
        assert_refused(&scratch, "Q4_K_M --imatrix importance", cause);
    }
}

/// A file with one of everything that a header can hold.
fn small_model() -> Gguf {
    let mut model = Gguf::new();
    model.set("general.architecture", "llama");
    model.set("llama.block_count", 1);
    model.set("words", Value::array(["one", "two"]));
    model.set("numbers", Value::array([1, 2]));
    model.tensors.push(Tensor::random("output_norm.weight", &[32], F32, Texture::Ordinary));
    model.tensors.push(Tensor::random(FFN_UP, &[32, 2], BF16, Texture::Ordinary));
    model
}

fn bytes_of(model: &Gguf) -> Vec<u8> {
    folder_with(model).read("model.gguf")
}

/// The small model, with `patch` written `distance` bytes after the end of `landmark`.
fn patched(landmark: &str, distance: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = bytes_of(&small_model());
    let start = bytes.windows(landmark.len()).position(|window| window == landmark.as_bytes());
    bytes[start.unwrap() + landmark.len() + distance..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[test]
fn a_missing_file() {
    let scratch = Scratch::new();
    assert_refused(&scratch, "Q4_0", "model.gguf");
    models::ordinary().write(&scratch.path("model.gguf"));
    assert_refused(&scratch, "Q4_0 --imatrix absent.dat", "absent.dat");
}

#[test]
fn an_empty_file() {
    assert_bytes_refused(b"", "empty");
}

#[test]
fn a_file_cut_anywhere_after_its_magic() {
    let bytes = bytes_of(&small_model());
    for length in (4..bytes.len()).rev().step_by(3) {
        assert_bytes_refused(&bytes[..length], "truncated");
    }
}

#[test]
fn a_git_lfs_pointer() {
    let digest = "0".repeat(64);
    let pointer =
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize 9\n");
    assert_bytes_refused(pointer.as_bytes(), "Git LFS");
}

#[test]
fn a_file_of_another_kind() {
    assert_bytes_refused(b"<!DOCTYPE html><title>404 Not Found</title>", "web page");
    assert_bytes_refused(b"Neither a model nor anything else with a name.", "GGUF");
}

#[test]
fn absurd_counts() {
    let tensor_count = ("GGUF", 4);
    let key_count = ("GGUF", 12);
    let key_length = ("GGUF", 20);
    let string_length = ("general.architecture", 4);
    let array_lengths = [("words", 8), ("numbers", 8)];
    let places =
        [tensor_count, key_count, key_length, string_length].into_iter().chain(array_lengths);
    for (landmark, distance) in places {
        // The second overflows when it is multiplied by the size of an item.
        for count in [1 << 40, 1 << 62, u64::MAX] {
            assert_bytes_refused(&patched(landmark, distance, &count.to_le_bytes()), "claims");
        }
    }
}

#[test]
fn absurd_tensor_geometry() {
    let (rank, row_length, offset) = (0, 4, 24);
    for distance in [rank, row_length, offset] {
        assert_bytes_refused(&patched(FFN_UP, distance, &u64::MAX.to_le_bytes()), FFN_UP);
    }
}

#[test]
fn version_one() {
    assert_bytes_refused(&patched("GGUF", 0, &1_u32.to_le_bytes()), "version 1");
}

#[test]
fn a_version_from_the_future() {
    assert_bytes_refused(&patched("GGUF", 0, &4_u32.to_le_bytes()), "version 4");
}

#[test]
fn big_endian() {
    assert_bytes_refused(&patched("GGUF", 0, &3_u32.to_be_bytes()), "big-endian");
}

#[test]
fn the_containers_before_gguf() {
    for magic in [b"lmgg", b"fmgg", b"tjgg"] {
        assert_bytes_refused(&[&magic[..], &[1, 0, 0, 0], &[0; 64]].concat(), "before GGUF");
    }
}

#[test]
fn an_unknown_tensor_type() {
    // A retired id, and one that a fork uses.
    for id in [4, 133] {
        let mut model = small_model();
        model.tensor_mut(FFN_UP).dtype.id = id;
        assert_refused(&folder_with(&model), "Q4_0", "unknown type").says(FFN_UP);
    }
}

#[test]
fn an_alignment_that_is_no_multiple_of_eight() {
    let mut model = small_model();
    model.set("general.alignment", 12);
    assert_refused(&folder_with(&model), "Q4_0", "alignment");
}

#[test]
fn two_tensors_of_one_name() {
    let mut model = small_model();
    model.tensors.push(model.tensor(FFN_UP).clone());
    assert_refused(&folder_with(&model), "Q4_0", FFN_UP);
}

#[test]
fn a_damaged_header_never_crashes() {
    let model = small_model();
    let (intact, header_length) = (bytes_of(&model), model.header().len());
    let scratch = Scratch::new();
    let mut random = Random::named("damage");
    for _ in 0..200 {
        let (position, byte) = (random.below(header_length), random.below(256) as u8);
        let mut bytes = intact.clone();
        bytes[position] = byte;
        scratch.write("model.gguf", bytes);
        let run = scratch.requant_on_cpu("model.gguf out.gguf Q4_0");
        let is_orderly =
            matches!(run.code(), Some(0 | FAILED_JOB)) && !run.stderr.contains("panicked");
        assert!(is_orderly, "with byte {position} set to {byte}: {run}");
    }
}

#[test]
fn a_model_that_is_already_quantized() {
    let scratch = folder_with(&models::ordinary());
    quantize(&scratch, "Q8_0").write(&scratch.path("model.gguf"));
    assert_refused(&scratch, "Q4_0", "Q8_0").says("--allow-requantize");
}

#[test]
fn a_model_with_nothing_to_quantize() {
    let mut model = small_model();
    model.remove(FFN_UP);
    assert_refused(&folder_with(&model), "Q4_0", "model.gguf");
}

#[test]
fn a_weight_that_is_not_finite() {
    for (source, weight) in
        [F32, F16, BF16].into_iter().flat_map(|source| NOT_FINITE.map(|weight| (source, weight)))
    {
        let mut model = Transformer { source, ..SHALLOW }.build();
        model.tensor_mut(FFN_UP).set(777, weight);
        let scratch = folder_with(&model);
        let cast = if source == F32 { "BF16" } else { "F32" };
        for file_type in [cast, "Q8_0", "Q4_1", "Q4_K_M", "Q6_K"] {
            assert_refused(&scratch, file_type, "NaN or infinity").says(FFN_UP);
        }
    }
}

/// Shows that large offsets are read from the right place, without the cost of converting 4 GiB:
/// the filler comes first in the input but late in the output, so the job stops before reaching it.
#[test]
fn a_bad_weight_beyond_four_gibibytes() {
    let mut model = models::ordinary();
    model.tensors.insert(0, Tensor::hole("blk.1.filler.weight", &[1 << 15, 1 << 15], F32));
    model.tensor_mut("output.weight").set(777, f32::NAN);
    assert_refused(&folder_with(&model), "Q4_0", "NaN or infinity").says("output.weight");
}

#[test]
fn a_bad_weight_on_the_gpu() {
    let Some(_) = needs::adapters() else { return };
    for (weight, cause) in [(f32::NAN, "NaN or infinity"), (3e38, "too large")] {
        let mut model = models::ordinary();
        model.tensor_mut(FFN_UP).set(777, weight);
        let scratch = folder_with(&model);
        let job = || scratch.requant("model.gguf out.gguf Q8_0 --backend gpu");
        scratch.leaves_no_trace("out.gguf", job).exits_with(FAILED_JOB).says(cause).says(FFN_UP);
    }
}

#[test]
fn an_importance_that_is_not_finite() {
    for importance in NOT_FINITE {
        let mut imatrix = Imatrix::for_model(&models::ordinary());
        imatrix.sums_mut(FFN_UP)[5] = importance;
        assert_imatrix_refused(&imatrix, "NaN or infinity");
    }
}

#[test]
fn an_imatrix_for_a_model_of_another_width() {
    let other = Transformer { width: 768, ..SHALLOW }.build();
    assert_imatrix_refused(&Imatrix::for_model(&other), "another model");
}

#[test]
fn an_imatrix_that_names_none_of_the_tensors() {
    let mut imatrix = Imatrix::for_model(&models::ordinary());
    imatrix.entries.iter_mut().for_each(|entry| entry.name.insert_str(0, "enc."));
    assert_imatrix_refused(&imatrix, "another model");
}

#[test]
fn a_truncated_imatrix() {
    let model = models::ordinary();
    let scratch = folder_with(&model);
    for write in [Imatrix::write_gguf, Imatrix::write_legacy] {
        write(&Imatrix::for_model(&model), &scratch.path("importance"));
        let bytes = scratch.read("importance");
        for length in [10, 100, bytes.len() / 2] {
            scratch.write("importance", &bytes[..length]);
            assert_refused(&scratch, "Q4_K_M --imatrix importance", "truncated").says("importance");
        }
    }
}

#[test]
fn a_model_given_as_the_imatrix() {
    assert_refused(&folder_with(&models::ordinary()), "Q4_K_M --imatrix model.gguf", "imatrix");
}

#[test]
fn a_type_that_demands_an_imatrix_without_one() {
    assert_refused(&folder_with(&models::ordinary()), "Q2_K_S", "imatrix");
}
