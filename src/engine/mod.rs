//! Cuts planned work into chunks, feeds the backends, writes results by position, and commits.

mod devices;
mod encode;
mod folder;
mod forecast;
mod journal;
mod kernels;
mod measure;
mod merge;
mod queue;
mod settings;
mod staged;
#[cfg(test)]
mod tests;
mod tiles;
mod work;
mod workers;

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use crate::cpu::Cpu;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::seconds::timed;
use devices::Gpus;
use folder::StagedFolder;
pub use journal::hash_of;
pub use settings::{Backend, Hardware, Outcome, Progress};
use staged::StagedFile;
pub use work::{Destination, Encoding, Later, OutputFile, RowScales, Task, Work};
use workers::Crew;
pub use workers::{GPU_SLOTS, Run};

/// Called from any worker after each chunk. `Break` cancels the run.
pub type OnProgress<'a> = &'a (dyn Fn(Progress) -> ControlFlow<()> + Sync);

/// Enough that mapping, releasing and writing a piece cost few system calls.
const PIECE_WEIGHTS: usize = 1 << 21;

/// Few enough that a tile stays in a core's own cache while it is transposed and encoded.
const CHUNK_WEIGHTS: usize = 1 << 16;

pub fn run(work: &Work, hardware: &Hardware, on_progress: OnProgress) -> Result<Outcome> {
    let cpu = Cpu::detect();
    let crew = Crew {
        cpu,
        threads: hardware.thread_count(),
        piece_weights: PIECE_WEIGHTS,
        chunk_weights: CHUNK_WEIGHTS,
        gpus: &Gpus::for_hardware(hardware, cpu)?,
    };
    let mut outcome = run_with(work, &crew, on_progress)?;
    outcome.warnings.extend(Cpu::warning());
    Ok(outcome)
}

fn run_with(work: &Work, crew: &Crew, on_progress: OnProgress) -> Result<Outcome> {
    let arithmetic = crew.gpus.only_gpu().map_or(crew.cpu.name(), Gpu::name);
    let fingerprints =
        if work.resume { journal::fingerprints(work, arithmetic) } else { Vec::new() };
    let folders = work.folders.iter().map(|path| StagedFolder::create(path, work));
    let mut folders = folders.collect::<Result<Vec<_>>>()?;
    let stage = |(index, file): (usize, &OutputFile)| {
        let place = folders.iter().find_map(|folder| folder.place(&file.path));
        let path = place.as_deref().unwrap_or(&file.path);
        StagedFile::create(file, path, &work.inputs, fingerprints.get(index).copied())
    };
    let files = work.files.iter().enumerate().map(stage).collect::<Result<Vec<_>>>()?;
    #[cfg(unix)]
    StagedFile::check_room(&files)?;
    let mut outcome = crew.fill(&files, work, on_progress)?;
    outcome.resumed_bytes = files.iter().map(StagedFile::resumed_bytes).sum();
    let stale = work.files.iter().zip(&files).filter(|(_, staged)| staged.was_stale());
    let named = stale.map(|(file, _)| {
        work.folders.iter().find(|it| file.path.starts_with(it)).unwrap_or(&file.path)
    });
    outcome.warnings.extend(named.collect::<BTreeSet<_>>().into_iter().map(|path| {
        format!(
            "{} was started over: the source, an option or requant has changed since the last run",
            path.display()
        )
    }));
    timed(&mut outcome.stages.write, || StagedFile::commit_all(files))?;
    folders.iter_mut().try_for_each(StagedFolder::commit)?;
    Ok(outcome)
}
