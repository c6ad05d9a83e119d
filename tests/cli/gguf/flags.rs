//! llama-quantize's flags, where requant refuses, warns or does better. The table of cases holds
//! the rest of their behaviour.

use super::cases::DIGESTS;
use super::fixtures::file::Value;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::{self, FFN_UP, LLAMA, Transformer};
use super::fixtures::{assert_refused, folder_with, quantize};
use super::plan::Plan;
use crate::support::run::{Run, WRONG_USAGE};
use crate::support::scratch::Scratch;
use crate::support::text;

/// The ordinary model, and an imatrix for all of it but `absent`.
fn with_imatrix_lacking(absent: &str) -> Scratch {
    let model = models::ordinary();
    let scratch = folder_with(&model);
    let mut imatrix = Imatrix::for_model(&model);
    imatrix.entries.retain(|entry| entry.name != absent);
    imatrix.write_gguf(&scratch.path("imatrix.gguf"));
    scratch
}

/// The `--tensor-type` that a refusal proposes, as a shell would pass it on.
#[track_caller]
fn proposed_override(refusal: &Run) -> String {
    let mut words = refusal.stderr.split("--tensor-type ").skip(1);
    let proposal = words.next().and_then(|rest| rest.split_whitespace().next());
    let proposal = proposal.unwrap_or_else(|| panic!("no proposal in {refusal}"));
    format!("--tensor-type {}", proposal.trim_matches(['`', '\'', '"', '.', ',']))
}

#[test]
fn an_absent_imatrix_entry_is_refused_with_an_override_that_mends_it() {
    let scratch = with_imatrix_lacking(FFN_UP);
    for file_type in ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_S", "IQ2_M", "IQ3_XXS", "Q2_K_S"] {
        let job = format!("{file_type} --imatrix imatrix.gguf");
        assert_refused(&scratch, &format!("{job} --dry-run"), FFN_UP);
        let mend = proposed_override(&assert_refused(&scratch, &job, FFN_UP));

        let output = quantize(&scratch, &format!("{job} {mend}"));
        let sibling = output.tensor("blk.1.ffn_up.weight");
        assert_ne!(output.tensor(FFN_UP).dtype, sibling.dtype, "{mend} catches too much");
    }
}

#[test]
fn an_entry_that_a_filter_removes_is_absent() {
    let scratch = with_imatrix_lacking("nothing");
    let job = "IQ2_XS --imatrix imatrix.gguf --exclude-weights blk.0.ffn_up --dry-run";
    assert_refused(&scratch, job, FFN_UP);
}

#[test]
fn the_mixes_that_need_an_imatrix_are_refused_without_one() {
    let scratch = folder_with(&LLAMA.build());
    for file_type in "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS".split(' ') {
        assert_refused(&scratch, file_type, "imatrix");
        assert_refused(&scratch, &format!("{file_type} --dry-run"), "imatrix");
    }
    assert_refused(&scratch, "Q4_0 --tensor-type ffn_up=iq2_xxs", "imatrix");
}

#[test]
fn requantizing_warns_of_the_loss() {
    let scratch = folder_with(&models::ordinary());
    let job = "model.gguf out.gguf Q4_0 --allow-requantize";
    let from_floats = scratch.requant_on_cpu(job);
    assert!(!from_floats.succeeds().stderr.contains("loss"), "{from_floats}");

    quantize(&scratch, "Q8_0").write(&scratch.path("model.gguf"));
    scratch.requant_on_cpu(job).succeeds().says("loss");
}

#[test]
fn pruning_shortens_the_arrays_that_have_an_item_per_block() {
    let per_block = ["llama.attention.head_count_kv", "llama.feed_forward_length"];
    // These are as long as the model is deep only by chance.
    let others = ["llama.rope.dimension_sections", "tokenizer.ggml.token_type"];
    let mut model = Transformer { blocks: 4, ..LLAMA }.build();
    for key in per_block.iter().chain(&others) {
        model.set(key, Value::array([8, 4, 2, 1]));
    }

    let output = quantize(&folder_with(&model), "Q8_0 --prune-layers 0,2");
    assert_eq!(output.get("llama.block_count"), Some(&2.into()));
    for key in per_block {
        assert_eq!(output.get(key), Some(&Value::array([4, 1])), "{key}");
    }
    for key in others {
        assert_eq!(output.get(key), model.get(key), "{key}");
    }
}

