//! The hardware settings of a run.

use std::num::NonZeroUsize;

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};

/// Where the encoding happens. Every backend writes the same bytes, except in a job that runs the
/// model on calibration text: its last bits depend on the backend and the processor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The CPU threads, joined by every hardware GPU where that saves time. If a GPU fails, the CPU
    /// finishes its share. A run returns without waiting for a driver that is still starting or
    /// compiling, but on Unix the calling thread waits for that driver when it exits.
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
    /// An index from [`devices`](crate::devices) or part of a name, or a comma-separated list of
    /// those. If set, [`Backend::Auto`] uses these adapters, even software ones.
    pub device: Option<String>,
    /// How many CPU threads encode, or read and write for [`Backend::Gpu`]. The default is one per
    /// core, and the limit is four per core.
    pub threads: Option<NonZeroUsize>,
}

impl Hardware {
    /// Extra threads hide a slow disk's latency. Beyond this many they only cost memory.
    const THREADS_PER_CORE: usize = 4;

    pub(crate) fn thread_count(&self) -> usize {
        self.threads.map_or(cores(), NonZeroUsize::get).min(Self::THREADS_PER_CORE * cores())
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// Idle threads of a pool spin, so more of them than cores would take time from the rest.
pub fn thread_pool(threads: usize) -> Result<ThreadPool> {
    ThreadPoolBuilder::new().num_threads(threads.min(cores())).build().map_err(Error::no_thread)
}
