//! The parts of an output that wait for calibration. Their places in the files are already settled.

use super::edit::Edit;
use super::input::{Demand, Input, Needs};
use super::statistics::LayerStatistics;
use crate::engine::{Destination, Task};
use crate::error::Result;
use crate::format::Format;
use crate::io::{Span, hash_of};

pub enum Step {
    Encode(Deferred),
    /// The weights change before they are encoded.
    Edit(Edit),
    Record(ImatrixEntry),
}

/// A task that lacks only its imatrix entry, or for GPTQ its Hessian.
pub struct Deferred {
    /// The task, which has exactly one encoding.
    pub task: Task,
    pub input: Input,
    pub needs: Needs,
}

/// The two tensors that an imatrix file has for a weight.
pub struct ImatrixEntry {
    pub name: String,
    /// One input for each matrix of the weight.
    pub inputs: Vec<Input>,
    /// How many token counts are stored. Each expert has its own, but the heads of a stack all see
    /// every token and share one.
    pub counts: usize,
    pub sums_destination: Destination,
    pub counts_destination: Destination,
    /// The size of the weight, for the progress.
    pub source_bytes: u64,
}

impl Step {
    pub fn demands(&self) -> Vec<Demand<'_>> {
        match self {
            Self::Encode(Deferred { task, input, needs }) => {
                vec![Demand { tensor: &task.name, input: *input, needs: *needs }]
            }
            Self::Edit(edit) => edit.demands().collect(),
            Self::Record(entry) => {
                let demand =
                    |&input| Demand { tensor: &entry.name, input, needs: Needs::MeanSquares };
                entry.inputs.iter().map(demand).collect()
            }
        }
    }

    /// Returns the step's task if it is to be encoded with GPTQ.
    pub fn for_gptq(&self) -> Option<&Deferred> {
        match self {
            Self::Encode(deferred) if deferred.needs == Needs::Hessian => Some(deferred),
            _ => None,
        }
    }

    /// How many bytes of the source the step covers.
    pub fn source_bytes(&self) -> u64 {
        match self {
            Self::Encode(deferred) => deferred.task.matrix.bytes() as u64,
            Self::Edit(edit) => {
                edit.tensors.iter().map(|tensor| tensor.matrix.bytes() as u64).sum()
            }
            Self::Record(entry) => entry.source_bytes,
        }
    }

    /// A hash of all that its tasks depend on, besides the statistics.
    pub fn fingerprint(&self) -> u64 {
        match self {
            Self::Encode(Deferred { task, needs, .. }) => {
                hash_of((&task.matrix, task.encodings[0].to, needs))
            }
            Self::Edit(edit) => edit.fingerprint(),
            Self::Record(entry) => hash_of(&entry.name),
        }
    }

    /// Returns the step's finished tasks. `statistics` has to hold all of its
    /// [demands](Self::demands).
    pub fn tasks(&self, statistics: &LayerStatistics) -> Result<Vec<Task>> {
        match self {
            Self::Encode(deferred) => Ok(vec![deferred.complete(statistics)]),
            Self::Edit(edit) => edit.tasks(statistics),
            Self::Record(entry) => Ok(entry.tasks(statistics)),
        }
    }
}

impl Deferred {
    fn complete(&self, statistics: &LayerStatistics) -> Task {
        let statistics = &statistics[&self.input.id];
        let mut task = self.task.clone();
        task.encodings[0].importance = Some(statistics.mean_squares.clone());
        if self.needs == Needs::Hessian {
            task.encodings[0].gptq = statistics.gptq.clone();
        }
        task
    }
}

impl ImatrixEntry {
    fn tasks(&self, statistics: &LayerStatistics) -> Vec<Task> {
        let mut sums = Vec::new();
        let mut counts = Vec::new();
        for input in &self.inputs {
            let found = &statistics[&input.id];
            sums.extend(found.mean_squares.iter().map(|mean| mean * found.tokens as f32));
            counts.push(found.tokens as f32);
        }
        counts.truncate(self.counts);
        let store = |values: &[f32], destination| {
            Task::copy(self.name.clone(), Span::owned(Format::F32.to_bytes(values)), destination)
        };
        vec![store(&sums, self.sums_destination), store(&counts, self.counts_destination)]
    }
}
