//! Matches the entries of an imatrix to a model's tensors.

use std::collections::BTreeSet;
use std::path::Path;

use super::choice::{Entry, GgufChoice, names_of};
use super::prune::Pruning;
use crate::container::gguf::{Gguf, GgufTensor, Imatrix, Metadata, Value};
use crate::error::{Error, Result};
use crate::io::names::stored_path;
use crate::model::Role;
use crate::recipe::options::{GgufOptions, ImatrixFilter};
use crate::recipe::reason::Reason;

/// llama-quantize keeps these strings in a buffer of 128 bytes.
const LONGEST_PROVENANCE: usize = 127;

/// The entries that calibration will measure as the job runs.
pub struct Awaited<'a> {
    /// The path of the calibration text, or of the statistics file.
    pub path: &'a Path,
    pub tensors: Vec<String>,
}

pub struct Importance {
    /// The imatrix, whose entries have the tensors' names after pruning. If the job has no imatrix
    /// file, this has no entries and holds only the path of the calibration.
    imatrix: Imatrix,
    has_file: bool,
    /// The tensors that get an entry only from calibration.
    awaited: BTreeSet<String>,
    /// The number of entries before any layers were pruned.
    entry_count: usize,
    /// Whether the user has filtered entries out, and so needs no warning that they are missing.
    is_filtered: bool,
}

impl Importance {
    /// Opens the job's imatrix. None if there is none, or if the user's filter leaves no entry.
    pub fn open(
        model: &Gguf,
        pruning: &Pruning,
        options: &GgufOptions,
        awaited: Option<Awaited>,
    ) -> Result<Option<Self>> {
        let mut imatrix = match (&options.imatrix, &awaited) {
            (Some(path), _) => open_for(model, path)?,
            (None, Some(awaited)) => Imatrix { path: awaited.path.into(), ..Imatrix::default() },
            (None, None) => return Ok(None),
        };
        if let Some(awaited) = awaited.as_ref().filter(|awaited| awaited.tensors.is_empty()) {
            return Err(for_another_model(awaited.path));
        }
        let filter = &options.imatrix_filter;
        imatrix.entries.retain(|name, _| filter.admits(name));
        let awaited = awaited.into_iter().flat_map(|awaited| awaited.tensors);
        let awaited: BTreeSet<_> = awaited
            .filter(|name| filter.admits(name) && !imatrix.entries.contains_key(name))
            .collect();

        let entry_count = imatrix.entries.len() + awaited.len();
        let renamed = |(name, values): (String, Vec<f32>)| Some((pruning.rename(&name)?, values));
        imatrix.entries = imatrix.entries.into_iter().filter_map(renamed).collect();
        Ok((entry_count > 0).then_some(Self {
            imatrix,
            has_file: options.imatrix.is_some(),
            awaited,
            entry_count,
            is_filtered: *filter != ImatrixFilter::All,
        }))
    }

    pub fn has_entry(&self, tensor: &GgufTensor) -> bool {
        let name = tensor.name();
        self.imatrix.entries.contains_key(&*name) || self.awaited.contains(&*name)
    }

    pub fn of(&self, tensor: &GgufTensor) -> Result<Option<Entry<'_>>> {
        let name = tensor.name();
        let Some(values) = self.imatrix.entries.get(&*name) else {
            return Ok(self.awaited.contains(&*name).then_some(Entry::Awaited));
        };
        let found = values.len();
        let needed = tensor.shape[0] * tensor.dimension(2);
        if found == needed {
            return Ok(Some(Entry::Given(values)));
        }
        // An embedding has no input to measure, so an entry of the wrong size under its name is
        // ignored, and is no error.
        if Role::of(&name) == Role::Embedding {
            return Ok(None);
        }
        let problem = format!(
            "it was made for another model: it has {found} values for tensor '{name}', which needs {needed}"
        );
        Err(Error::input(&self.imatrix.path, problem).in_tensor(&name))
    }

    pub fn warnings(&self, choices: &[GgufChoice]) -> Vec<String> {
        let lacks_entry = |choice: &GgufChoice| {
            let is_end = matches!(Role::of(&choice.tensor.name()), Role::Embedding | Role::Output);
            let is_expected =
                self.is_filtered || is_end || matches!(choice.reason, Reason::MtpLayer);
            !is_expected && choice.wants_importance() && choice.entry.is_none()
        };
        let has_zero_sub_block = |choice: &GgufChoice| {
            let entry = choice.importance().unwrap_or_default();
            let mut sub_blocks = entry.chunks(choice.to.geometry().sub_block_len);
            sub_blocks.any(|values| values.iter().all(|&value| value == 0.0))
        };
        let mut warnings = Vec::new();
        if let Some(names) = names_of(choices, lacks_entry) {
            warnings.push(if self.has_file {
                format!(
                    "the imatrix has no entry for {names}; they are quantized as if there were none"
                )
            } else {
                let path = self.imatrix.path.display();
                format!("{path} gives no statistics for {names}; they are quantized without any")
            });
        }
        if let Some(names) = names_of(choices, has_zero_sub_block) {
            warnings.push(format!(
                "the imatrix is zero over whole sub-blocks of {names}; those are quantized as if there were none"
            ));
        }
        warnings
    }

    /// Records in the output's metadata which imatrix was used.
    pub fn record(&self, metadata: &mut Metadata) {
        let text = |path: &[u8]| {
            let path = stored_path(path);
            Value::string(&path[..path.len().min(LONGEST_PROVENANCE)])
        };
        let Imatrix { path, dataset, chunk_count, .. } = &self.imatrix;
        metadata.set("quantize.imatrix.file", text(path.as_os_str().as_encoded_bytes()));
        if let Some(mut dataset) = dataset.as_deref() {
            // The bytes are then not llama-quantize's anyway, and need name none of the user's folders.
            if path.is_absolute() {
                dataset = dataset.rsplit(|byte| b"/\\".contains(byte)).next().unwrap_or(dataset);
            }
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
    let problem = "it was made for another model: none of its entries names a tensor of this one";
    Error::input(path, problem)
}
