//! What the workers of a run share from its start to its end.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Scope};

use crate::backend::seconds::Seconds;
use crate::engine::forecast::Pace;
use crate::error::{Error, Result, catch_panic, lock};

#[derive(Default)]
pub struct Tally {
    /// Blocks that a GPU left to the CPU.
    pub redone_blocks: AtomicU64,
    pub seconds: Mutex<Seconds>,
    pub is_cpu_used: AtomicBool,
    /// The speed of one CPU thread, counting only its time in kernels.
    pub cpu_pace: Pace,
    /// The first error, which stops every worker.
    failure: OnceLock<Error>,
}

impl Tally {
    pub fn add_seconds(&self, seconds: Seconds) {
        *lock(&self.seconds) += seconds;
    }

    /// Starts `count` threads that do `work`. An error or a panic in any of them fails the run.
    pub fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        name: &str,
        count: usize,
        work: impl Fn() -> Result<()> + Copy + Send + 'scope,
    ) {
        let guarded = move || self.fail_on(catch_panic(work).map_err(Error::Internal).flatten());
        for _ in 0..count {
            if let Err(cause) =
                thread::Builder::new().name(name.into()).spawn_scoped(scope, guarded)
            {
                return self.fail_on(Err(Error::no_thread(cause)));
            }
        }
    }

    pub fn fail_on(&self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_init(|| error);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Returns the workers' error, if they have had one.
    pub fn take_failure(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}
