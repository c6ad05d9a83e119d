//! The `requant` command: turns flags into a job, and its results into reports.

mod arguments;
mod batch;
mod chart;
mod commands;
mod compare;
mod duration;
mod exit;
mod failure;
mod flags;
mod hub_names;
mod input;
mod inspect;
mod markup;
mod overrides;
mod page;
mod progress;
mod quantize;
mod ranking;
mod release;
mod run_command;
mod signals;
mod summary;
mod terminal;
mod types;
mod wildcards;

use arguments::{Arguments, Command};
use failure::Failure;

fn main() {
    disable_mesa_device_selection();
    requant::name_options_with(flags::spell);
    let words: Vec<_> = std::env::args_os().collect();
    // Looked for before parsing, so that a usage error is reported as JSON too.
    let as_json = words.iter().take_while(|word| *word != "--").any(|word| word == "--json");
    let result = Arguments::read(&words).and_then(run);
    // Exit at once: returning would wait for any GPU driver that is still compiling a shader.
    signal_hook::low_level::exit(
        result.map_or_else(|failure| exit::report(&failure, as_json), |()| 0),
    )
}

fn run(Arguments { command, job, common }: Arguments) -> Result<(), Failure> {
    if command.is_some() && !job.is_empty() {
        return Err(Failure::usage("a command comes first, and its options after it"));
    }
    // If this fails, a signal still ends the job, but leaves a partial file that the next run
    // replaces.
    let _ = signals::watch(common.json);
    match command {
        None => quantize::run(job, &common),
        Some(Command::Batch(arguments)) => batch::run(*arguments, &common),
        Some(Command::Release(arguments)) => release::run(&arguments, &common),
        Some(Command::Inspect { model }) => inspect::run(&model, &common),
        Some(Command::Compare(arguments)) => compare::run(&arguments, &common),
        Some(Command::Calibrate { model, text, output, adapters, sample }) => {
            quantize::calibrate(model, &adapters, &output, &sample.options(text), &common)
        }
        Some(Command::Types { name }) => types::run(name.as_deref(), &common),
        Some(Command::Completions { shell }) => commands::completions(shell),
        Some(Command::Devices) => commands::devices(&common),
        Some(Command::Bench { types, weights }) => commands::bench(&types, weights, &common),
    }
}

/// Mesa's device-select Vulkan layer ranks adapters by the display, and prints errors on a machine
/// that has none. requant ranks them itself.
#[expect(unsafe_code, reason = "the layer has no other switch")]
fn disable_mesa_device_selection() {
    // SAFETY: No other thread has started yet.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
}
