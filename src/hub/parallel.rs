//! Runs requests side by side.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use super::patience::Cancel;
use crate::error::{Error, Result};

/// The hub's CDN limits each connection's speed.
pub const CONNECTIONS: usize = 12;

/// Starts the items in their order, which rayon would not. The first failure cancels the others,
/// through the `Cancel` that they get.
pub fn for_each<T: Sync>(
    items: &[T],
    cancel: Cancel,
    work: impl Fn(&T, Cancel) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let failure = OnceLock::new();
    let cancel = || if failure.get().is_some() { Err(Error::Interrupted) } else { cancel() };
    let worker = || {
        while let Some(item) = items.get(next.fetch_add(1, Relaxed)) {
            if let Err(error) = cancel().and_then(|()| work(item, &cancel)) {
                let _ = failure.set(error);
                return;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..CONNECTIONS.min(items.len()) {
            // With fewer threads it only takes longer.
            let _ = thread::Builder::new().name("download".into()).spawn_scoped(scope, worker);
        }
        worker();
    });
    failure.into_inner().map_or(Ok(()), Err)
}
