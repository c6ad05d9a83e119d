//! Turns flags into a job, and its results into reports.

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

/// Returns the exit status.
pub fn main() -> i32 {
    let words: Vec<_> = std::env::args_os().collect();
    // Known even if the rest makes no sense.
    let as_json = words.iter().take_while(|word| *word != "--").any(|word| word == "--json");
    Arguments::read(&words).and_then(run).map_or_else(|failure| failure.report(as_json), |()| 0)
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
