//! Plans an importance matrix, as llama-imatrix would write it.

use std::path::Path;

use super::step::Step;
use super::{Export, Output, PlannedTensor};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Imatrix, Metadata, TensorHeader, Value, lay_out};
use crate::engine::{Destination, Task, Work};
use crate::format::Format;
use crate::io::{Kind, OutputFile, Span};
use crate::method::Statistics;
use crate::model::Module;
use crate::runtime::Text;

const IMATRIX: Kind =
    Kind { name: "an imatrix", is_text: false, recognizes: |path| Imatrix::open(path).is_ok() };

pub fn plan(Text { path: text, model, tokens }: &Text, path: &Path) -> Export {
    let mut metadata = Metadata::default();
    metadata.set("general.type", Value::string(b"imatrix"));
    metadata.set("imatrix.datasets", Value::strings([text.as_os_str().as_encoded_bytes()].iter()));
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
        [
            tensor(format!("{name}.in_sum2"), layer.weights.columns),
            tensor(format!("{name}.counts"), 1),
        ]
    };
    let tensors: Vec<_> = layers.iter().flat_map(entry).collect();
    let headers: Vec<_> = tensors
        .iter()
        .map(|it| TensorHeader { name: it.name.as_bytes(), shape: &it.shape, format: Format::F32 })
        .collect();
    let layout = lay_out(&metadata, DEFAULT_ALIGNMENT, &headers);

    let count = tokens.ids.len() as f32;
    let step = |((_, module), &[sums_at, count_at]): (&(_, &Module), &[u64; 2])| {
        let (name, bytes) = (module.name.clone(), module.weights.bytes() as u64);
        let (reads, weight) = (vec![(name.clone(), false)], name.clone());
        let tasks = Box::new(move |statistics: &Statistics| {
            let store = |values: &[f32], offset| {
                let bytes = Span::owned(Format::F32.to_bytes(values));
                Task::copy(weight.clone(), bytes, Destination { file: 0, offset })
            };
            let sums = statistics[&weight].mean_squares.iter().map(|mean| mean * count);
            Ok(vec![store(&Vec::from_iter(sums), sums_at), store(&[count], count_at)])
        });
        Step { name, reads, bytes, memory: 0, fingerprint: 0, tasks }
    };
    let steps = layers.iter().zip(layout.offsets.as_chunks().0).map(step).collect();
    let files = vec![OutputFile::new(path, layout.len, layout.header).of_kind(IMATRIX)];
    let output = Output::new(&files, "imatrix".into(), tensors);
    Export { work: Work { files, ..Work::default() }, steps, output, warnings: Vec::new() }
}

fn tensor(name: String, len: usize) -> PlannedTensor {
    let format = Format::F32.to_string();
    let (from, to, reason) = (format.clone(), format, "measured".into());
    let (shape, bytes) = (vec![len], 4 * len as u64);
    PlannedTensor { name, shape, from, to, quantized: false, bytes, reason }
}
