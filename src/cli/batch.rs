//! `requant batch`: the same job for many models, where one that fails does not stop the rest.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use requant::Model;
use serde_json::json;

use super::arguments::{BatchArguments, Common, Positionals};
use super::failure::Description;
use super::quantize::PlannedJob;
use super::summary::Report;
use super::terminal::Column::{Left, Right};
use super::terminal::{note, print_json, table};
use super::{Failure, wildcards};

/// How one model of the batch fared.
struct BatchResult<'a> {
    input: &'a Path,
    result: Result<Report, Description>,
}

pub fn run(arguments: BatchArguments, common: &Common) -> Result<(), Failure> {
    let BatchArguments { type_name, paths, output, flags } = &arguments;
    let (folder, inputs) = match (output, &paths[..]) {
        (Some(folder), inputs) => (folder, inputs),
        (None, [folder, inputs @ ..]) if !inputs.is_empty() => (folder, inputs),
        _ => return Err(Failure::usage("a path is missing; expected batch TYPE FOLDER INPUT...")),
    };
    let inputs = &wildcards::expand(inputs);
    // A misspelt type would otherwise be reported once for each model.
    for name in type_name.split(',').filter(|name| !requant::is_type(name)) {
        requant::types(Some(name.trim()))?;
    }
    if inputs.len() > 1 && flags.options().save_recipe.is_some() {
        return Err(Failure::usage("--save-recipe takes one model"));
    }
    // No output may replace any input of the batch, even an input that fails to open.
    let paths_of =
        |input: &PathBuf| Model::open(input).map_or(vec![input.clone()], |model| model.paths());
    let protected: Vec<_> = inputs.iter().flat_map(paths_of).collect();
    let mut writers = HashMap::<PathBuf, &PathBuf>::new();
    // Resolve symlinks, since an output may be a link to a file that an earlier job wrote.
    let place = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    let mut results = Vec::new();
    for input in inputs {
        let words = Positionals {
            input: input.clone(),
            output: Some(folder.into()),
            is_parent: true,
            type_name: type_name.into(),
            threads: None,
        };
        let result = PlannedJob::plan(words, flags, common).and_then(|mut job| {
            job.plan.protect(protected.clone());
            let outputs: Vec<_> =
                job.plan.outputs().iter().map(|output| output.path.clone()).collect();
            for output in &outputs {
                if let Some(first) = writers.get(&place(output)) {
                    return Err(Failure::SameName { output: output.into(), first: first.into() });
                }
            }
            let result = job.run(flags.dry_run, common);
            writers.extend(outputs.iter().map(|output| (place(output), input)));
            result
        });
        if let Err(failure) = &result {
            note(format_args!("requant: {failure}"));
        }
        results.push(BatchResult { input, result: result.map_err(|failure| failure.describe()) });
    }

    if !common.quiet {
        table(
            [Left("model"), Right("written"), Right("seconds"), Left("result")],
            results.iter().map(row),
        )
        .iter()
        .for_each(note);
    }
    if common.json {
        let job = |BatchResult { input, result }: &BatchResult| match result {
            Ok(report) => json!(report),
            Err(failure) => {
                json!({ "input": input.display().to_string(), "failure": failure })
            }
        };
        print_json(&json!({ "jobs": results.iter().map(job).collect::<Vec<_>>() }))?;
    }
    match results.iter().filter(|job| job.result.is_err()).count() {
        0 => Ok(()),
        failed => Err(Failure::Batch { failed, total: inputs.len() }),
    }
}

fn row(BatchResult { input, result }: &BatchResult) -> [String; 4] {
    let input = input.display().to_string();
    match result {
        Ok(report) => {
            let bytes = HumanBytes(report.outputs.iter().map(|output| output.bytes).sum());
            [input, bytes.to_string(), format!("{:.1}", report.seconds), "done".into()]
        }
        Err(error) => [input, "-".into(), "-".into(), format!("failed: {}", error.message)],
    }
}
