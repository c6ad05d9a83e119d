//! The names of the types: ipex-llm's aliases, and the list that `requant types` prints.

use serde_json::Value;

use super::fixtures::imatrix::Imatrix;
use super::fixtures::tensor::Dtype;
use super::fixtures::{folder_with, models, quantize};
use crate::support::run::{WRONG_USAGE, items};
use crate::support::scratch::Scratch;

const ALIASES: [(&str, &str); 13] = [
    ("sym_int4", "Q4_0"),
    ("woq_int4", "Q4_0"),
    ("asym_int4", "Q4_1"),
    ("sym_int5", "Q5_0"),
    ("asym_int5", "Q5_1"),
    ("sym_int8", "Q8_0"),
    ("fp16", "F16"),
    ("gguf_q4k_s", "Q4_K_S"),
    ("gguf_q4k_m", "Q4_K_M"),
    ("gguf_iq1_s", "IQ1_S"),
    ("gguf_iq1_m", "IQ1_M"),
    ("gguf_iq2_xxs", "IQ2_XXS"),
    ("gguf_iq2_xs", "IQ2_XS"),
];

/// Between them, every type that llama-quantize lists.
const NEED_AN_IMATRIX: &str = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS Q2_K_S";
const NEED_NONE: &str = "F32 F16 BF16 COPY Q1_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_S Q3_K_M Q3_K_L
    Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K IQ3_S IQ3_M IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4_MOE Q2_0";

fn listed(arguments: &str) -> Vec<Value> {
    let report = Scratch::new().requant(&format!("types {arguments} --json")).succeeds().json();
    items(&report["types"]).to_vec()
}

#[track_caller]
fn entry<'a>(types: &'a [Value], name: &str) -> &'a Value {
    types.iter().find(|entry| entry["name"] == name).expect(name)
}

/// Whether a JSON array holds a word, in any letter case.
fn holds(array: &Value, word: &str) -> bool {
    items(array).iter().any(|item| item.as_str().unwrap().eq_ignore_ascii_case(word))
}

#[test]
fn an_alias_gives_the_bytes_of_its_type() {
    let model = models::ordinary();
    let scratch = folder_with(&model);
    Imatrix::for_model(&model).write_gguf(&scratch.path("imatrix.gguf"));
    let output = |name| quantize(&scratch, &format!("{name} --imatrix imatrix.gguf"));
    for (alias, name) in ALIASES {
        assert_eq!(output(alias).difference(&output(name)), None, "{alias}");
    }
}

#[test]
fn every_type_of_llama_quantize_is_listed_with_its_need_for_an_imatrix() {
    let types = listed("");
    for (names, needs_imatrix) in [(NEED_AN_IMATRIX, true), (NEED_NONE, false)] {
        for entry in names.split_whitespace().map(|name| entry(&types, name)) {
            assert_eq!(entry["needs_imatrix"], needs_imatrix, "{entry}");
            assert!(holds(&entry["containers"], "GGUF"), "{entry}");
            assert!(entry["description"].as_str().is_some_and(|text| !text.is_empty()), "{entry}");
        }
    }
}

#[test]
fn the_bits_per_weight_are_those_of_the_block() {
    let types = listed("");
    for name in
        "F32 BF16 Q1_0 Q2_0 Q4_0 Q5_1 Q8_0 Q6_K IQ1_S IQ2_XXS IQ4_NL IQ4_XS TQ1_0".split(' ')
    {
        let Dtype { block_bytes, block_weights, .. } = Dtype::named(name);
        let expected = 8.0 * block_bytes as f64 / block_weights as f64;
        let listed = entry(&types, name)["bits_per_weight"].as_f64().unwrap();
        assert!((listed - expected).abs() < 0.01, "{name} has {expected} bits, not {listed}");
    }
}

#[test]
fn a_type_is_looked_up_by_name_or_alias() {
    for (alias, name) in ALIASES {
        let types = listed(alias);
        assert!(holds(&entry(&types, name)["aliases"], alias), "{types:?}");
        assert!(types.iter().all(|entry| entry["name"] != "Q6_K"), "{types:?}");
    }
    let names: Vec<_> = listed("iq4_xs").iter().map(|entry| entry["name"].clone()).collect();
    assert_eq!(names, ["IQ4_XS"]);
}

#[test]
fn the_table_shows_every_type_and_alias() {
    let run = Scratch::new().requant("types");
    run.succeeds();
    let names = NEED_AN_IMATRIX.split(' ').chain(NEED_NONE.split_whitespace());
    for word in names.chain(ALIASES.map(|(alias, _)| alias)) {
        assert!(run.stdout.contains(word), "{word} is missing from {run}");
    }
}

#[test]
fn looking_up_an_unknown_type_is_wrong_usage() {
    Scratch::new().requant("types Q9_Z").exits_with(WRONG_USAGE).says("Q9_Z");
}
