//! `requant inspect`, against what the fixtures wrote.

use serde_json::json;

use super::fixtures::file::Value;
use super::fixtures::shards::folder_with_shards;
use super::fixtures::tensor::{BF16, Tensor};
use super::fixtures::{folder_with, models, quantized};
use crate::support::run::{FAILED_JOB, items};

#[test]
fn tensors_and_totals_are_those_of_the_file() {
    let model = quantized::moderate_blocks();
    let scratch = folder_with(&model);
    let report = scratch.requant("inspect model.gguf --json").succeeds().json();
    let entry = |it: &Tensor| json!({"name": it.name, "shape": it.shape, "type": it.dtype.name, "bytes": it.byte_count()});
    assert_eq!(report["tensors"], json!(model.tensors.iter().map(entry).collect::<Vec<_>>()));
    assert_eq!(report["bytes"], scratch.read("model.gguf").len());

    let of_type = model.tensors.iter().filter(|tensor| tensor.dtype == BF16);
    let (tensors, weights) =
        (of_type.clone().count(), of_type.map(Tensor::weight_count).sum::<usize>());
    let largest =
        json!({"type": "BF16", "tensors": tensors, "weights": weights, "bytes": 2 * weights});
    assert_eq!(report["types"][0], largest);
    let total = |count: fn(&Tensor) -> usize| model.tensors.iter().map(count).sum::<usize>() as f64;
    let bits = 8.0 * total(Tensor::byte_count) / total(Tensor::weight_count);
    assert!((report["bits_per_weight"].as_f64().unwrap() - bits).abs() < 1e-9);
}

#[test]
fn metadata_is_decoded_and_a_long_array_is_cut() {
    let mut model = models::untidy_metadata();
    model.set("custom.long", Value::array(0..1000));
    let report = folder_with(&model).requant("inspect model.gguf --json").succeeds().json();
    let metadata = &report["metadata"];
    assert_eq!(metadata["custom.words"], json!(["", "naïve", "two\nlines"]));
    assert_eq!(metadata["custom.array_2"], json!([0x0101, 0x0101]));
    assert_eq!(metadata["llama.attention.layer_norm_epsilon"], 1e-5);
    assert_eq!(metadata["custom.long"], json!({"length": 1000, "first": Vec::from_iter(0..128)}));
}

#[test]
fn the_first_shard_stands_for_the_whole_model() {
    let model = models::ordinary();
    let scratch = folder_with_shards(&model, &[5]);
    let report = scratch.requant("inspect model-00001-of-00002.gguf --json").succeeds().json();
    assert_eq!(items(&report["tensors"]).len(), model.tensors.len());
    assert_eq!(
        report["bytes"],
        scratch.names().iter().map(|it| scratch.read(it).len()).sum::<usize>()
    );
}

#[test]
fn a_name_cannot_steer_the_terminal_and_a_cut_file_is_refused() {
    let mut model = models::ordinary();
    model.tensors[0].name = "red\x1b[31m".into();
    let scratch = folder_with(&model);
    let run = scratch.requant("inspect model.gguf");
    assert!(run.succeeds().stdout.contains("[31m") && !run.stdout.contains('\x1b'), "{run}");
    scratch.write("cut.gguf", &scratch.read("model.gguf")[..100]);
    scratch.requant("inspect cut.gguf").exits_with(FAILED_JOB).says("cut.gguf");
}
