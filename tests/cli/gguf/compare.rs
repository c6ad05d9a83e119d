//! `requant compare`, against the definitions of its figures.

use half::f16;
use serde_json::Value;

use super::fixtures::imatrix::{Entry, Imatrix};
use super::fixtures::models::{self, FFN_UP, SHALLOW, Transformer};
use super::fixtures::tensor::{BF16, Tensor};
use super::fixtures::{folder_with, quantize};
use crate::support::run::{FAILED_JOB, REQUANT, Run, items};
use crate::support::weights::Texture;

/// A weight in the source, its decoded value, and its importance.
type Triple = [f64; 3];

fn decode(tensor: &Tensor) -> Vec<f32> {
    if tensor.dtype.name != "Q8_0" {
        return tensor.values();
    }
    let block = |bytes: &[u8]| {
        let scale = f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
        bytes[2..].iter().map(|&code| scale * f32::from(code as i8)).collect::<Vec<_>>()
    };
    tensor.data.chunks(34).flat_map(block).collect()
}

fn triples(source: &Tensor, output: &Tensor, entry: Option<&Entry>) -> Vec<Triple> {
    let importance = |index: usize| {
        let Some(Entry { sums, counts, .. }) = entry else { return 0.0 };
        let (columns, expert) = (source.shape[0], index / (source.shape[0] * source.shape[1]));
        let (sum, count) = (sums[expert * columns + index % columns], counts[expert]);
        if count == 0.0 { 1.0 } else { sum / count }
    };
    let pairs = source.values().into_iter().zip(decode(output)).enumerate();
    pairs.map(|(index, (x, y))| [x, y, importance(index)].map(f64::from)).collect()
}

#[track_caller]
fn assert_figures(report: &Value, triples: &[Triple]) {
    let sum = |term: fn(Triple) -> f64| triples.iter().copied().map(term).sum::<f64>();
    let (source, output) = (sum(|[x, ..]| x * x), sum(|[_, y, _]| y * y));
    let weighted = sum(|[x, y, w]| w * (x - y).powi(2)) / sum(|[x, _, w]| w * x * x);
    for (field, expected) in [
        ("relative_rms", (sum(|[x, y, _]| (x - y).powi(2)) / source).sqrt()),
        ("largest", triples.iter().map(|[x, y, _]| (x - y).abs()).fold(0.0, f64::max)),
        ("cosine", sum(|[x, y, _]| x * y) / (source * output).sqrt()),
        ("weighted", weighted.sqrt()),
    ] {
        let agrees = |found: f64| (found - expected).abs() < 1e-9;
        assert!(
            report[field].as_f64().map_or(expected.is_nan(), agrees),
            "{field} is {expected}, not {report}"
        );
    }
}

#[test]
fn the_figures_follow_their_definitions_and_the_worst_comes_first() {
    let mut model = Transformer { experts: 3, texture: Texture::Ordinary, ..SHALLOW }.build();
    // Several tiles along each side, with an expert that ends inside one.
    let wide = Tensor::random("blk.1.wide.weight", &[2304, 150, 2], BF16, Texture::Ordinary);
    model.tensors.push(wide);
    let (scratch, imatrix) = (folder_with(&model), Imatrix::for_model(&model));
    imatrix.write_gguf(&scratch.path("imatrix"));
    let output = quantize(&scratch, "Q8_0");
    let run = scratch.requant("compare model.gguf out.gguf --imatrix imatrix --json");
    let report = &run.succeeds().json()["models"][0];

    let (tensors, mut matrices) = (items(&report["tensors"]), Vec::new());
    assert_eq!(tensors.len(), model.tensors.len());
    for tensor in tensors {
        let name = tensor["name"].as_str().unwrap();
        let entry = imatrix.entries.iter().find(|entry| entry.name == name);
        let triples = triples(model.tensor(name), output.tensor(name), entry);
        assert_figures(tensor, &triples);
        assert_eq!(tensor["type"], output.tensor(name).dtype.name);
        if model.tensor(name).shape.len() > 1 {
            matrices.extend(triples);
        }
    }
    assert_figures(&report["overall"], &matrices);
    let error = |it: &Value| it["weighted"].as_f64().or(it["relative_rms"].as_f64());
    assert!(tensors.iter().rev().map(error).is_sorted());
}

#[test]
fn the_table_starts_with_the_coarsest_tensor() {
    let scratch = folder_with(&models::ordinary());
    quantize(&scratch, "Q8_0 --tensor-type 0.ffn_up=Q2_K");
    let run = scratch.requant("compare model.gguf out.gguf");
    assert!(run.succeeds().stdout.lines().nth(4).unwrap().starts_with(FFN_UP), "{run}");
}

#[test]
fn what_cannot_be_compared_is_named() {
    let mut model = models::ordinary();
    let scratch = folder_with(&model);
    model.tensor_mut(FFN_UP).name = "new.weight".into();
    model.tensor_mut("output.weight").shape = vec![256, 16];
    model.write(&scratch.path("other.gguf"));
    let run = scratch.requant("compare model.gguf other.gguf --verbose --markdown");
    run.succeeds().says(FFN_UP).says("new.weight").says("shapes differ");
    assert!(run.stdout.contains("other.gguf (tensors not compared: 3)"), "{run}");

    // A NaN that the source has too, as in a mask, is no fault of the quantized model's.
    model.tensor_mut("token_embd.weight").set(3, f32::NAN);
    model.write(&scratch.path("other.gguf"));
    let run = scratch.requant("compare model.gguf other.gguf --markdown");
    run.exits_with(FAILED_JOB).says("'token_embd.weight' holds NaN");
    scratch.requant("compare other.gguf other.gguf").succeeds().says("NaN");

    SHALLOW.build().write(&scratch.path("other.gguf"));
    scratch.requant("compare model.gguf other.gguf").exits_with(FAILED_JOB).says("no matrix");
}

#[test]
fn names_stay_text_in_a_page_that_loads_nothing() {
    let mut model = models::ordinary();
    for name in ["<script>", "blk.0.<script>", "\" onclick=\"&lt;"] {
        model.tensors.push(Tensor::random(name, &[32, 2], BF16, Texture::Ordinary));
    }
    let scratch = folder_with(&model);
    let path = scratch.path("model.gguf");
    let mut command = scratch.command(REQUANT, "compare --html page.html");
    Run::of(command.args([&path, &path])).succeeds();
    let page = String::from_utf8(scratch.read("page.html")).unwrap();
    assert!(page.contains("&lt;script&gt;") && page.contains("&quot; onclick=&quot;&amp;lt;"));
    for text in ["<script", "\" onclick", "src=", "href=", "url(", "NaN", path.to_str().unwrap()] {
        assert!(!page.contains(text), "{text}");
    }
}

#[test]
fn a_page_does_not_replace_a_model() {
    let scratch = folder_with(&models::ordinary());
    let job = || scratch.requant("compare --html out.gguf model.gguf model.gguf");
    scratch.leaves_no_trace("out.gguf", job).exits_with(FAILED_JOB).says("not an HTML page");
}
