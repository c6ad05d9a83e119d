//! Threads that a run does not wait for, because no call into a graphics driver can be cancelled.

use std::cell::RefCell;
use std::thread::{self, JoinHandle};

use crate::error::{Error, Result};

/// Joins the threads when the one that started them ends. On Unix, `exit` runs a driver's
/// destructors while other threads still run, and one that is compiling a shader would crash.
/// Windows stops the other threads first.
struct Unfinished(Vec<JoinHandle<()>>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if cfg!(unix) {
            self.0.drain(..).for_each(|thread| drop(thread.join()));
        }
    }
}

thread_local! {
    static UNFINISHED: RefCell<Unfinished> = const { RefCell::new(Unfinished(Vec::new())) };
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name("driver".into()).spawn(work);
    let thread = thread.map_err(Error::no_thread)?;
    UNFINISHED.with_borrow_mut(|Unfinished(threads)| {
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread);
    });
    Ok(())
}
