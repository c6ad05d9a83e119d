//! Chooses the backend for a size target's probes, and tells how long they and the run will take.

use super::timetable::ProbedJob;
use crate::backend::cpu::Cpu;
use crate::backend::effort::Effort;
use crate::calibrate::Measuring;
use crate::engine::{Gpus, Hardware, MemoryNeed};
use crate::error::Result;
use crate::export::Export;
use crate::progress::{OnProgress, Progress};
use crate::runtime::{Text, product_speed};

/// Calls `plan_on` with the GPU that is to run the probes, or with None for the CPU. Warnings about
/// the GPUs are left to the run, which opens the same ones.
pub fn plan(
    text: &Text,
    effort: Effort,
    hardware: &Hardware,
    on_progress: OnProgress,
    plan_on: impl Fn(Measuring) -> Result<Export>,
) -> Result<Export> {
    let cpu = Cpu::detect();
    let threads = rayon::current_num_threads();
    let need = MemoryNeed { bytes: text.bytes(threads), ..MemoryNeed::default() };
    let gpus = Gpus::for_hardware(hardware, cpu, move || need.spare(0))?;
    let open = gpus.open_for_model(cpu, text.seconds(threads))?;
    gpus.attempt(gpus.choose_for_model(&open, threads, product_speed)?, |gpu| {
        let estimate = ProbedJob::estimate(text, effort, gpu)?;
        let expected_seconds = estimate.as_ref().map(|job| job.probes);
        let later_seconds = estimate.as_ref().map(|job| job.run);
        let on_progress =
            &|progress| on_progress(Progress { expected_seconds, later_seconds, ..progress });
        plan_on(Measuring { gpu, on_progress })
    })
}
