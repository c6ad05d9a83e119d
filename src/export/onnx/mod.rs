//! Plans an ONNX model: which nodes are replaced, by what, and where the new tensors go.

mod builder;
mod files;
mod matmul_integer;
mod product;
mod prune;
mod qdq_pattern;
mod report;
mod rewrite;
mod saturation;
mod store;
mod weight_only;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::paths::output_file;
use super::{Export, Nodes, Output};
use crate::container::onnx::{MICROSOFT_DOMAIN, Model, Onnx, Tensor};
use crate::error::terms::{EXCLUDE, SIGNED_WEIGHTS};
use crate::error::{Error, Result, some_of};
use crate::recipe::Options;
use crate::recipe::catalog::Form;
use crate::recipe::onnx::Settings;
use builder::{Builder, names_in};
use rewrite::Rewriter;
use store::Store;

pub fn plan(
    source: &Onnx,
    type_name: &str,
    output: Option<&Path>,
    options: &Options,
) -> Result<Export> {
    let (type_name, form) = Form::from_name(type_name)?;
    let (input, original) = (source.file.path(), &source.model);
    let names = names_in(&original.graph);
    let settings = Settings::new(form, options, &names, original.has_op("QuantizeLinear"))?;
    let (opset, ir_version) =
        settings.forms().map(|it| versions_needed(it, options.qdq)).max().unwrap_or_default();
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
        builder: Builder::new(names),
        store: Store::default(),
        replaced_count: 0,
        can_saturate: false,
        left_alone: Vec::new(),
        reasons: HashMap::new(),
        activations: HashMap::new(),
    };
    let mut model = original.clone();
    model.graph = rewriter.rewrite(&original.graph, None).map_err(|fault| fault.in_file(input))?;
    if rewriter.replaced_count == 0 {
        return Err(Error::input(input, nothing_to_do(&rewriter)));
    }
    let tensors = report::tensors(&model.graph, &rewriter);
    let warnings = settings
        .warnings()
        .chain(lost_inputs(original, &model, &rewriter.store))
        .chain(rewriter.can_saturate.then(|| format!("{SIGNED_WEIGHTS}: {}", saturation::WARNING)))
        .collect();
    complete(&mut model, rewriter.builder, ir_version);

    let name = input.file_stem().unwrap_or_default();
    let path = output_file(name, output.unwrap_or(&input.with_file_name("./")), type_name, "onnx");
    let work = files::work(&model, rewriter.store, &path, options.external_data)?;
    let nodes = Nodes {
        before: report::count_ops(&original.graph),
        after: report::count_ops(&model.graph),
        left_alone: rewriter.left_alone,
    };

    let output =
        Output { nodes: Some(nodes), ..Output::new(&work.files, type_name.into(), tensors) };
    Ok(Export { work, steps: Vec::new(), output, warnings })
}

/// The least opset and IR version. The IR version is raised as needed, but never the opset.
fn versions_needed(form: Form, qdq: bool) -> (i64, i64) {
    match form {
        Form::NBits(2) if qdq => (25, 13),
        Form::NBits(_) if qdq => (21, 10),
        // Before opset 7, Add and Mul did not broadcast by default.
        Form::NBits(_) | Form::Bnb4(_) => (7, 3),
        Form::Fp8(_) => (19, 9),
        Form::MatMulInteger => (10, 3),
        Form::Dynamic => (11, 3),
    }
}

fn nothing_to_do(rewriter: &Rewriter) -> String {
    let (verb, wanted) = match rewriter.settings.form {
        Form::MatMulInteger => ("rewrite", "a weight behind DequantizeLinear"),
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

/// From IR version 4 on, an initializer that is also an input can be overridden by the caller.
fn lost_inputs(original: &Model, rewritten: &Model, store: &Store) -> Option<String> {
    let remaining: HashSet<_> = rewritten.graph.inputs.iter().map(|input| &input.name).collect();
    let encoded: HashSet<_> = store.report.iter().map(|(_, tensor)| &tensor.name).collect();
    let inputs = original.graph.inputs.iter().map(|input| &input.name);
    let lost: Vec<_> = inputs
        .filter(|name| encoded.contains(name) || !remaining.contains(name))
        .cloned()
        .collect();
    (original.ir_version >= 4 && !lost.is_empty()).then(|| {
        format!(
            "{} can no longer be overridden as a graph input; {EXCLUDE} keeps a weight as it is",
            some_of(&lost)
        )
    })
}

fn complete(model: &mut Model, Builder { initializers, prologue, .. }: Builder, ir_version: i64) {
    model.ir_version = model.ir_version.max(ir_version);
    if model.ir_version == 3 {
        model.graph.inputs.extend(initializers.iter().map(Tensor::value_info));
    }
    model.graph.initializers.extend(initializers);
    model.graph.nodes.splice(..0, prologue);
    let graphs = model.graph.with_subgraphs();
    if graphs.iter().flat_map(|graph| &graph.nodes).any(|node| node.domain == MICROSOFT_DOMAIN) {
        model.import(MICROSOFT_DOMAIN, 1);
    }
}
