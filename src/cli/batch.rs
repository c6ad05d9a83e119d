//! `requant batch`: the same job for many models, where one that fails does not stop the rest.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use requant::Error;
use serde_json::json;

use super::Failure;
use super::arguments::{Common, Words};
use super::flags::Flags;
use super::quantize::{Job, Report};
use super::terminal::{note, print_json, table};

pub fn run(
    type_name: &str,
    folder: &Path,
    inputs: &[PathBuf],
    flags: &Flags,
    common: &Common,
) -> Result<(), Failure> {
    // A misspelt type would otherwise be reported once for each model.
    type_name.split(',').try_for_each(|name| requant::types(Some(name.trim())).map(drop))?;
    if inputs.len() > 1 && flags.options().save_recipe.is_some() {
        return Err(Error::Usage("--save-recipe takes one model".into()).into());
    }
    let mut writers = HashMap::new();
    let mut results = Vec::new();
    for input in inputs {
        let words = Words {
            input: input.clone(),
            output: Some(folder.into()),
            is_parent: true,
            type_name: type_name.into(),
            threads: None,
        };
        let result = Job::plan(words, flags, common).map_err(Failure::from).and_then(|job| {
            for output in job.outputs() {
                let first = writers.entry(output.path.clone()).or_insert(input);
                if !std::ptr::eq(*first, input) {
                    return Err(Failure::SameName {
                        output: output.path.clone(),
                        first: first.to_path_buf(),
                    });
                }
            }
            job.run(flags.dry_run, common)
        });
        match result {
            Err(Failure::Job(Error::Interrupted)) => return Err(Error::Interrupted.into()),
            Err(failure) => {
                note(format_args!("requant: {failure}"));
                results.push((input, Err(failure.to_string())));
            }
            Ok(report) => results.push((input, Ok(report))),
        }
    }

    if !common.quiet {
        table(["model", ">written", ">seconds", "result"], results.iter().map(row))
            .iter()
            .for_each(note);
    }
    if common.json {
        let job = |(input, result): &(&PathBuf, Result<Report, String>)| match result {
            Ok(report) => json!(report),
            Err(error) => json!({ "input": input.display().to_string(), "error": error }),
        };
        print_json(&json!({ "jobs": results.iter().map(job).collect::<Vec<_>>() }))?;
    }
    match results.iter().filter(|(_, result)| result.is_err()).count() {
        0 => Ok(()),
        failed => Err(Failure::Batch { failed, total: inputs.len() }),
    }
}

fn row((input, result): &(&PathBuf, Result<Report, String>)) -> [String; 4] {
    let input = input.display().to_string();
    match result {
        Ok(report) => {
            let bytes = HumanBytes(report.outputs.iter().map(|output| output.bytes).sum());
            [input, bytes.to_string(), format!("{:.1}", report.seconds), "done".into()]
        }
        Err(error) => [input, "-".into(), "-".into(), format!("failed: {error}")],
    }
}
