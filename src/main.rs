//! The `requant` command.

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    disable_mesa_device_selection();
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            cli::terminal::note(format_args!("requant: {failure}"));
            failure.exit_code()
        }
    }
}

/// Mesa's layer looks for a display to rank adapters by, and prints errors where there is none.
/// requant does its own ranking.
#[expect(unsafe_code, reason = "the layer has no other switch")]
fn disable_mesa_device_selection() {
    // SAFETY: No other thread has started yet.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
}
