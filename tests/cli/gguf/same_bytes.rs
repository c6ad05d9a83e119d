//! Whole files against llama-quantize's.

use super::cases::{Case, DIGESTS};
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
