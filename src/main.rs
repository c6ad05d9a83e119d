//! The `requant` command.

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            cli::terminal::note(format_args!("requant: {failure}"));
            failure.exit_code()
        }
    }
}
