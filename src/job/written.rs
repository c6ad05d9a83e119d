//! Opens an output that is complete but not yet in its place, to run it.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::container::checkpoint::json::{self, Json};
use crate::container::checkpoint::{CONFIG, Checkpoint};
use crate::container::{Container, gguf};
use crate::error::{Error, Result};
use crate::io::{OutputFile, StagedFile};
use crate::model::Transformer;
use crate::model::import::Readout;
use crate::runtime::open_to_judge;

/// Where an output is among the files of its plan.
pub struct OutputPlace {
    pub path: PathBuf,
    pub files: Range<usize>,
}

impl OutputPlace {
    /// The model maps the files, so drop it before they are renamed. `planned` and `staged` are all
    /// those of the plan. A checkpoint's side files are not in place yet, so it takes the source's
    /// `readout`.
    pub fn open(
        &self,
        planned: &[OutputFile],
        staged: &[StagedFile],
        readout: &Readout,
    ) -> Result<Transformer> {
        let planned = &planned[self.files.clone()];
        let staged = &staged[self.files.clone()];
        let container = if header_of(&planned[0]).starts_with(gguf::MAGIC) {
            open_gguf(&self.path, planned, staged)?
        } else {
            open_checkpoint(&self.path, planned, staged)?
        };
        open_to_judge(&container, readout)
    }
}

fn open_gguf(path: &Path, planned: &[OutputFile], staged: &[StagedFile]) -> Result<Container> {
    let mut shards = Vec::new();
    // The first shard is written last. A saved recipe is no shard.
    for (planned, staged) in planned.iter().zip(staged).rev() {
        if header_of(planned).starts_with(gguf::MAGIC) {
            shards.push(Arc::new(staged.map()?));
        }
    }
    gguf::read_shards(path, shards).map(Container::Gguf)
}

fn open_checkpoint(
    folder: &Path,
    planned: &[OutputFile],
    staged: &[StagedFile],
) -> Result<Container> {
    let config = planned.iter().find(|file| file.path == folder.join(CONFIG));
    let config = config.map(|file| json::parse(&String::from_utf8_lossy(header_of(file))));
    let Some(Ok(Json::Object(config))) = config else {
        return Err(Error::input(folder, format!("requant cannot run it, as it has no {CONFIG}")));
    };
    let mut shards = Vec::new();
    for (planned, staged) in planned.iter().zip(staged) {
        let is_weights = planned.path.extension().is_some_and(|end| end == "safetensors");
        if is_weights && planned.path.parent() == Some(folder) {
            let name = planned.path.file_name().unwrap_or_default();
            shards.push((name.into(), Arc::new(staged.map()?)));
        }
    }
    let mut model = Checkpoint::read(folder, None, None, shards)?;
    model.config = config;
    Ok(Container::Checkpoint(model.into()))
}

/// The bytes that are known while planning. For a small file such as a config, that is all of it.
fn header_of(file: &OutputFile) -> &[u8] {
    file.literals.first().map_or(&[], |(_, bytes)| bytes)
}
