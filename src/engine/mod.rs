//! Cuts planned work into chunks, feeds the backends, and writes results by position.

mod demand;
mod devices;
mod encode;
mod fingerprint;
mod forecast;
mod kernels;
mod measure;
mod merge;
mod progress;
mod queue;
mod settings;
#[cfg(test)]
mod tests;
mod tiles;
mod work;
mod workers;

use crate::backend::cpu::Cpu;
use crate::backend::gpu::Gpu;
use crate::backend::seconds::timed;
use crate::error::Result;
use crate::io::{StagedFile, Staging};
pub use demand::Demand;
use devices::Gpus;
pub use progress::{Meter, OnProgress, Progress, Stage};
pub use settings::{Backend, Hardware, Outcome, cores};
pub use work::{Destination, Encoding, Later, RowScales, Task, Work};
use workers::Crew;
pub use workers::Run;

/// Enough that mapping, releasing and writing a piece cost few system calls.
const PIECE_WEIGHTS: usize = 1 << 21;

/// Few enough that a tile stays in a core's own cache while it is transposed and encoded.
const CHUNK_WEIGHTS: usize = 1 << 16;

pub fn run(work: &Work, hardware: &Hardware, on_progress: OnProgress) -> Result<Outcome> {
    work.check_memory(hardware.thread_count())?;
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
    let fingerprints = work.resume.then(|| fingerprint::fingerprints(work, arithmetic));
    let staging = Staging::new(work.outputs(), fingerprints.as_deref())?;
    let filled = crew.fill(&staging.files, work, on_progress);
    // An input that has changed is the cause of whatever else went wrong.
    work.check_sources().inspect_err(|_| staging.discard_progress())?;

    let mut outcome = filled?;
    outcome.resumed_bytes = staging.files.iter().map(StagedFile::resumed_bytes).sum();
    outcome.warnings.extend(staging.started_over().into_iter().map(|path| {
        format!(
            "{} was started over: the source, an option or requant has changed since the last run",
            path.display()
        )
    }));
    timed(&mut outcome.stages.write, || staging.commit())?;
    Ok(outcome)
}
