//! What a run tells the user: the summary, `--json`, `--dry-run`, `--quiet` and `--verbose`.

use serde_json::{Value, json};

use super::cases::peer_output;
use super::fixtures::file::Gguf;
use super::fixtures::folder_with;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::{self, FFN_UP};
use super::fixtures::tensor::{BF16, F32, Tensor};
use crate::support::run::{FAILED_JOB, Run, items};
use crate::support::weights::Texture;

/// Checks a report on the ordinary model in Q4_K_M against the file that the peer writes.
fn assert_describes_the_peers_output(report: &Value) {
    let (source, bytes) = (models::ordinary(), peer_output("ordinary/Plain/Q4_K_M"));
    let tensors = Gguf::parse(&bytes).tensors;
    let [output] = items(&report["outputs"]) else { panic!("not one output: {report}") };
    assert_eq!(output["path"], "out.gguf");
    assert_eq!(output["type"], "Q4_K_M");
    assert_eq!(output["bytes"], bytes.len());

    let total = |measure: fn(&Tensor) -> usize| tensors.iter().map(measure).sum::<usize>() as f64;
    let bits_per_weight = 8.0 * total(Tensor::byte_count) / total(Tensor::weight_count);
    let reported = output["bits_per_weight"].as_f64().unwrap();
    assert!((reported - bits_per_weight).abs() < 0.01, "{reported}, expected {bits_per_weight}");

    assert_eq!(items(&output["tensors"]).len(), tensors.len());
    for (row, tensor) in items(&output["tensors"]).iter().zip(&tensors) {
        assert!(row["reason"].as_str().is_some_and(|reason| !reason.is_empty()), "{row}");
        let expected = json!({
            "name": tensor.name,
            "shape": tensor.shape,
            "from": source.tensor(&tensor.name).dtype.name,
            "to": tensor.dtype.name,
            "bytes": tensor.byte_count(),
        });
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(row[field], *value, "{field} of {row}");
        }
    }
}

#[test]
fn json_describes_the_run() {
    let scratch = folder_with(&models::ordinary());
    let report = scratch.requant_on_cpu("model.gguf out.gguf Q4_K_M --json").succeeds().json();
    assert_describes_the_peers_output(&report);
    assert_eq!(report["input"], "model.gguf");
    assert_eq!(report["input_bytes"], scratch.read("model.gguf").len());
    assert_eq!(report["dry_run"], false);
    assert_eq!(report["backend"], "cpu");
    assert_eq!(report.get("device"), Some(&Value::Null));
    assert_eq!(report["redone_on_cpu"], 0);
    assert_eq!(report["warnings"], json!([]));
    assert!(report["seconds"].is_number());
}

#[test]
fn a_dry_run_predicts_the_output_and_writes_nothing() {
    let scratch = folder_with(&models::ordinary());
    let job = || scratch.requant("model.gguf out.gguf Q4_K_M --dry-run --json");
    let report = scratch.leaves_no_trace("out.gguf", job).succeeds().json();
    assert_describes_the_peers_output(&report);
    assert_eq!(report["dry_run"], true);
    assert_eq!(report.get("backend"), Some(&Value::Null));
}

#[test]
fn a_dry_run_counts_sizes_beyond_four_gibibytes() {
    let mut model = models::ordinary();
    model.tensors = vec![Tensor::hole(FFN_UP, &[1 << 16, 1 << 17], BF16)];
    let report = folder_with(&model).requant("model.gguf Q8_0 --dry-run --json").succeeds().json();
    assert_eq!(report["outputs"][0]["tensors"][0]["bytes"], (1_u64 << 33) / 32 * 34);
}

#[test]
fn json_carries_the_warnings() {
    let model = models::ordinary();
    let scratch = folder_with(&model);
    let mut imatrix = Imatrix::for_model(&model);
    imatrix.sums_mut(FFN_UP).fill(0.0);
    imatrix.write_gguf(&scratch.path("imatrix.gguf"));

    let run = scratch.requant_on_cpu("model.gguf Q4_K_M --imatrix imatrix.gguf --json");
    assert!(run.succeeds().json()["warnings"].to_string().contains(FFN_UP), "{run}");
}

#[test]
fn the_summary_goes_to_standard_error_without_a_progress_bar() {
    let run = folder_with(&models::ordinary()).requant_on_cpu("model.gguf out.gguf Q4_K_M");
    run.succeeds().says("out.gguf").says("Q4_K_M").says("bits per weight");
    assert_eq!(run.stdout, "");
    assert_is_plain_text(&run);
}

#[test]
fn quiet_prints_nothing_but_errors() {
    let scratch = folder_with(&models::ordinary());
    let run = scratch.requant_on_cpu("model.gguf out.gguf Q4_0 --quiet");
    assert_eq!((run.succeeds().stdout.as_str(), run.stderr.as_str()), ("", ""));
    scratch.requant_on_cpu("absent.gguf Q4_0 --quiet").exits_with(FAILED_JOB).says("absent.gguf");
}

#[test]
fn verbose_and_dry_runs_list_every_tensor() {
    let model = models::ordinary();
    let scratch = folder_with(&model);
    for flag in ["--verbose", "--dry-run"] {
        let run = scratch.requant_on_cpu(&format!("model.gguf out.gguf Q4_K_M {flag}"));
        let printed = format!("{}{}", run.succeeds().stdout, run.stderr);
        assert!(model.tensors.iter().all(|tensor| printed.contains(&tensor.name)), "{run}");
    }
}

#[track_caller]
fn assert_is_plain_text(run: &Run) {
    let mut printed = run.stdout.chars().chain(run.stderr.chars());
    assert_eq!(printed.find(|&letter| letter.is_control() && letter != '\n'), None);
}

#[test]
fn control_characters_in_a_name_never_reach_the_terminal() {
    const NAME: &str = "blk.0.\x1b[2J\x07\r\u{9b}marker.weight";
    let mut model = models::ordinary();
    // Its rows fit no K-quant and its importance is zero, so that the warnings name it too.
    model.tensors.push(Tensor::random(NAME, &[96, 2], F32, Texture::Ordinary));
    let scratch = folder_with(&model);
    let mut imatrix = Imatrix::for_model(&model);
    imatrix.sums_mut(NAME).fill(0.0);
    imatrix.write_gguf(&scratch.path("imatrix.gguf"));

    for flags in ["--verbose", "--dry-run", "--imatrix imatrix.gguf"] {
        let run = scratch.requant_on_cpu(&format!("model.gguf out.gguf Q4_K_M {flags}"));
        assert!(run.succeeds().stdout.contains("marker") || run.stderr.contains("marker"), "{run}");
        assert_is_plain_text(&run);
    }

    model.tensor_mut(NAME).set(0, f32::NAN);
    let run = folder_with(&model).requant_on_cpu("model.gguf out.gguf Q4_K_M");
    assert_is_plain_text(run.exits_with(FAILED_JOB).says("marker"));
}
