//! What a job tells its user when it is done.

use std::collections::{BTreeMap, BTreeSet};

use indicatif::HumanBytes;
use requant::{
    Agreement, Checks, Embeddings, Nodes, Output, PlannedTensor, Predictions, Rankings, Seconds,
};
use serde::Serialize;

use super::duration::in_words;
use super::terminal::Column::{Left, Right};
use super::terminal::{dimensions, note, table};

/// What `--json` prints, and what the text summary is made from.
#[derive(Serialize)]
pub struct Report {
    pub input: String,
    pub input_bytes: u64,
    pub dry_run: bool,
    pub memory_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_seconds: Option<f64>,
    pub backend: Option<&'static str>,
    pub device: Option<String>,
    pub seconds: f64,
    pub stages: Seconds,
    pub redone_on_cpu: u64,
    pub resumed_bytes: u64,
    pub warnings: Vec<String>,
    pub outputs: Vec<Output>,
    #[serde(flatten)]
    pub checks: Checks,
}

pub fn list_tensors(output: &Output) -> Vec<String> {
    let row = |tensor: &PlannedTensor| {
        let PlannedTensor { name, from, to, bytes, reason, .. } = tensor.clone();
        [name, dimensions(&tensor.shape), from, to, HumanBytes(bytes).to_string(), reason]
    };
    table(
        [Left("tensor"), Left("shape"), Left("from"), Left("to"), Right("size"), Left("why")],
        output.tensors.iter().map(row),
    )
}

pub fn summarize(report: &Report, are_models: bool) {
    let verb = if report.dry_run { "would write" } else { "wrote" };
    for (index, output) in report.outputs.iter().enumerate() {
        let recipe = output
            .recipe
            .as_ref()
            .map(|name| format!(", by the recipe {name}"))
            .unwrap_or_default();
        note(format_args!("{verb} {} as {}{recipe}", output.path.display(), output.type_name));
        if let Some(tokens) = output.calibration_tokens {
            note(format_args!("  calibrated on {tokens} tokens"));
        }
        if let Some(kld) = output.predicted_kld {
            note(format_args!("  the mix was chosen for a predicted KLD of {kld:.4}"));
        }
        if let Some(cosine) = output.predicted_cosine {
            note(format_args!(
                "  the mix was chosen for a predicted embedding cosine of {cosine:.4}"
            ));
        }
        if let Some(correlation) = output.predicted_correlation {
            note(format_args!(
                "  the mix was chosen for a predicted score correlation of {correlation:.4}"
            ));
        }
        summarize_checks(&report.checks, index);
        if !are_models {
            continue;
        }
        if let Some((layout, scheme)) = output.layout.zip(output.scheme) {
            note(format_args!("  in the {layout} layout, this type means {scheme}"));
        }
        if let Some(loaders) = &output.loaders
            && !loaders.is_empty()
        {
            note(format_args!("  loads in {}", loaders.join(" and ")));
        }
        summarize_size(output, report.input_bytes);
        summarize_memory(output);
        if output.tensors.iter().any(|tensor| tensor.quantized) {
            summarize_unquantized(output);
        }
        summarize_conversions(output);
        output.nodes.iter().for_each(summarize_nodes);
        for remark in &output.notes {
            note(format_args!("  note: {remark}"));
        }
    }
    if report.dry_run {
        note(format_args!("would need {} of memory for buffers", HumanBytes(report.memory_bytes)));
    }
    if let Some(time) = report.estimated_seconds.map(in_words) {
        note(format_args!("would take about {time}; fewer --chunks would shorten it"));
    }
    if let Some(backend) = report.backend {
        let device = report.device.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        note(format_args!("{:.2} s on {backend}{device}", report.seconds));
    }
    if report.resumed_bytes > 0 {
        note(format_args!("resumed {} from an earlier run", HumanBytes(report.resumed_bytes)));
    }
    if report.redone_on_cpu > 0 {
        note(format_args!(
            "{} blocks of extreme values were redone on the CPU",
            report.redone_on_cpu
        ));
    }
}

fn summarize_size(output: &Output, input_bytes: u64) {
    let size = HumanBytes(output.bytes);
    let bits = output.bits_per_weight;
    if let Some(kind) = output.companion {
        note(format_args!("  the model's {kind}: {size}, {bits:.2} bits per weight"));
    } else {
        let percent = 100.0 * output.bytes as f64 / input_bytes as f64;
        let source = HumanBytes(input_bytes);
        note(format_args!(
            "  {size} from {source}: {percent:.1}% of the size, {bits:.2} bits per weight"
        ));
    }
}

