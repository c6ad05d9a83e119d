//! The model in `samples/`, and llama.cpp running what requant makes of it.

use super::fixtures::file::{Gguf, Value};
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::sample;
use super::fixtures::{folder_with, quantize};
use super::llama_cpp::LlamaCpp;
use crate::support::needs;
use crate::support::run::Run;
use crate::support::scratch::Scratch;

const GENERATOR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/generate.py");

/// The sample is wired to answer each byte with the next.
const ALPHABET: &str = "abcdefghijklmnopqrstuvwxyz";

fn recite(llama: &LlamaCpp, scratch: &Scratch) -> String {
    llama.complete(scratch, "out.gguf", "a", ALPHABET.len() - 1)
}

#[test]
fn the_sample_is_what_its_script_writes() {
    let Some(python) = needs::python() else { return };
    let scratch = Scratch::new();
    Run::of(scratch.command(python, "").args([GENERATOR, "fresh.gguf"])).succeeds();
    assert_eq!(Gguf::parse(&scratch.read("fresh.gguf")).difference(&sample()), None);
}

#[test]
fn llama_cpp_runs_the_quantized_sample() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let scratch = folder_with(&sample());
    for file_type in ["Q4_K_M", "Q2_K", "Q5_1", "Q4_K_M --effort fast", "IQ4_XS --effort fast"] {
        quantize(&scratch, file_type);
        assert_eq!(recite(&llama, &scratch), ALPHABET, "{file_type}");
    }
}

#[test]
fn llama_cpp_runs_a_lattice_mix() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let model = sample();
    let scratch = folder_with(&model);
    Imatrix::for_model(&model).write_gguf(&scratch.path("imatrix.gguf"));
    quantize(&scratch, "IQ2_M --imatrix imatrix.gguf");
    assert_eq!(recite(&llama, &scratch), ALPHABET);
}

/// llama.cpp refuses an array that is not as long as the model is deep.
#[test]
fn llama_cpp_runs_a_pruned_model_that_has_per_block_arrays() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let mut model = sample();
    let key = "llama.feed_forward_length";
    let length = model.get(key).unwrap().clone();
    model.set(key, Value::array([length.clone(), length]));
    let scratch = folder_with(&model);
    quantize(&scratch, "Q8_0 --prune-layers 0");
    assert_eq!(recite(&llama, &scratch), ALPHABET);
}

#[test]
fn llama_cpp_runs_an_output_with_a_wider_alignment() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let mut model = sample();
    model.set("general.alignment", 4096);
    let scratch = folder_with(&model);
    quantize(&scratch, "Q4_K_M");
    assert_eq!(recite(&llama, &scratch), ALPHABET);
}

#[test]
fn an_imatrix_from_llama_imatrix_gives_the_same_bytes() {
    let Some(llama) = LlamaCpp::reference_build_or_skip() else { return };
    let scratch = folder_with(&sample());
    scratch.write("text.txt", "Sphinx of black quartz, judge my vow. ".repeat(5));
    llama.collect_imatrix(&scratch, "model.gguf", "text.txt", "imatrix.gguf");

    let expected = llama.quantize(&scratch, "--imatrix imatrix.gguf", "model.gguf", "Q3_K_M");
    let output = quantize(&scratch, "Q3_K_M --imatrix imatrix.gguf");
    assert_eq!(output.difference(&Gguf::parse(&expected)), None);
}

#[test]
fn llama_cpp_runs_a_model_from_its_shards() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let scratch = folder_with(&sample());
    scratch.requant_on_cpu("model.gguf out.gguf Q8_0 --split-max-size 600K").succeeds();
    let text = llama.complete(&scratch, "out-00001-of-00002.gguf", "a", ALPHABET.len() - 1);
    assert_eq!(text, ALPHABET);
}
