//! Has the layout describe the chosen tensors, and gives each of their parts its place in a file.

use std::path::{Path, PathBuf};

use super::tensors::StoredInShard;
use super::{folder, shard};
use crate::engine::Work;
use crate::error::{Error, Result};
use crate::export::summary::PlannedTensor;
use crate::layout::Draft;
use crate::model::anatomy::Anatomy;
use crate::recipe::checkpoint::{Choice, Settings, quantized_model};

pub struct Drafter<'a> {
    pub anatomy: &'a Anatomy<'a>,
    pub settings: &'a Settings,
    /// The files that are copied, relative to the source's folder.
    pub side_files: &'a [PathBuf],
    pub path: &'a Path,
}

/// An output's files, with no tasks for its tensors yet. Both lists are in the order of the choices.
pub struct Placed {
    pub work: Work,
    pub stored: Vec<StoredInShard>,
    pub planned: Vec<PlannedTensor>,
    pub warnings: Vec<String>,
}

impl Drafter<'_> {
    pub fn place(&self, choices: &[Choice], timesteps: usize) -> Result<Placed> {
        let model = self.anatomy.model;
        let layout = self.settings.layout;
        let Draft { tensors, files, warnings } = layout
            .draft(&quantized_model(self.anatomy, choices, self.settings), timesteps)
            .map_err(|problem| Error::input(&model.path, problem))?;
        let mut stored = Vec::with_capacity(choices.len());
        let mut planned = Vec::with_capacity(choices.len());
        for (choice, storage) in choices.iter().zip(tensors) {
            let tensor = StoredInShard::new(choice, storage);
            planned.push(tensor.describe(choice));
            stored.push(tensor);
        }
        shard::check_names(&stored).map_err(|fault| fault.in_file(&model.path))?;

        let mut work = Work::default();
        if layout.is_one_file() {
            shard::add(&mut work, self.path.into(), model.shards[0].metadata.clone(), &mut stored);
        } else {
            work = folder::lay_out(model, &mut stored, files, self.side_files, self.path)?;
        }
        Ok(Placed { work, stored, planned, warnings })
    }
}
