//! Inputs on which llama-quantize aborts or writes a broken file, and requant must not.
//!
//! Where it can, a test takes its expected tensors from the peer's output for a model that differs
//! only in what trips the peer.

use super::cases::peer_output;
use super::fixtures::file::Gguf;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::{self, FFN_UP, LLAMA, SHALLOW, Transformer};
use super::fixtures::tensor::{F16, I32, Tensor};
use super::fixtures::{folder_with, quantize};
use super::llama_cpp::LlamaCpp;
use crate::support::digests::sha256;
use crate::support::needs;
use crate::support::run::{FAILED_JOB, Run};
use crate::support::scratch::Scratch;

const ALIGNMENTS: [u32; 3] = [16, 64, 4096];
const TYPES_THAT_USE_AN_IMATRIX: [&str; 11] = [
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL",
    "IQ4_XS",
];

fn expected(case: &str) -> Gguf {
    Gguf::parse(&peer_output(case))
}

fn aligned_to(alignment: u32) -> Scratch {
    let mut model = LLAMA.build();
    model.set("general.alignment", alignment);
    folder_with(&model)
}

/// The ordinary model, and an imatrix that is zero over the first columns of [`FFN_UP`].
fn with_zero_importance(columns: usize) -> Scratch {
    let model = models::ordinary();
    let scratch = folder_with(&model);
    let mut imatrix = Imatrix::for_model(&model);
    imatrix.sums_mut(FFN_UP)[..columns].fill(0.0);
    imatrix.write_gguf(&scratch.path("imatrix.gguf"));
    scratch
}

fn quantize_with_a_warning(scratch: &Scratch, file_type: &str) -> Gguf {
    let job = format!("model.gguf out.gguf {file_type} --imatrix imatrix.gguf");
    scratch.requant_on_cpu(&job).succeeds().says("zero").says(FFN_UP);
    Gguf::parse(&scratch.read("out.gguf"))
}

#[test]
fn any_alignment_is_kept_and_obeyed() {
    let expected = expected("llama/Plain/Q3_K_M");
    for alignment in ALIGNMENTS {
        // Parsing checks every offset, and the file's length, against the key.
        let output = quantize(&aligned_to(alignment), "Q3_K_M");
        assert_eq!(output.get("general.alignment"), Some(&alignment.into()));
        assert_eq!(output.tensor_difference(&expected), None, "alignment {alignment}");
    }
}

#[test]
fn the_python_reader_finds_the_tensors_at_any_alignment() {
    const PRINT_DIGESTS: &str = "import gguf, hashlib
for tensor in gguf.GGUFReader('out.gguf').tensors:
    print(hashlib.sha256(tensor.data.tobytes()).hexdigest())";

    let Some(python) = needs::python() else { return };
    let tensors = expected("llama/Plain/Q3_K_M").tensors;
    let digests: Vec<_> = tensors.iter().map(|tensor| sha256(&tensor.data)).collect();
    for alignment in ALIGNMENTS {
        let scratch = aligned_to(alignment);
        quantize(&scratch, "Q3_K_M");
        let run = Run::of(scratch.command(&python, "-c").arg(PRINT_DIGESTS));
        assert!(run.succeeds().stdout.lines().eq(&digests), "alignment {alignment}");
    }
}

#[test]
fn an_imatrix_entry_of_zeros_counts_as_no_entry() {
    let scratch = with_zero_importance(models::ordinary().tensor(FFN_UP).shape[0]);
    for file_type in TYPES_THAT_USE_AN_IMATRIX {
        let output = quantize_with_a_warning(&scratch, file_type);
        let plain = expected(&format!("ordinary/Plain/{file_type}"));
        assert_eq!(output.tensor(FFN_UP).difference(plain.tensor(FFN_UP)), None);
    }
}

#[test]
fn a_sub_block_of_zero_importance_keeps_its_weights() {
    const COLUMNS: usize = 32;
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let scratch = with_zero_importance(COLUMNS);
    let source = models::ordinary().remove(FFN_UP);
    let first_columns = |tensor: &Tensor| -> Vec<f32> {
        tensor.values().chunks(tensor.shape[0]).flat_map(|row| row[..COLUMNS].to_vec()).collect()
    };
    let weights = first_columns(&source);
    let energy: f32 = weights.iter().map(|weight| weight * weight).sum();

    for file_type in TYPES_THAT_USE_AN_IMATRIX {
        quantize_with_a_warning(&scratch, file_type);
        let decoded = first_columns(llama.decode(&scratch, "out.gguf").tensor(FFN_UP));
        let error: f32 = weights.iter().zip(decoded).map(|(x, y)| (x - y) * (x - y)).sum();
        // Zeros would lose all of the energy. Two bits a weight lose about a tenth.
        assert!(error < 0.2 * energy, "{file_type} loses {} of the energy", error / energy);
    }
}

