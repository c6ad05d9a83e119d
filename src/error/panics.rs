//! A panic in a worker or a driver becomes an error of the job.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs `work`, and turns a panic into its message.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| match payload.downcast_ref::<&str>() {
        Some(literal) => literal.to_string(),
        None => payload.downcast_ref().cloned().unwrap_or_default(),
    })
}

/// Takes a lock even if a thread has panicked while holding it. That panic is what the job reports,
/// and a second one would hide it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
