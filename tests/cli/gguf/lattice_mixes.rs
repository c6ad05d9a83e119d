//! The type that each tensor gets in a lattice mix.
//!
//! The blocks of these mixes are requant's own, so the record holds digests of the peer's choices
//! rather than of its files.

use std::collections::BTreeMap;

use super::fixtures::folder_with;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::{LLAMA, SHALLOW, Transformer};
use super::llama_cpp::LlamaCpp;
use super::plan::Plan;
use crate::support::digests::{Digests, sha256};
use crate::support::scratch::Scratch;

const DIGESTS: &str = "tests/cli/gguf/digests/lattice_mixes.sha256";

/// The mixes to plan, under each set of flags.
const MIXES: [(&str, &str); 2] = [
    ("--imatrix imatrix.gguf", "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS IQ3_S IQ3_M"),
    ("", "IQ3_S IQ3_M"),
];

const MODELS: [(&str, Transformer); 8] = [
    ("llama", LLAMA),
    ("tied-and-grouped", Transformer { tied_embeddings: true, kv_heads: 2, ..LLAMA }),
    ("falcon", Transformer { architecture: "falcon", fused_qkv: true, ..LLAMA }),
    ("4-experts", Transformer { experts: 4, ..LLAMA }),
    ("8-experts", Transformer { experts: 8, ..LLAMA }),
    ("llama-70b", Transformer { blocks: 80, kv_heads: 1, ..LLAMA }),
    // Only the rows of `ffn_down` fit a lattice block.
    ("rows-384", Transformer { width: 384, ..LLAMA }),
    ("shallow", SHALLOW),
];

/// Calls `visit` with the name, folder, flags and mix of each job.
fn for_each_job(mut visit: impl FnMut(String, &Scratch, &str, &str)) {
    for (model_name, transformer) in MODELS {
        let model = transformer.build();
        let scratch = folder_with(&model);
        Imatrix::for_model(&model).write_gguf(&scratch.path("imatrix.gguf"));
        for (flags, mixes) in MIXES {
            let options = if flags.is_empty() { "Plain" } else { "WithImatrix" };
            for mix in mixes.split(' ') {
                visit(format!("{model_name}/{options}/{mix}"), &scratch, flags, mix);
            }
        }
    }
}

fn listing(choices: &[(String, String)]) -> String {
    choices.iter().map(|(name, tensor_type)| format!("{name} {tensor_type}\n")).collect()
}

#[test]
fn every_tensor_gets_the_type_on_record() {
    let digests = Digests::load(DIGESTS);
    for_each_job(|job, scratch, flags, mix| {
        let tensors = Plan::of(scratch, &format!("{mix} {flags}")).tensors;
        let choices: Vec<_> = tensors.into_iter().map(|choice| (choice.name, choice.to)).collect();
        if digests.matches(&job, listing(&choices).as_bytes()) {
            return;
        }
        if let Some(llama) = LlamaCpp::installed() {
            for (found, expected) in choices.iter().zip(&llama.plan(scratch, flags, mix)) {
                assert_eq!(found, expected, "{job}");
            }
        }
        panic!("{job}: the digest differs");
    });
}

#[test]
fn digests_are_those_of_llama_quantize() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let mut live = BTreeMap::new();
    for_each_job(|job, scratch, flags, mix| {
        live.insert(job, sha256(listing(&llama.plan(scratch, flags, mix)).as_bytes()));
    });
    Digests::load(DIGESTS).check_or_record(&live);
}