#[test]
fn a_four_dimensional_tensor_is_quantized_row_by_row() {
    let fold = |mut model: Gguf| {
        model.tensor_mut(FFN_UP).shape.splice(1.., [2, 2, 2]);
        model
    };
    let output = quantize(&folder_with(&fold(models::ordinary())), "Q4_K_M");
    assert_eq!(output.difference(&fold(expected("ordinary/Plain/Q4_K_M"))), None);
}

#[test]
fn an_integer_matrix_is_copied() {
    let data = (0..512_i32).flat_map(i32::to_le_bytes).collect();
    let table = Tensor { data, ..Tensor::hole("blk.0.routing.weight", &[256, 2], I32) };
    let mut model = models::ordinary();
    model.tensors.push(table.clone());

    let mut output = quantize(&folder_with(&model), "Q4_K_M");
    assert_eq!(output.remove(&table.name).difference(&table), None);
    assert_eq!(output.difference(&expected("ordinary/Plain/Q4_K_M")), None);
}

#[test]
fn pure_falls_back_as_a_mix_does_when_a_row_does_not_fit() {
    let scratch = folder_with(&Transformer { width: 576, ..SHALLOW }.build());
    for file_type in ["Q2_K", "Q3_K_S", "Q4_K_M", "Q5_K_M", "Q6_K"] {
        let output = quantize(&scratch, &format!("{file_type} --pure"));
        let mix = expected(&format!("rows-576/Plain/{file_type}"));
        assert_eq!(output.tensor(FFN_UP).difference(mix.tensor(FFN_UP)), None);
    }
}

#[test]
fn a_row_that_fits_no_block_becomes_f16() {
    let model = Transformer { width: 48, ..SHALLOW }.build();
    let scratch = folder_with(&model);
    for job in ["Q4_0", "Q8_0", "Q5_1 --pure", "Q4_K_M", "Q6_K --pure"] {
        let output = quantize(&scratch, job);
        for source in [model.tensor(FFN_UP), model.tensor("output.weight")] {
            let cast = Tensor::new(&source.name, &source.shape, F16, &source.values());
            assert_eq!(output.tensor(&source.name).difference(&cast), None, "{job}");
        }
    }
}

#[test]
fn a_weight_too_large_for_the_format_is_an_error() {
    for weight in [3e38, -1e12] {
        let mut model = models::ordinary();
        model.tensor_mut(FFN_UP).set(1000, weight);
        let scratch = folder_with(&model);
        Imatrix::for_model(&model).write_gguf(&scratch.path("imatrix.gguf"));
        for file_type in TYPES_THAT_USE_AN_IMATRIX.iter().chain(&["Q8_0", "F16"]) {
            for flags in ["", "--imatrix imatrix.gguf"] {
                let job = format!("model.gguf out.gguf {file_type} {flags}");
                let run = scratch.leaves_no_trace("out.gguf", || scratch.requant_on_cpu(&job));
                run.exits_with(FAILED_JOB).says("too large").says(FFN_UP);
            }
        }
    }
}

/// The peer looks weights up by their new names, and so drops the last blocks whichever are named.
#[test]
fn pruning_drops_the_weights_of_the_blocks_that_are_named() {
    let scratch = folder_with(&LLAMA.build());
    let output = quantize(&scratch, "Q4_0 --prune-layers 0,3,4");
    let whole = expected("llama/Plain/Q4_0");
    for (new, old) in [1, 2].into_iter().chain(5..17).enumerate() {
        for stem in ["attn_norm", "attn_v", "ffn_down"] {
            let name = |block| format!("blk.{block}.{stem}.weight");
            let renamed = Tensor { name: name(new), ..whole.tensor(&name(old)).clone() };
            assert_eq!(output.tensor(&name(new)).difference(&renamed), None);
        }
    }
}

#[test]
fn an_output_that_starts_with_a_digit_is_a_file_name() {
    let scratch = folder_with(&models::ordinary());
    scratch.requant_on_cpu("model.gguf 7b-q4.gguf Q4_0").succeeds();
    assert!(scratch.read("7b-q4.gguf") == peer_output("ordinary/Plain/Q4_0"));
}

#[test]
fn an_unknown_architecture_gets_the_usual_mix() {
    let expected = expected("llama/Plain/Q4_K_M");
    let model = Transformer { architecture: "not-invented-yet", ..LLAMA }.build();
    assert_eq!(quantize(&folder_with(&model), "Q4_K_M").tensor_difference(&expected), None);
}
