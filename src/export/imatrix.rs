//! Plans an importance matrix, as llama-imatrix would write it.

use std::path::Path;

use super::step::Step;
use super::{Export, Output, PlannedTensor};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Imatrix, Metadata, TensorHeader, Value, lay_out};
use crate::engine::{Destination, Task, Work};
use crate::format::Format;
use crate::io::names::stored_path;
use crate::io::{OutputFile, OutputKind, Span};
use crate::method::Statistics;
use crate::model::{Module, member_name};
use crate::runtime::Text;

const IMATRIX: OutputKind = OutputKind {
    name: "an imatrix",
    is_text: false,
    recognizes: |path| Imatrix::open(path).is_ok(),
};

pub fn plan(Text { path: text, model, tokens, .. }: &Text, path: &Path) -> Export {
    let mut metadata = Metadata::default();
    metadata.set("general.type", Value::string(b"imatrix"));
    let dataset = stored_path(text.as_os_str().as_encoded_bytes());
    metadata.set("imatrix.datasets", Value::strings([dataset].iter()));
    metadata.set("imatrix.chunk_count", Value::u32(tokens.sequences() as u32));
    metadata.set("imatrix.chunk_size", Value::u32(tokens.sequence_len as u32));

    let mut layers: Vec<_> = model
        .groups()
        .flatten()
        .filter(|it| it.layer.is_some())
        .map(|it| (it.gguf_name(), it))
        .collect();
    layers.sort_by(|a, b| a.0.cmp(&b.0));
    let entry = |(name, layer): &(String, &Module)| {
        // Experts are counted each by itself. The heads of a stack all see every token.
        let (columns, members) = (layer.weights.columns, layer.stacked.unwrap_or(1));
        let [sums, counts] = if layer.is_experts() {
            [vec![columns, members], vec![1, members]]
        } else {
            [vec![columns * members], vec![1]]
        };
        [tensor(format!("{name}.in_sum2"), sums), tensor(format!("{name}.counts"), counts)]
    };
    let tensors: Vec<_> = layers.iter().flat_map(entry).collect();
    let headers: Vec<_> = tensors
        .iter()
        .map(|it| TensorHeader { name: it.name.as_bytes(), shape: &it.shape, format: Format::F32 })
        .collect();
    let layout = lay_out(&metadata, DEFAULT_ALIGNMENT, &headers);

    let step = |((entry, module), &[sums_at, counts_at]): (&(String, &Module), &[u64; 2])| {
        let members = module.stacked.map_or(vec![entry.clone()], |count| {
            (0..count).map(|it| member_name(entry, it)).collect()
        });
        let counted = if module.is_experts() { members.len() } else { 1 };
        let reads = members.iter().map(|it| (it.clone(), false)).collect();
        let tasks = Box::new(move |statistics: &Statistics| {
            let store = |values: Vec<f32>, offset| {
                let bytes = Span::owned(Format::F32.to_bytes(&values));
                Task::copy(members[0].clone(), bytes, Destination { file: 0, offset })
            };
            let inputs = || members.iter().map(|it| &statistics[it]);
            let sums =
                inputs().flat_map(|it| it.mean_squares.iter().map(|mean| mean * it.tokens as f32));
            let counts = inputs().take(counted).map(|it| it.tokens as f32);
            Ok(vec![store(sums.collect(), sums_at), store(counts.collect(), counts_at)])
        });
        let (name, bytes) = (module.name.clone(), module.weights.bytes() as u64);
        Step { name, reads, bytes, memory: 0, fingerprint: 0, tasks }
    };
    let steps = layers.iter().zip(layout.offsets.as_chunks().0).map(step).collect();
    let files = vec![OutputFile::new(path, layout.len, layout.header).of_kind(IMATRIX)];
    let output = Output::new(&files, "imatrix".into(), tensors);
    Export { work: Work { files, ..Work::default() }, steps, output, warnings: Vec::new() }
}

fn tensor(name: String, shape: Vec<usize>) -> PlannedTensor {
    let format = Format::F32.to_string();
    let (from, to, reason) = (format.clone(), format, "measured".into());
    let bytes = 4 * shape.iter().product::<usize>() as u64;
    PlannedTensor { name, shape, from, to, quantized: false, bytes, reason }
}
