//! Plans an ONNX model: which nodes are replaced, by what, and where the new tensors go.

mod builder;
mod files;
mod half;
mod matmul_integer;
mod operands;
mod product;
mod prune;
mod qdq_pattern;
mod report;
mod rewrite;
mod rewriter;
mod saturation;
mod store;
mod weight_only;
mod whole_layer;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::paths::{output_file, web_file};
use super::{Export, Nodes, Output};
use crate::container::Fault;
use crate::container::onnx::{MICROSOFT_DOMAIN, Onnx, OnnxModel, OnnxName, OnnxTensor, join};
use crate::error::terms::{EXCLUDE, SIGNED_WEIGHTS};
use crate::error::{Error, Result, some_of};
use crate::recipe::OnnxOptions;
use crate::recipe::catalog::Form;
use crate::recipe::onnx::{OnnxSettings, Variant};
use builder::{Builder, names_in};
use rewrite::{rewrite, store_halves};
use rewriter::Rewriter;
use store::Store;

pub fn plan(
    source: &Onnx,
    type_name: &str,
    output: Option<&Path>,
    options: &OnnxOptions,
) -> Result<Vec<Export>> {
    Variant::all_named(type_name, options)?
        .iter()
        .map(|variant| plan_variant(source, variant, output))
        .collect()
}

fn plan_variant(source: &Onnx, variant: &Variant, output: Option<&Path>) -> Result<Export> {
    let input = source.file.path();
    let original = &source.model;
    let options = &variant.options;
    let blame = |fault: Fault| fault.in_file(input);
    let is_name = |text: &str| names_in(&original.graph).any(|name| name == text);
    let settings = OnnxSettings::new(variant, is_name, original.has_op("QuantizeLinear"))?;
    let (opset, ir_version) =
        settings.forms().map(|form| versions_needed(form, options.qdq)).max().unwrap_or_default();
    if original.opset() < opset {
        let problem = format!(
            "it is at opset {}, and this job needs {opset}; convert its nodes first, with \
             onnx.version_converter.convert_version(model, {opset})",
            original.opset()
        );
        return Err(Error::input(input, problem));
    }

    let mut rewriter = Rewriter {
        settings: &settings,
        opset: original.opset(),
        builder: Builder::new(&original.graph),
        store: Store::default(),
        replaced_count: 0,
        can_saturate: false,
        left_alone: Vec::new(),
        reasons: HashMap::new(),
        activations: HashMap::new(),
    };
    let graph = if variant.is_half {
        let halved =
            half::convert(original, &settings, &mut rewriter.builder, &mut rewriter.reasons)
                .map_err(blame)?;
        let graph = rewrite(&mut rewriter, &halved, None).map_err(blame)?;
        store_halves(&mut rewriter, &graph, None).map_err(blame)?
    } else {
        rewrite(&mut rewriter, &original.graph, None).map_err(blame)?
    };
    let idle = (rewriter.replaced_count == 0).then(|| nothing_to_do(&rewriter));
    if !variant.is_of_set
        && let Some(problem) = &idle
    {
        return Err(Error::input(input, problem));
    }
    let mut model = original.with_graph(graph);
    let kept = report::kept(&model.graph, &rewriter.reasons);
    let warnings = settings
        .warnings()
        .chain(lost_inputs(original, &model, &rewriter.store))
        .chain(rewriter.can_saturate.then(|| format!("{SIGNED_WEIGHTS}: {}", saturation::WARNING)))
        .chain(idle.map(|problem| format!("{} is a copy of the source: {problem}", variant.name)))
        .collect();
    let Rewriter { builder, mut store, left_alone, .. } = { rewriter };
    store.close();
    complete(&mut model, builder, ir_version);
    let before = report::count_ops(&original.graph);
    let after = report::count_ops(&model.graph);
    let notes = report::notes(&model.graph, &store);

    let name = input.file_stem().unwrap_or_default();
    let beside = input.with_file_name("./");
    let path = match variant.web_suffix {
        Some(suffix) => web_file(name, output.unwrap_or(&beside), suffix),
        None => output_file(name, output.unwrap_or(&beside), variant.name, "onnx"),
    };
    let work = files::work(model, &store, &path, variant)?;
    let tensors = report::tensors(&original.graph, store, kept);
    let nodes = Some(Nodes { before, after, left_alone });
    let output = Output { nodes, notes, ..Output::new(&work.files, variant.name.into(), tensors) };
    Ok(Export { work, steps: Vec::new(), output, warnings })
}

