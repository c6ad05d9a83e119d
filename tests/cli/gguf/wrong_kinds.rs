//! A metadata value of the wrong kind is used or refused. A default never takes its place.

use super::fixtures::file::{Gguf, Value};
use super::fixtures::models::{self, LLAMA};
use super::fixtures::{assert_refused, folder_with, folder_with_text, quantize};
use crate::support::run::FAILED_JOB;

const I32: u32 = 5;
const U64: u32 = 10;

fn not_counts() -> [Value; 4] {
    ["2".into(), 2.5.into(), Value(I32, (-2i32).to_le_bytes().into()), Value::array([""; 0])]
}

fn with(mut model: Gguf, key: &str, value: impl Into<Value>) -> Gguf {
    model.set(key, value);
    model
}

#[test]
fn a_mix_refuses_what_is_no_count_until_an_override_replaces_it() {
    let keys = ["block_count", "attention.head_count", "attention.head_count_kv", "expert_count"];
    for (key, value) in keys.map(|key| format!("llama.{key}")).iter().zip(not_counts()) {
        let scratch = folder_with(&with(LLAMA.build(), key, value));
        assert_refused(&scratch, "Q2_K", key).says("--override-kv");
        let mended = quantize(&scratch, &format!("Q2_K --override-kv {key}=int:8"));
        let expected = quantize(&folder_with(&with(LLAMA.build(), key, 8)), "Q2_K");
        assert_eq!(mended.tensor_difference(&expected), None, "{key}");
    }
}

#[test]
fn a_count_may_be_any_integer() {
    let model = with(LLAMA.build(), "llama.block_count", Value(U64, 17u64.to_le_bytes().into()));
    let expected = quantize(&folder_with(&LLAMA.build()), "Q4_K_M");
    assert_eq!(quantize(&folder_with(&model), "Q4_K_M").tensor_difference(&expected), None);
}

#[test]
fn other_keys_that_steer_a_job_are_refused_too() {
    for (key, job) in [
        ("llama.block_count", "Q4_K_M --recipe acestep"),
        ("llama.block_count", "Q8_0 --recipe generic --prune-layers 0"),
        ("general.architecture", "Q8_0"),
        ("split.count", "Q8_0"),
    ] {
        assert_refused(&folder_with(&with(models::ordinary(), key, 2.5)), job, key);
    }
}

#[test]
fn calibration_refuses_a_hyperparameter_of_the_wrong_kind() {
    for (key, value) in [
        ("rope.freq_base", "500000".into()),
        ("rope.freq_base", f32::NAN.into()),
        ("rope.freq_base", Value::array([1e4, 1e6])),
        ("rope.dimension_count", 16.5.into()),
        ("rope.scaling.type", 2.into()),
        ("rope.scaling.factor", "4".into()),
        ("attention.head_count_kv", "2".into()),
        ("attention.key_length", "32".into()),
        ("attention.causal", 0.into()),
        ("attention.scale", "0.5".into()),
        ("expert_count", "8".into()),
    ] {
        let key = format!("llama.{key}");
        let scratch = folder_with_text(&with(models::sample(), &key, value));
        let job = || scratch.requant_on_cpu("calibrate model.gguf text.txt -o imatrix.gguf");
        scratch.leaves_no_trace("imatrix.gguf", job).exits_with(FAILED_JOB).says(&key);
    }
}
