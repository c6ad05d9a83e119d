//! The tasks of a GGUF file that wait for the statistics of their inputs.

use std::collections::HashMap;

use crate::engine::Task;
use crate::error::Result;
use crate::export::step::{Step, warning_if_scarce};
use crate::io::hash_of;
use crate::method::{Calibration, Statistics};
use crate::model::member_name;
use crate::recipe::gguf::GgufChoice;

/// Turns those of `tasks` that calibration improves into steps.
pub fn take_steps(
    calibration: &Calibration,
    choices: &[GgufChoice],
    tasks: &mut Vec<Task>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Step>> {
    let (mut gets_gptq, mut with_gptq) = (HashMap::new(), Vec::new());
    let mut stacks = HashMap::new();
    for GgufChoice { tensor, to, .. } in
        choices.iter().filter(|it| it.is_conversion() && it.entry.is_some())
    {
        let (name, columns) = (tensor.name().into_owned(), tensor.shape[0]);
        let known = match tensor.trimmed_shape().len() {
            _ if calibration.knows_members(&name) => {
                stacks.insert(name.clone(), 0..);
                calibration.knows(&member_name(&name, 0), columns)?
            }
            2 => calibration.knows(&name, columns)?,
            _ => None,
        };
        let Some(known) = known else { continue };
        if known.has_hessian && to.has_gptq() {
            with_gptq.push((name.clone(), columns, known));
            gets_gptq.insert(name, true);
        } else if to.uses_importance() {
            gets_gptq.insert(name, false);
        }
    }
    warnings.extend(warning_if_scarce(&with_gptq));
    let waiting = tasks.extract_if(.., |task| gets_gptq.contains_key(&task.name));
    // A stack has a task for each of its matrices, in their order.
    let step_of = |task: Task| {
        let member = stacks.get_mut(&task.name).and_then(Iterator::next);
        let weight = member.map_or(task.name.clone(), |index| member_name(&task.name, index));
        step(weight, gets_gptq[&task.name], task)
    };
    Ok(waiting.map(step_of).collect())
}

fn step(weight: String, gets_gptq: bool, task: Task) -> Step {
    Step {
        name: task.name.clone(),
        reads: vec![(weight.clone(), gets_gptq)],
        bytes: task.matrix.bytes() as u64,
        memory: 0,
        fingerprint: hash_of((&task.matrix, task.encodings[0].to)),
        tasks: Box::new(move |statistics: &Statistics| {
            let (inputs, mut task) = (&statistics[&weight], task.clone());
            task.encodings[0].importance = Some(inputs.mean_squares.clone());
            task.encodings[0].gptq = inputs.gptq.clone().filter(|_| gets_gptq);
            Ok(vec![task])
        }),
    }
}