/// The lowest opset and IR version that a form needs. requant raises a model's IR version as
/// needed, but never its opset.
fn versions_needed(form: Form, qdq: bool) -> (i64, i64) {
    match form {
        Form::NBits(2) if qdq => (25, 13),
        Form::NBits(_) if qdq => (21, 10),
        // Before opset 7, Add and Mul did not broadcast by default.
        Form::NBits(_) | Form::Bnb4(_) => (7, 3),
        Form::Fp8(_) => (19, 9),
        Form::MatMulInteger => (10, 3),
        Form::Dynamic => (11, 3),
        // Cast's attribute `to` has been a number only since opset 6.
        Form::Web(_) => (7, 3),
    }
}

fn nothing_to_do(rewriter: &Rewriter) -> String {
    let (verb, wanted) = match rewriter.settings.form {
        Form::MatMulInteger => ("rewrite", "a weight behind DequantizeLinear"),
        Form::Web(_) => {
            return "there is nothing to convert: it has no F32 weight that may become F16".into();
        }
        _ => ("quantize", "a constant float weight"),
    };
    let mut seen = HashSet::new();
    let reasons = rewriter.left_alone.iter().map(|node| format!("{} ({})", node.op, node.reason));
    let reasons: Vec<_> = reasons.filter(|reason| seen.insert(reason.clone())).collect();
    if reasons.is_empty() {
        return format!(
            "there is nothing to {verb}: no MatMul or Gemm outside a function has {wanted}"
        );
    }
    format!("there is nothing to {verb}: {}", some_of(&reasons))
}

/// Returns a warning if the rewrite has quantized or removed a graph input. From IR version 4 on, a
/// caller can override an initializer that is also an input.
fn lost_inputs(original: &OnnxModel, rewritten: &OnnxModel, store: &Store) -> Option<String> {
    let remaining: HashSet<_> = rewritten.graph.inputs.iter().map(|input| &input.name).collect();
    let halves = store.halves.iter().map(|half| &half.source.name);
    let encoded: HashSet<_> =
        store.weights.iter().map(|weight| &weight.name).chain(halves).collect();
    let inputs = original.graph.inputs.iter().map(|input| &input.name);
    let lost: Vec<_> = inputs
        .filter(|name| encoded.contains(name) || !remaining.contains(name))
        .map(OnnxName::to_string)
        .collect();
    (original.ir_version >= 4 && !lost.is_empty()).then(|| {
        format!(
            "{} can no longer be overridden as a graph input; {EXCLUDE} keeps a weight as it is",
            some_of(&lost)
        )
    })
}

fn complete(
    model: &mut OnnxModel,
    Builder { initializers, prologue, .. }: Builder,
    ir_version: i64,
) {
    model.ir_version = model.ir_version.max(ir_version);
    if model.ir_version == 3 {
        model.graph.inputs.extend(initializers.iter().map(OnnxTensor::value_info));
    }
    join(&mut model.graph.initializers, initializers);
    model.graph.nodes.splice(..0, prologue);
    let graphs = model.graph.with_subgraphs();
    if graphs.iter().flat_map(|graph| &graph.nodes).any(|node| node.domain == MICROSOFT_DOMAIN) {
        model.import(MICROSOFT_DOMAIN, 1);
    }
}
