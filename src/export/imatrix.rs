//! Plans an importance matrix, as llama-imatrix would write it.

use std::path::Path;

use super::planned::Export;
use super::summary::{Output, PlannedTensor};
use crate::calibrate::{ImatrixEntry, Input, Step};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Imatrix, Metadata, TensorHeader, Value, lay_out};
use crate::engine::{Destination, Work};
use crate::format::Format;
use crate::io::names::stored_path;
use crate::io::{OutputFile, OutputKind};
use crate::model::{Group, Module, Purpose};
use crate::runtime::Text;

const IMATRIX: OutputKind = OutputKind {
    name: "an imatrix",
    is_text: false,
    recognizes: |path| Imatrix::open(path).is_ok(),
};

struct ImatrixWeight<'a> {
    gguf_name: String,
    module: &'a Module,
    group: Group<'a>,
}

pub fn plan(text: &Text, path: &Path) -> Export {
    let mut metadata = Metadata::default();
    metadata.set("general.type", Value::string(b"imatrix"));
    let dataset = stored_path(text.path.as_os_str().as_encoded_bytes());
    metadata.set("imatrix.datasets", Value::strings([dataset].iter()));
    metadata.set("imatrix.chunk_count", Value::u32(text.tokens.chunks() as u32));
    metadata.set("imatrix.chunk_size", Value::u32(text.tokens.sequence_len as u32));

    // llama-imatrix leaves out the LM head.
    let has_lm_head = text.model.purpose() == Purpose::Generating;
    let mut weights = Vec::new();
    for group in Group::all(&text.model).filter(|group| group.half.is_some() || !has_lm_head) {
        let weight = |module| ImatrixWeight { gguf_name: Module::gguf_name(module), module, group };
        weights.extend(group.modules.iter().map(weight));
    }
    weights.sort_by(|a, b| a.gguf_name.cmp(&b.gguf_name));

    let tensors: Vec<_> = weights.iter().flat_map(ImatrixWeight::tensors).collect();
    let headers: Vec<_> = tensors.iter().map(header_of).collect();
    let placed = lay_out(&metadata, DEFAULT_ALIGNMENT, &headers);

    let step = |(weight, &[sums, counts]): (ImatrixWeight, &[u64; 2])| {
        let ImatrixWeight { gguf_name, module, group } = weight;
        let inputs: Vec<_> = group.inputs().map(|id| Input::in_text(text, group, id)).collect();
        Step::Record(ImatrixEntry {
            name: gguf_name,
            counts: if group.is_experts() { inputs.len() } else { 1 },
            inputs,
            sums_destination: Destination { file: 0, offset: sums },
            counts_destination: Destination { file: 0, offset: counts },
            source_bytes: module.weights.bytes() as u64,
        })
    };
    let steps = weights.into_iter().zip(placed.offsets.as_chunks().0).map(step).collect();
    let files = vec![OutputFile::new(path, placed.len, placed.header).of_kind(IMATRIX)];
    let output = Output::new(&files, "imatrix".into(), tensors);
    Export { work: Work { files, ..Work::default() }, steps, output, warnings: Vec::new() }
}

impl ImatrixWeight<'_> {
    /// The entry's two tensors: Σ x², and the number of tokens. Each expert has its own count, and
    /// the heads of a stack share one.
    fn tensors(&self) -> [PlannedTensor; 2] {
        let columns = self.group.columns();
        let members = self.module.stacked.unwrap_or(1);
        let (sums_shape, counts_shape) = if self.group.is_experts() {
            (vec![columns, members], vec![1, members])
        } else {
            (vec![columns * members], vec![1])
        };
        [
            measured(format!("{}.in_sum2", self.gguf_name), sums_shape),
            measured(format!("{}.counts", self.gguf_name), counts_shape),
        ]
    }
}

fn measured(name: String, shape: Vec<usize>) -> PlannedTensor {
    PlannedTensor {
        name,
        bytes: Format::F32.bytes_for(shape.iter().product()) as u64,
        shape,
        from: Format::F32.to_string(),
        to: Format::F32.to_string(),
        quantized: false,
        reason: "measured".into(),
    }
}

fn header_of(tensor: &PlannedTensor) -> TensorHeader<'_> {
    TensorHeader { name: tensor.name.as_bytes(), shape: &tensor.shape, format: Format::F32 }
}
