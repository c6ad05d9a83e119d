//! The `requant` command: turns flags into a job, and its results into reports.

mod arguments;
mod batch;
mod commands;
mod compare;
mod failure;
mod flags;
mod inspect;
mod overrides;
mod page;
mod progress;
mod quantize;
mod signals;
mod terminal;
mod types;

use arguments::{Arguments, Command};
use failure::Failure;

fn main() {
    disable_mesa_device_selection();
    requant::name_options_with(flags::spell);
    let words: Vec<_> = std::env::args_os().collect();
    // Known even if the rest makes no sense.
    let as_json = words.iter().take_while(|word| *word != "--").any(|word| word == "--json");
    let result = Arguments::read(&words).and_then(run);
    // Returning would wait for any GPU driver that is still compiling a shader for the finished job.
    signal_hook::low_level::exit(result.map_or_else(|failure| failure.report(as_json), |()| 0))
}

fn run(Arguments { command, job, common }: Arguments) -> Result<(), Failure> {
    if command.is_some() && !job.is_empty() {
        return Err(Failure::usage("a command comes first, and its options after it"));
    }
    // Without it a signal still ends the job, and leaves a partial file for the next run to replace.
    let _ = signals::watch(common.json);
    match command {
        None => quantize::run(job, &common),
        Some(Command::Batch(arguments)) => batch::run(*arguments, &common),
        Some(Command::Inspect { model }) => inspect::run(&model, &common),
        Some(Command::Compare(arguments)) => compare::run(&arguments, &common),
        Some(Command::Calibrate { model, text, output, sample }) => {
            quantize::calibrate(model, &output, &sample.options(Some(text)), &common)
        }
        Some(Command::Types { name }) => types::run(name.as_deref(), &common),
        Some(Command::Completions { shell }) => commands::completions(shell),
        Some(Command::Devices) => commands::devices(&common),
        Some(Command::Bench { types, weights }) => commands::bench(&types, weights, &common),
    }
}

/// Mesa's layer looks for a display to rank adapters by, and prints errors where there is none.
/// requant does its own ranking.
#[expect(unsafe_code, reason = "the layer has no other switch")]
fn disable_mesa_device_selection() {
    // SAFETY: No other thread has started yet.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
}
