//! `--target-size`, `--target-bpw` and `--save-recipe`.

use super::fixtures::file::Gguf;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::{self, FFN_UP, LLAMA, Transformer};
use super::fixtures::tensor::Tensor;
use super::fixtures::{assert_refused, folder_with, quantize};
use super::llama_cpp::LlamaCpp;
use crate::support::run::WRONG_USAGE;
use crate::support::scratch::Scratch;
use crate::support::weights::Texture;

const PERPLEXITY: &str = "-f text -c 128 -t 1 --kl-divergence-base logits";

/// Enough tensors that one step of one of them is well under 2% of the file.
fn folder() -> Scratch {
    let model = Transformer { blocks: 6, rows: 8, texture: Texture::Ordinary, ..LLAMA }.build();
    let scratch = folder_with(&model);
    Imatrix::for_model(&model).write_gguf(&scratch.path("imatrix"));
    scratch
}

#[test]
fn a_file_is_never_over_its_target_and_within_two_percent() {
    let scratch = folder();
    for (target, options) in [(42_000, "--imatrix imatrix"), (61_803, ""), (100_001, "")] {
        quantize(&scratch, &format!("auto --target-size {target} {options}"));
        let bytes = scratch.read("out.gguf").len();
        assert!((target * 98 / 100..=target).contains(&bytes), "{bytes} for {target}");
    }
}

/// Of `model` from the logits in the file `logits`, over the file `text`.
fn kl_divergence(llama: &LlamaCpp, scratch: &Scratch, model: &str) -> f64 {
    let arguments = format!("-m {model} {PERPLEXITY} --kl-divergence");
    let mean = |_| {
        let run = llama.run(scratch, "llama-perplexity", &arguments);
        let line = run.succeeds().stdout.lines().find(|line| line.starts_with("Mean    KLD:"))?;
        line.split_whitespace().nth(2)?.parse().ok()
    };
    // On a busy machine, the program often exits before its thread for logs has printed the result.
    (0..50).find_map(mean).expect("llama-perplexity prints a mean")
}

#[test]
fn llama_cpp_finds_it_nearer_to_the_source_than_its_own_mix_of_that_size() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    // The sample is so sure of its answers that no error would show. This flattens its logits.
    let mut model = models::sample();
    (0..256).for_each(|index| model.tensor_mut("output_norm.weight").set(index, 0.25));
    let scratch = folder_with(&model);
    scratch.write("text", "Sphinx of black quartz, judge my vow. ".repeat(8));
    llama.run(&scratch, "llama-perplexity", &format!("-m model.gguf {PERPLEXITY}")).succeeds();
    let ratios = ["Q3_K_M", "Q4_K_M", "Q5_K_M"].map(|mix| {
        let size = llama.quantize(&scratch, "", "model.gguf", mix).len();
        quantize(&scratch, &format!("auto --target-size {size}"));
        assert!(scratch.read("out.gguf").len() <= size);
        let [ours, theirs] =
            ["out.gguf", "peer.gguf"].map(|it| kl_divergence(&llama, &scratch, it));
        ours / theirs
    });
    let geometric_mean = ratios.iter().product::<f64>().cbrt();
    assert!(geometric_mean < 0.9 && ratios.iter().all(|&ratio| ratio < 1.1), "{ratios:?}");
}

#[test]
fn bits_per_weight_count_every_tensor_and_a_set_format_stays() {
    let scratch = folder();
    for target in [4.2, 6.5] {
        let output =
            quantize(&scratch, &format!("auto --target-bpw {target} --tensor-type 0.ffn_up=F16"));
        let total = |count: fn(&Tensor) -> usize| output.tensors.iter().map(count).sum::<usize>();
        let bits = 8.0 * total(Tensor::byte_count) as f64 / total(Tensor::weight_count) as f64;
        assert!((0.98 * target..=target).contains(&bits), "{bits} for {target}");
        assert_eq!(output.tensor(FFN_UP).dtype.name, "F16");
    }
}

#[test]
fn no_bytes_are_spent_on_a_tensor_that_every_format_holds_exactly() {
    let mut model = models::ordinary();
    model.tensor_mut(FFN_UP).data.fill(0);
    let output = quantize(&folder_with(&model), "auto --target-bpw 6");
    assert_eq!(output.tensor(FFN_UP).dtype.name, "Q2_K");
}

#[test]
fn a_saved_recipe_reproduces_the_bytes() {
    let scratch = folder();
    for options in ["", "--imatrix imatrix", "--prune-layers 1", "--output-tensor-type Q5_0"] {
        let chosen =
            quantize(&scratch, &format!("auto --target-bpw 3.6 --save-recipe mix.toml {options}"));
        let again = quantize(&scratch, &format!("auto --recipe mix.toml {options}"));
        assert_eq!(again.difference(&chosen), None, "{options}");
    }
}

#[test]
fn a_refusal_names_the_smallest_target_that_can_be_met() {
    let scratch = folder_with(&models::ordinary());
    let job =
        |size| scratch.requant_on_cpu(&format!("model.gguf out.gguf auto --target-size {size}"));
    // Without an imatrix, no candidate is smaller than Q2_K.
    quantize(&scratch, "Q2_K --pure");
    let smallest = scratch.read("out.gguf");
    for size in [1, smallest.len() - 1] {
        let run = scratch.leaves_no_trace("out.gguf", || job(size));
        run.exits_with(WRONG_USAGE).says(&format!("{} bytes", smallest.len())).says("--imatrix");
    }
    job(smallest.len()).succeeds();
    let output = Gguf::parse(&scratch.read("out.gguf"));
    assert_eq!(output.tensor_difference(&Gguf::parse(&smallest)), None);
}

#[test]
fn a_target_beyond_the_source_keeps_its_formats_and_warns() {
    let model = models::ordinary();
    let scratch = folder_with(&model);
    scratch.requant_on_cpu("model.gguf out.gguf auto --target-size 1G").succeeds().says("target");
    assert!(Gguf::parse(&scratch.read("out.gguf")).tensor(FFN_UP) == model.tensor(FFN_UP));
}

#[test]
fn a_target_requantizes_only_when_allowed() {
    let scratch = folder_with(&quantize(&folder_with(&models::ordinary()), "Q8_0"));
    assert_refused(&scratch, "auto --target-bpw 5", "--allow-requantize");
    quantize(&scratch, "auto --target-bpw 5 --allow-requantize");
}

#[test]
fn options_that_contradict_a_target_are_refused() {
    let scratch = folder_with(&models::ordinary());
    for (arguments, cause) in [
        ("auto", "needs --target-size"),
        ("Q4_K_M --target-bpw 4", "the type must be auto"),
        ("auto --target-bpw 4 --target-size 1M", "--target-size"),
        ("auto --target-bpw 4 --pure", "--pure"),
        ("auto --target-bpw nan", "positive"),
        ("auto --target-bpw 1 --save-recipe mix.toml", "no mix"),
        ("auto --target-bpw 4 --save-recipe ./out.gguf", "--save-recipe names"),
    ] {
        let job = || scratch.requant_on_cpu(&format!("model.gguf out.gguf {arguments}"));
        scratch.leaves_no_trace("out.gguf", job).exits_with(WRONG_USAGE).says(cause);
    }
    let list = scratch.requant_on_cpu("model.gguf out/ auto,Q8_0 --target-bpw 4");
    list.exits_with(WRONG_USAGE).says("one type");
}
