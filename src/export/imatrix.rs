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
        .map(|it| (it.gguf_name() + ".weight", it))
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
    let steps = layers.iter().zip(layout.offsets.as_chunks().0).map(
        |((_, layer), &[sums_at, count_at])| {
            let name = layer.name.clone();
            let tasks = move |statistics: &Statistics| {
                let store = |values: &[f32], offset| {
                    Task::copy(
                        name.clone(),
                        Span::owned(Format::F32.to_bytes(values)),
                        Destination { file: 0, offset },
                    )
                };
                let sums: Vec<_> =
                    statistics[&name].mean_squares.iter().map(|mean| mean * count).collect();
                Ok(vec![store(&sums, sums_at), store(&[count], count_at)])
            };
            let (name, bytes) = (layer.name.clone(), layer.weights.bytes() as u64);
            Step {
                reads: vec![(name.clone(), false)],
                name,
                bytes,
                memory: 0,
                fingerprint: 0,
                tasks: Box::new(tasks),
            }
        },
    );
    let steps = steps.collect();
    let files = vec![OutputFile::new(path, layout.len, layout.header).of_kind(IMATRIX)];
    let output = Output::new(&files, "imatrix".into(), tensors);
    Export { work: Work { files, ..Work::default() }, steps, output, warnings: Vec::new() }
}

fn tensor(name: String, len: usize) -> PlannedTensor {
    let format = Format::F32.to_string();
    let (from, to, reason) = (format.clone(), format, "measured".into());
    PlannedTensor {
        name,
        shape: vec![len],
        from,
        to,
        quantized: false,
        bytes: 4 * len as u64,
        reason,
    }
}
