//! What a new user is told after a mistake, and while they wait.

use serde_json::json;

use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::FFN_UP;
use super::fixtures::{assert_refused, folder_with, folder_with_text, models};
use crate::support::run::{FAILED_JOB, WRONG_USAGE};

#[test]
fn a_mistaken_word_leads_to_the_right_one() {
    let scratch = folder_with(&models::ordinary());
    for (arguments, advice) in [
        ("model.gguf Q4KM", "did you mean Q4_K_M?"),
        ("types gptq", "W4A16_GPTQ"),
        ("types awq", "W4A16_AWQ"),
        ("inspct model.gguf", "`requant inspect`"),
        ("--quiet inspct model.gguf", "`requant inspect`"),
        ("model.gguf Q4KM 4", "'Q4KM' is not a type"),
        ("quantize model.gguf Q4_0", "`requant INPUT [OUTPUT] TYPE`"),
        ("model.gguf out.gguf", "`requant types`"),
        ("model.gguf out.gguf Q4_0 -o other.gguf", "with -o"),
    ] {
        scratch.requant(arguments).exits_with(WRONG_USAGE).says(advice);
    }
}

#[test]
fn the_advice_for_a_missing_imatrix_works() {
    let scratch = folder_with_text(&models::sample());
    let advice = "`requant calibrate MODEL -o imatrix.gguf`";
    assert_refused(&scratch, "IQ2_M", "IQ2_M needs an imatrix").says(advice);
    assert_refused(&scratch, "IQ2_M --imatrix text.txt", "it is text").says(advice);
    scratch.requant_on_cpu("calibrate model.gguf --chunks 2 -o imatrix.gguf").succeeds();
    scratch.requant_on_cpu("model.gguf out.gguf IQ2_M --imatrix imatrix.gguf").succeeds();
    assert_refused(&scratch, "Q4_0 --calibration imatrix.gguf", "an imatrix to --imatrix");
}

#[test]
fn every_command_that_writes_takes_an_output_flag() {
    let scratch = folder_with(&models::ordinary());
    for (arguments, written) in [
        ("model.gguf Q4_0 -o one.gguf", "one.gguf"),
        ("batch Q4_0 model.gguf -o many", "many/model-Q4_0.gguf"),
        ("compare model.gguf one.gguf -o page.html", "page.html"),
    ] {
        scratch.requant_on_cpu(arguments).succeeds();
        assert!(scratch.path(written).is_file(), "{arguments}");
    }
}

#[test]
fn each_stage_is_named() {
    let model = models::sample();
    let scratch = folder_with_text(&model);
    Imatrix::for_model(&model).write_gguf(&scratch.path("imatrix"));
    for (arguments, stages) in [
        ("model.gguf out.gguf auto --target-bpw 5", &["trying formats", "encoding"][..]),
        ("compare model.gguf out.gguf", &["comparing"]),
        ("calibrate model.gguf text.txt -o measured", &["calibrating layer 1 of"]),
        (
            "model.gguf out.gguf Q4_0 --calibration text.txt",
            &["calibrating", "factoring", "encoding"],
        ),
    ] {
        let run = scratch.requant_on_cpu(&format!("{arguments} --verbose"));
        for stage in stages {
            assert!(run.succeeds().stderr.lines().any(|line| line.starts_with(stage)), "{run}");
        }
    }
}

#[test]
fn a_failure_is_a_json_document() {
    let mut model = models::ordinary();
    let scratch = folder_with(&model);
    let whole = scratch.read("model.gguf");
    scratch.write("cut.gguf", &whole[..whole.len() - 100]);
    model.tensor_mut(FFN_UP).set(3, f32::NAN);
    model.write(&scratch.path("nan.gguf"));

    for (arguments, status, expected) in [
        ("model.gguf Q9", WRONG_USAGE, json!(["usage", null, null])),
        ("model.gguf Q4_0 --no-such-flag", WRONG_USAGE, json!(["usage", null, null])),
        ("inspect missing.gguf", FAILED_JOB, json!(["read", "missing.gguf", null])),
        ("model.gguf model.gguf Q4_0", FAILED_JOB, json!(["write", "model.gguf", null])),
        ("cut.gguf Q4_0", FAILED_JOB, json!(["input", "cut.gguf", "output.weight"])),
        ("nan.gguf Q4_0", FAILED_JOB, json!(["input", "nan.gguf", FFN_UP])),
    ] {
        let run = scratch.requant_on_cpu(&format!("{arguments} --json"));
        let error = &run.exits_with(status).json()["error"];
        assert_eq!(json!([error["kind"], error["path"], error["tensor"]]), expected, "{run}");
        run.says(error["message"].as_str().filter(|it| !it.is_empty()).unwrap());
    }

    let run = scratch.requant("calibrate model.gguf --json");
    assert!(run.json()["error"]["message"].as_str().unwrap().contains("--output <FILE>"), "{run}");

    let run = scratch.requant_on_cpu("batch Q4_0 out nan.gguf --json");
    assert_eq!(run.exits_with(FAILED_JOB).json()["jobs"][0]["failure"]["tensor"], FFN_UP);
}
