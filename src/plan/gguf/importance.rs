//! Matches the entries of an imatrix to a model's tensors.

use super::choice::Choice;
use super::names::Role;
use super::names_of;
use super::prune::Pruning;
use crate::container::gguf::{Gguf, Imatrix, Metadata, Tensor, Value};
use crate::error::{Error, Result};
use crate::plan::Options;

/// llama-quantize keeps these strings in a buffer of 128 bytes.
const LONGEST_PROVENANCE: usize = 127;

pub struct Importance {
    /// Its entries go by the names that tensors have after pruning.
    imatrix: Imatrix,
    entry_count: usize,
    /// The user has left entries out, and need not be told that they are missing.
    is_filtered: bool,
}

impl Importance {
    /// An imatrix of which the filters leave nothing counts as none.
    pub fn open(model: &Gguf, pruning: &Pruning, options: &Options) -> Result<Option<Self>> {
        let (include, exclude) = (&options.include_weights, &options.exclude_weights);
        if !include.is_empty() && !exclude.is_empty() {
            return Err(Error::Usage(
                "--include-weights and --exclude-weights cannot be combined".into(),
            ));
        }
        let Some(path) = &options.imatrix else { return Ok(None) };
        let mut imatrix = Imatrix::open(path)?;
        if !model.tensors.iter().any(|tensor| imatrix.entries.contains_key(&*tensor.name())) {
            return Err(Error::input(
                path,
                "it was made for another model: none of its entries names a tensor of this one",
            ));
        }

        let has_any = |name: &str, parts: &[String]| parts.iter().any(|part| name.contains(part));
        imatrix.entries.retain(|name, _| {
            (include.is_empty() || has_any(name, include)) && !has_any(name, exclude)
        });
        let entry_count = imatrix.entries.len();
        let renamed = |(name, values): (String, Vec<f32>)| Some((pruning.rename(&name)?, values));
        imatrix.entries = imatrix.entries.into_iter().filter_map(renamed).collect();
        let is_filtered = !include.is_empty() || !exclude.is_empty();
        Ok((entry_count > 0).then_some(Self { imatrix, entry_count, is_filtered }))
    }

    /// One value for each column of each expert.
    pub fn of(&self, tensor: &Tensor) -> Result<Option<&[f32]>> {
        let name = tensor.name();
        let needed = tensor.shape[0] * tensor.dimension(2);
        match self.imatrix.entries.get(&*name) {
            Some(values) if values.len() == needed => Ok(Some(values)),
            // A lookup table has no input activations, so whatever is filed under it is not its own.
            Some(values) if Role::of(&name) != Role::Embedding => {
                let found = values.len();
                let problem = format!(
                    "it was made for another model: it has {found} values for tensor '{name}', which needs {needed}"
                );
                Err(Error::input(&self.imatrix.path, problem))
            }
            _ => Ok(None),
        }
    }

    pub fn warnings(&self, choices: &[Choice]) -> impl Iterator<Item = String> {
        let lacks_entry = |choice: &Choice| {
            let is_expected = !self.is_filtered
                && !matches!(Role::of(&choice.tensor.name()), Role::Embedding | Role::Output);
            is_expected
                && choice.is_conversion()
                && choice.decision.format.uses_importance()
                && choice.importance().is_none()
        };
        let has_zero_sub_block = |choice: &Choice| {
            let mut sub_blocks = choice
                .importance()
                .unwrap_or_default()
                .chunks(choice.decision.format.layout().sub_block_len);
            sub_blocks.any(|values| values.iter().all(|&value| value == 0.0))
        };
        let missing = names_of(choices, lacks_entry)
            .map(|names| format!("has no entry for {names}; they are"));
        let zero = names_of(choices, has_zero_sub_block)
            .map(|names| format!("is zero over whole sub-blocks of {names}; those are"));
        missing
            .into_iter()
            .chain(zero)
            .map(|trouble| format!("the imatrix {trouble} quantized as if there were none"))
    }

    /// Notes in the output which imatrix shaped it.
    pub fn record(&self, metadata: &mut Metadata) {
        let text = |bytes: &[u8]| Value::string(&bytes[..bytes.len().min(LONGEST_PROVENANCE)]);
        let Imatrix { path, dataset, chunk_count, .. } = &self.imatrix;
        metadata.set("quantize.imatrix.file", text(path.as_os_str().as_encoded_bytes()));
        if let Some(dataset) = dataset {
            metadata.set("quantize.imatrix.dataset", text(dataset));
        }
        metadata.set("quantize.imatrix.entries_count", Value::u32(self.entry_count as u32));
        if *chunk_count > 0 {
            metadata.set("quantize.imatrix.chunks_count", Value::u32(*chunk_count));
        }
    }
}
