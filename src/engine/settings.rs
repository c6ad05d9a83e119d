//! How the caller steers a run, and what it hears back.

use std::num::NonZeroUsize;

use serde::Serialize;

use crate::backend::seconds::Seconds;

/// Where the encoding happens. The bytes are the same everywhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The CPU threads, joined by every hardware GPU where that saves time. If a GPU fails, the CPU
    /// finishes its share. A run does not wait for a driver that is still starting or compiling,
    /// but the thread that called it does so before it ends.
    #[default]
    Auto,
    /// The best adapter, even a software one, or those that [`Hardware::device`] names. Having
    /// none, or losing one, is an error.
    Gpu,
    /// The CPU threads alone. No graphics driver is loaded.
    Cpu,
}

/// The hardware for a run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Hardware {
    /// Where to encode.
    pub backend: Backend,
    /// An index from [`devices`](crate::devices) or part of a name, or several with commas between
    /// them. With this, [`Backend::Auto`] uses those adapters whatever they are.
    pub device: Option<String>,
    /// How many CPU threads encode, or read and write for [`Backend::Gpu`];
    /// by default one for each core, and at most four for each.
    pub threads: Option<NonZeroUsize>,
}

impl Hardware {
    /// Some more threads than cores hide a slow disk. More than this only cost memory.
    const THREADS_PER_CORE: usize = 4;

    pub(crate) fn thread_count(&self) -> usize {
        self.threads.map_or(cores(), NonZeroUsize::get).min(Self::THREADS_PER_CORE * cores())
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// What a finished run has to tell.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// What did the encoding: `cpu`, `gpu` or `cpu+gpu`.
    pub backend: &'static str,
    /// The name of the GPU, if one took part. The names of several are joined with ` + `.
    pub device: Option<String>,
    /// Blocks whose values lie outside the range in which every GPU is exact.
    pub redone_on_cpu: u64,
    /// Bytes of the outputs that an earlier run had written already.
    pub resumed_bytes: u64,
    /// The time of each stage, without that of calibration.
    pub stages: Seconds,
    /// What went wrong without changing the result.
    pub warnings: Vec<String>,
}