fn summarize_memory(output: &Output) {
    let Some(memory) = output.run_memory else { return };
    note(format_args!(
        "  runs in {} at {} tokens of context, with a KV cache of {} and buffers of {}",
        HumanBytes(output.bytes + memory.bytes()),
        memory.context,
        HumanBytes(memory.cache_bytes),
        HumanBytes(memory.buffer_bytes)
    ));
}

fn summarize_checks(checks: &Checks, output: usize) {
    let of_output =
        |all: &[Option<Agreement>]| all.get(output).copied().flatten().map(Headline::of);
    if let Some(Headline { text, count, unit, .. }) = of_output(&checks.held_out) {
        note(format_args!("  {text}, over {count} held-out {unit}"));
    }
    if let Some(Headline { text, count, unit, .. }) = of_output(&checks.other_text) {
        let rival = match of_output(&checks.uncalibrated) {
            Some(rival) => format!("; {:.4} with no calibration", rival.figure),
            None => String::new(),
        };
        note(format_args!("  {text}, over {count} {unit} of other text{rival}"));
    }
}

/// The main figure of a check, and what it is a mean over.
struct Headline {
    figure: f64,
    text: String,
    count: usize,
    unit: &'static str,
}

impl Headline {
    fn of(agreement: Agreement) -> Self {
        match agreement {
            Agreement::Predictions(Predictions {
                kld, kld_standard_error: error, tokens, ..
            }) => {
                let text = format!("KLD {kld:.4} ± {error:.4} from the source");
                Self { figure: kld, text, count: tokens, unit: "tokens" }
            }
            Agreement::Embeddings(found) => {
                let Embeddings { cosine, cosine_standard_error: error, passages, .. } = found;
                let text = format!("embedding cosine {cosine:.4} ± {error:.4} with the source");
                Self { figure: cosine, text, count: passages, unit: "passages" }
            }
            Agreement::Rankings(found) => {
                let Rankings { correlation, correlation_standard_error: error, pairs, .. } = found;
                let text =
                    format!("score correlation {correlation:.4} ± {error:.4} with the source");
                Self { figure: correlation, text, count: pairs, unit: "pairs" }
            }
        }
    }
}

fn summarize_conversions(output: &Output) {
    let mut by_format = BTreeMap::<_, usize>::new();
    for tensor in output.tensors.iter().filter(|tensor| tensor.from != tensor.to) {
        *by_format.entry(&tensor.to).or_default() += 1;
    }
    let counts: Vec<_> =
        by_format.iter().map(|(format, count)| format!("{count} to {format}")).collect();
    if !counts.is_empty() {
        note(format_args!("  tensors converted: {}", counts.join(", ")));
    }
}

fn summarize_unquantized(output: &Output) {
    let mut by_reason = BTreeMap::<_, Vec<u64>>::new();
    for tensor in output.tensors.iter().filter(|tensor| !tensor.quantized) {
        by_reason.entry(&tensor.reason).or_default().push(tensor.bytes);
    }
    for (reason, sizes) in by_reason {
        let count = sizes.len();
        let bytes = sizes.iter().sum();
        let tensors = if count == 1 { "tensor" } else { "tensors" };
        note(format_args!("  not quantized: {count} {tensors}, {} ({reason})", HumanBytes(bytes)));
    }
}

fn summarize_nodes(Nodes { before, after, left_alone, .. }: &Nodes) {
    let count = |counts: &BTreeMap<String, usize>, op: &str| counts.get(op).copied().unwrap_or(0);
    let ops: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let changed = ops.into_iter().filter(|op| count(before, op) != count(after, op));
    let changes: Vec<_> =
        changed.map(|op| format!("{op} {} to {}", count(before, op), count(after, op))).collect();
    let (before, after): (usize, usize) = (before.values().sum(), after.values().sum());
    note(format_args!("  {before} nodes before, {after} after: {}", changes.join(", ")));

    let mut by_reason = BTreeMap::<_, usize>::new();
    for node in left_alone {
        *by_reason.entry((&node.op, &node.reason)).or_default() += 1;
    }
    for ((op, reason), count) in by_reason {
        note(format_args!("  left alone: {count} {op} ({reason})"));
    }
}
