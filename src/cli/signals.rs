//! Ends a job on Ctrl-C. Some steps, such as factoring a Hessian or compiling a shader, take
//! minutes and cannot be cancelled, so a separate thread removes the partial outputs and exits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{io, thread};

use signal_hook::{consts, flag, low_level};

use super::{Failure, exit, progress};

const POLLING_INTERVAL: Duration = Duration::from_millis(20);

pub fn watch(as_json: bool) -> io::Result<()> {
    // With SIGXFSZ caught, exceeding `ulimit -f` is a write error, like a full disk.
    #[cfg(unix)]
    flag::register(consts::SIGXFSZ, Arc::default())?;

    let interrupted = Arc::new(AtomicBool::new(false));
    let seen = interrupted.clone();
    thread::Builder::new().name("signals".into()).spawn(move || {
        while !seen.load(Relaxed) {
            thread::sleep(POLLING_INTERVAL);
        }
        let _no_more_outputs = requant::remove_partial_outputs();
        progress::hide();
        low_level::exit(exit::report(&Failure::Signal, as_json))
    })?;
    for signal in [consts::SIGINT, consts::SIGTERM] {
        // A second signal kills the process at once.
        flag::register_conditional_default(signal, interrupted.clone())?;
        flag::register(signal, interrupted.clone())?;
    }
    Ok(())
}
