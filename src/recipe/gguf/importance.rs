//! Matches the entries of an imatrix to a model's tensors.

use std::path::Path;

use super::choice::{GgufChoice, names_of};
use super::prune::Pruning;
use crate::container::gguf::{Gguf, GgufTensor, Imatrix, Metadata, Value};
use crate::error::terms::{CALIBRATE, EXCLUDE_WEIGHTS, IMATRIX, INCLUDE_WEIGHTS};
use crate::error::{Error, Result};
use crate::io::names::stored_path;
use crate::method::Calibration;
use crate::model::Role;
use crate::recipe::options::Options;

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
    pub fn open(
        model: &Gguf,
        pruning: &Pruning,
        options: &Options,
        calibration: Option<&Calibration>,
    ) -> Result<Option<Self>> {
        let (include, exclude) = (&options.include_weights, &options.exclude_weights);
        if !include.is_empty() && !exclude.is_empty() {
            return Err(Error::Usage(format!(
                "{INCLUDE_WEIGHTS} and {EXCLUDE_WEIGHTS} cannot be combined"
            )));
        }
        let mut imatrix = match (&options.imatrix, calibration) {
            (Some(path), _) => open_for(model, path)?,
            (None, Some(Calibration::Recorded(_))) if options.has_target() => {
                let problem = format!(
                    "a size target needs an {IMATRIX} before it can choose; {CALIBRATE} writes one"
                );
                return Err(Error::Usage(problem));
            }
            (None, Some(calibration)) => {
                Imatrix { path: calibration.path().into(), ..Imatrix::default() }
            }
            (None, None) => return Ok(None),
        };
        if let Some(calibration) = calibration {
            if !options.prune_layers.is_empty() {
                return Err(Error::Usage(
                    "prune the layers first, and calibrate what is left".into(),
                ));
            }
            promise_entries(&mut imatrix, model, calibration)?;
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
    pub fn of(&self, tensor: &GgufTensor) -> Result<Option<&[f32]>> {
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
                Err(Error::input(&self.imatrix.path, problem).in_tensor(&name))
            }
            _ => Ok(None),
        }
    }

    pub fn warnings(&self, choices: &[GgufChoice]) -> impl Iterator<Item = String> {
        let lacks_entry = |choice: &GgufChoice| {
            let is_expected = !self.is_filtered
                && !matches!(Role::of(&choice.tensor.name()), Role::Embedding | Role::Output);
            is_expected
                && choice.is_conversion()
                && choice.to.uses_importance()
                && choice.importance().is_none()
        };
        let has_zero_sub_block = |choice: &GgufChoice| {
            let mut sub_blocks =
                choice.importance().unwrap_or_default().chunks(choice.to.geometry().sub_block_len);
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
        let text = |path: &[u8]| {
            let path = stored_path(path);
            Value::string(&path[..path.len().min(LONGEST_PROVENANCE)])
        };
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

fn open_for(model: &Gguf, path: &Path) -> Result<Imatrix> {
    let imatrix = Imatrix::open(path)?;
    let has_entry =
        model.tensors.iter().any(|tensor| imatrix.entries.contains_key(&*tensor.name()));
    if has_entry { Ok(imatrix) } else { Err(for_another_model(path)) }
}

fn for_another_model(path: &Path) -> Error {
    Error::input(
        path,
        "it was made for another model: none of its entries names a tensor of this one",
    )
}

/// Adds a placeholder for each entry that calibration will fill, so that the plan can count on it.
fn promise_entries(imatrix: &mut Imatrix, model: &Gguf, calibration: &Calibration) -> Result<()> {
    let mut is_any_known = false;
    for tensor in &model.tensors {
        let (name, is_matrix) = (tensor.name(), tensor.trimmed_shape().len() == 2);
        if calibration.knows_members(&name)
            || (is_matrix && calibration.knows(&name, tensor.shape[0])?.is_some())
        {
            imatrix
                .entries
                .entry(tensor.name().into())
                .or_insert_with(|| vec![1.0; tensor.shape[0] * tensor.dimension(2)]);
            is_any_known = true;
        }
    }
    if is_any_known { Ok(()) } else { Err(for_another_model(calibration.path())) }
}