#[test]
fn a_tensor_type_file_reads_the_same_however_it_was_saved() {
    const TYPES: &str = "ffn_up=q5_1\nattn_q=q6_k\n";
    let scratch = folder_with(&models::ordinary());
    let expected = quantize(&scratch, "Q4_0 --tensor-type ffn_up=q5_1 --tensor-type attn_q=q6_k");
    for contents in [text::from_windows(TYPES), TYPES.to_uppercase()] {
        scratch.write("types.txt", &contents);
        let output = quantize(&scratch, "Q4_0 --tensor-type-file types.txt");
        assert_eq!(output.difference(&expected), None, "{contents:?}");
    }
}

#[test]
fn a_tensor_type_file_that_cannot_be_read_is_named() {
    let scratch = folder_with(&models::ordinary());
    let job = "Q4_0 --tensor-type-file types.txt";
    assert_refused(&scratch, job, "types.txt");
    scratch.write("types.txt", &text::utf16("ffn_up=q5_1\n")[2..]);
    assert_refused(&scratch, job, "types.txt").says("UTF-8");
    scratch.write("types.txt", "ffn_up=q5_1\nffn_down=q9_z\n");
    assert_refused(&scratch, job, "types.txt").says("line 2");
}

#[test]
fn a_tensor_type_is_given_as_the_reason() {
    let plan = Plan::of(&folder_with(&models::ordinary()), "Q4_0 --tensor-type ffn_up=q8_0");
    assert!(plan.tensor(FFN_UP).reason.contains("--tensor-type"), "{:?}", plan.tensor(FFN_UP));
}

#[test]
fn a_malformed_flag_is_wrong_usage() {
    let scratch = with_imatrix_lacking("nothing");
    for flags in [
        "--tensor-type ffn_up",
        "--tensor-type ffn_up=",
        "--tensor-type =q8_0",
        "--tensor-type ffn_up=q9_z",
        "--tensor-type ffn_(up=q8_0",
        "--output-tensor-type q9_z",
        "--token-embedding-type q9_z",
        "--prune-layers one",
        "--prune-layers=-1",
        "--max-buffer-size lots",
        "--override-kv key",
        "--override-kv key=7",
        "--override-kv key=word:7",
        "--override-kv key=int:seven",
        "--override-kv key=float:half",
        "--override-kv key=bool:maybe",
        "--imatrix imatrix.gguf --include-weights attn --exclude-weights ffn",
    ] {
        let job = || scratch.requant_on_cpu(&format!("model.gguf out.gguf Q4_0 {flags}"));
        scratch.leaves_no_trace("out.gguf", job).exits_with(WRONG_USAGE);
    }
}

#[test]
fn the_first_match_wins_across_flags_and_files() {
    let scratch = folder_with(&models::ordinary());
    scratch.write("types.txt", r"blk\.[[:digit:]]\.ffn_up=q8_0");
    let (file, flag) = ("--tensor-type-file types.txt", "--tensor-type ffn_=q5_0");
    for (flags, expected) in
        [(format!("{file} {flag}"), "Q8_0"), (format!("{flag} {file}"), "Q5_0")]
    {
        assert!(
            Plan::of(&scratch, &format!("Q4_0 {flags}")).names_in(expected).contains(&FFN_UP),
            "{flags}"
        );
    }
}

#[test]
fn a_negative_thread_count_and_an_empty_imatrix_mean_the_defaults() {
    let scratch = folder_with(&models::ordinary());
    let expected = quantize(&scratch, "Q4_0");
    assert_eq!(quantize(&scratch, "Q4_0 -1 --imatrix=").difference(&expected), None);
}

#[test]
fn a_buffer_size_in_mebibytes_changes_nothing() {
    let scratch = folder_with(&models::ordinary());
    let job = "--max-buffer-size 512 model.gguf out.gguf Q4_K_M 2";
    scratch.requant_on_cpu(job).succeeds();
    assert!(DIGESTS.matches("ordinary/Plain/Q4_K_M", &scratch.read("out.gguf")));
}

#[test]
fn only_a_single_stack_of_layers_can_be_pruned() {
    let mut model = models::ordinary();
    model.tensor_mut(FFN_UP).name = format!("enc.{FFN_UP}");
    assert_refused(&folder_with(&model), "Q4_0 --prune-layers 1", "one stack");
}
