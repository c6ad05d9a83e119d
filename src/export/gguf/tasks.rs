//! The tasks that fill the tensors of a GGUF file, and those among them that wait for calibration.

use crate::calibrate::{Calibration, Deferred, Input, Needs, Step, WeightName};
use crate::container::gguf::{Gguf, GgufTensor};
use crate::engine::{Destination, Encoding, Task};
use crate::error::Result;
use crate::recipe::gguf::{Awaited, GgufChoice};

/// Collects the tasks of a model: those that can run at once, and those that wait for calibration.
#[derive(Default)]
pub struct Tasks {
    pub immediate: Vec<Task>,
    pub deferred: Vec<Step>,
}

impl Tasks {
    pub fn add(
        &mut self,
        choice: &GgufChoice,
        destination: Destination,
        calibration: Option<&Calibration>,
    ) -> Result<()> {
        let inputs = match calibration {
            Some(calibration) if choice.is_conversion() && choice.entry.is_some() => {
                inputs_of(choice.tensor, calibration)?
            }
            _ => Vec::new(),
        };
        let needs = match inputs.first() {
            Some(input) if input.has_hessian && choice.to.has_gptq() => Some(Needs::Hessian),
            Some(_) if choice.to.uses_importance() => Some(Needs::MeanSquares),
            _ => None,
        };
        let Some(needs) = needs else {
            self.immediate.extend(tasks_of(choice, destination, choice.importance().is_some()));
            return Ok(());
        };
        for (task, input) in tasks_of(choice, destination, true).into_iter().zip(inputs) {
            // A file of statistics may have Hessians for only some experts.
            let needs = if input.has_hessian { needs } else { Needs::MeanSquares };
            self.deferred.push(Step::Encode(Deferred { task, input, needs }));
        }
        Ok(())
    }
}

/// The tensors for which `calibration` will give an imatrix entry.
pub fn awaited<'a>(model: &Gguf, calibration: &'a Calibration) -> Result<Awaited<'a>> {
    let mut tensors = Vec::new();
    for tensor in &model.tensors {
        if !inputs_of(tensor, calibration)?.is_empty() {
            tensors.push(tensor.name().into());
        }
    }
    Ok(Awaited { path: calibration.path(), tensors })
}

/// Returns an input for each of the tensor's matrices. The list is empty unless `calibration` has
/// statistics for all of them.
fn inputs_of(tensor: &GgufTensor, calibration: &Calibration) -> Result<Vec<Input>> {
    let name = tensor.name();
    let input_of =
        |member| calibration.input_of(WeightName { tensor: &name, member }, tensor.shape[0]);
    let rank = tensor.trimmed_shape().len();
    if rank == 2
        && let Some(input) = input_of(None)?
    {
        return Ok(vec![input]);
    }
    if rank > 3 {
        return Ok(Vec::new());
    }
    let members = (0..tensor.dimension(2)).map(|member| input_of(Some(member)));
    Ok(members.collect::<Result<Option<_>>>()?.unwrap_or_default())
}

/// Returns the tasks that encode a tensor. That is one task, or for a stack one for each matrix if
/// the matrices have separate imatrix entries or come from separate source tensors.
fn tasks_of(choice: &GgufChoice, destination: Destination, has_entries: bool) -> Vec<Task> {
    let &GgufChoice { tensor, to, .. } = choice;
    // For a float output, the conversion's cast to 16 bits is skipped, so that each value is
    // rounded only once.
    let matrix = if to.is_float() { tensor.matrix.uncast() } else { &tensor.matrix };
    let columns = matrix.columns;
    // A convolution's kernel has four dimensions, and is no stack of matrices.
    let is_kernel = tensor.shape.len() > 3;
    let is_by_member = has_entries || (matrix.mapped(0..0).is_none() && !is_kernel);
    let rows = if is_by_member { tensor.dimension(1) } else { matrix.rows };
    // A cast could treat the tensor as one flat run. Keeping its rows lets it share one read of the
    // source with other outputs.
    let keeps_rows = (to.is_float() && (32..=1 << 16).contains(&columns))
        || (choice.is_conversion() && to.is_quantized());
    let task = |index: usize| {
        let part = matrix.slice(index * rows..(index + 1) * rows);
        let part = if keeps_rows { part } else { part.recut(matrix.format.geometry().block_len) };
        let entry = choice.importance();
        let importance = entry.map(|all| all[index * columns % all.len()..][..columns].into());
        let destination = destination.after(to.bytes_for(index * rows * columns));
        Task::new(tensor.name().into(), part, Encoding::blocks(to, importance, destination))
    };
    (0..tensor.weights().checked_div(rows * columns).unwrap_or(0)).map(task).collect()
}
