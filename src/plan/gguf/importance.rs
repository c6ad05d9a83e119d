//! Matches the entries of an imatrix to a model's tensors.

use super::names::Role;
use crate::container::gguf::{Gguf, Imatrix, Metadata, Tensor, Value};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::plan::some_of;

/// llama-quantize keeps these strings in a buffer of 128 bytes.
const LONGEST_PROVENANCE: usize = 127;

pub struct Importance<'a> {
    imatrix: &'a Imatrix,
    missing: Vec<String>,
    partly_zero: Vec<String>,
}

impl<'a> Importance<'a> {
    pub fn new(imatrix: &'a Imatrix, model: &Gguf) -> Result<Self> {
        if !model.tensors.iter().any(|tensor| imatrix.entries.contains_key(&*tensor.name())) {
            let problem =
                "it was made for another model: none of its entries names a tensor of this one";
            return Err(Error::input(&imatrix.path, problem));
        }
        Ok(Self { imatrix, missing: Vec::new(), partly_zero: Vec::new() })
    }

    /// One value for each column of each expert, if `format` has a use for them.
    pub fn of(&mut self, tensor: &Tensor, format: Format) -> Result<Option<&'a [f32]>> {
        let name = tensor.name();
        let role = Role::of(&name);
        let needed = tensor.shape[0] * tensor.dimension(2);
        match self.imatrix.entries.get(&*name) {
            // A lookup table has no input activations, so whatever is filed under it is not its own.
            Some(values) if values.len() != needed && role == Role::Embedding => Ok(None),
            Some(values) if values.len() != needed => {
                let found = values.len();
                let problem = format!(
                    "it was made for another model: it has {found} values for tensor '{name}', which needs {needed}"
                );
                Err(Error::input(&self.imatrix.path, problem))
            }
            _ if !format.uses_importance() => Ok(None),
            Some(values) => {
                let is_zero = |sub_block: &[f32]| sub_block.iter().all(|&value| value == 0.0);
                if values.chunks(format.layout().sub_block_len).any(is_zero) {
                    self.partly_zero.push(name.into());
                }
                Ok(Some(values))
            }
            None => {
                if !matches!(role, Role::Embedding | Role::Output) {
                    self.missing.push(name.into());
                }
                Ok(None)
            }
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        [
            (&self.missing, "has no entry for", "they are"),
            (&self.partly_zero, "is zero over whole sub-blocks of", "those sub-blocks are"),
        ]
        .into_iter()
        .filter(|(names, ..)| !names.is_empty())
        .map(|(names, trouble, they)| {
            format!(
                "the imatrix {trouble} {}; {they} quantized as if there were none",
                some_of(names)
            )
        })
    }

    /// Notes in the output which imatrix shaped it.
    pub fn record(&self, metadata: &mut Metadata) {
        let text = |bytes: &[u8]| Value::string(&bytes[..bytes.len().min(LONGEST_PROVENANCE)]);
        let Imatrix { path, entries, dataset, chunk_count } = self.imatrix;
        metadata.set("quantize.imatrix.file", text(path.as_os_str().as_encoded_bytes()));
        if let Some(dataset) = dataset {
            metadata.set("quantize.imatrix.dataset", text(dataset));
        }
        metadata.set("quantize.imatrix.entries_count", Value::u32(entries.len() as u32));
        if *chunk_count > 0 {
            metadata.set("quantize.imatrix.chunks_count", Value::u32(*chunk_count));
        }
    }
}
