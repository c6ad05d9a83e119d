//! Whole files against llama-quantize's.

use super::cases::{Case, DIGESTS, peer_output};
use super::fixtures::file::Gguf;
use super::fixtures::tensor::{F32, Tensor};
use super::fixtures::{folder_with, models, quantize};
use super::llama_cpp::LlamaCpp;
use crate::support::digests::sha256;

#[test]
fn every_case_has_the_digest_on_record() {
    let failures: Vec<_> =
        Case::all().filter_map(|case| case.check("--backend cpu").err()).collect();
    assert!(failures.is_empty(), "{} cases differ:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn digests_are_those_of_llama_quantize() {
    let Some(llama) = LlamaCpp::reference_build_or_skip() else { return };
    let live = Case::all().map(|case| (case.name.clone(), sha256(&case.run_peer(&llama))));
    DIGESTS.check_or_record(&live.collect());
}

#[test]
fn threads_do_not_change_the_bytes() {
    let case = Case::named("4-experts/WithImatrix/Q5_K_M");
    for threads in ["1", "3", "--threads 16"] {
        case.assert_same_bytes(&format!("{threads} --backend cpu"));
    }
}

#[test]
fn tensors_beyond_four_gibibytes_are_read_from_the_right_place() {
    let mut model = models::ordinary();
    model.tensors.insert(0, Tensor::hole("filler.weight", &[1 << 15, 1 << 15], F32));

    let mut output = quantize(&folder_with(&model), "Q4_0");
    assert_eq!(output.remove("filler.weight").dtype.name, "Q4_0");
    assert_eq!(output.difference(&Gguf::parse(&peer_output("ordinary/Plain/Q4_0"))), None);
}
