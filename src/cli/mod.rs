//! Turns flags into a job, and its results into reports.

mod arguments;
mod batch;
mod commands;
mod compare;
mod flags;
mod inspect;
mod overrides;
mod page;
mod quantize;
pub mod terminal;

use std::io;
use std::path::PathBuf;

use clap::Parser;

use arguments::{Arguments, Command};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Job(#[from] requant::Error),
    #[error("cannot write to standard output: {0}")]
    Report(io::Error),
    #[error("cannot write {}: {cause}", path.display())]
    Page { path: PathBuf, cause: io::Error },
    #[error("the GPU's bytes differ from the CPU's; please report this with `requant devices`")]
    Disagreement,
    #[error("{} is already the output of {}; rename one of the two models", output.display(), first.display())]
    SameName { output: PathBuf, first: PathBuf },
    #[error("{failed} of {total} models failed")]
    Batch { failed: usize, total: usize },
}

impl Failure {
    pub fn exit_code(&self) -> i32 {
        match self {
            Self::Job(requant::Error::Usage(_)) => 2,
            // What a shell reports for a program that Ctrl-C killed.
            Self::Job(requant::Error::Interrupted) => 130,
            _ => 1,
        }
    }
}

pub fn run() -> Result<(), Failure> {
    let Arguments { command, job, common } = Arguments::parse();
    if command.is_some() && !job.is_empty() {
        return Err(requant::Error::Usage(
            "a command comes first, and its options after it".into(),
        )
        .into());
    }
    match command {
        Some(Command::Batch { type_name, folder, inputs, flags }) => {
            batch::run(&type_name, &folder, &inputs, &flags, &common)
        }
        None => quantize::run(job, &common),
        Some(Command::Inspect { model }) => inspect::run(&model, &common),
        Some(Command::Compare(arguments)) => compare::run(&arguments, &common),
        Some(Command::Calibrate { model, text, output, sample }) => {
            quantize::calibrate(model, &output, &sample.options(Some(text)), &common)
        }
        Some(Command::Types { name }) => commands::types(name.as_deref(), &common),
        Some(Command::Completions { shell }) => commands::completions(shell),
        Some(Command::Devices) => commands::devices(&common),
        Some(Command::Bench { types, weights }) => commands::bench(&types, weights, &common),
    }
}
