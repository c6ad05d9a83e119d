//! The `requant` command.

mod cli;

fn main() {
    disable_mesa_device_selection();
    let status = cli::main();
    // Returning would wait for any GPU driver that is still compiling a shader for the finished job.
    signal_hook::low_level::exit(status)
}

/// Mesa's layer looks for a display to rank adapters by, and prints errors where there is none.
/// requant does its own ranking.
#[expect(unsafe_code, reason = "the layer has no other switch")]
fn disable_mesa_device_selection() {
    // SAFETY: No other thread has started yet.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
}
