//! The step for one block of a model: folds its scales, and makes the tasks for its tensors.

use std::collections::HashMap;

use super::folds::Fold;
use super::rescale::{self, Consumer};
use super::{Measured, activations, low_rank, method_of};
use crate::backend::chunk::Search;
use crate::engine::Task;
use crate::error::Result;
use crate::format::{Format, Rule};
use crate::io::hash_of;
use crate::method::Statistics;
use crate::model::bias_of;
use crate::plan::checkpoint::stored::{Content, Stored};
use crate::plan::schedule::Step;
use crate::scheme::{Data, Method};
use crate::tensor::Matrix;

#[derive(Default)]
pub struct Block {
    pub tensors: Vec<Stored>,
    pub reads: Vec<(String, bool)>,
    pub folds: Vec<Fold>,
}

/// The block's tensors as the folds leave them, by name.
#[derive(Default)]
struct Folded {
    values: HashMap<String, Vec<f32>>,
    /// What the inputs of each consumer are now divided by.
    input_scales: HashMap<String, Vec<f32>>,
}

impl Block {
    pub fn into_step(self) -> Step {
        let identity: Vec<_> =
            self.tensors.iter().map(|it| (it.tensor.matrix(), it.scheme)).collect();
        Step {
            name: self.reads.first().map_or(&self.tensors[0].tensor.name, |it| &it.0).clone(),
            reads: self.reads.clone(),
            bytes: self.tensors.iter().map(|it| it.tensor.data.range.len() as u64).sum(),
            memory: self.memory(),
            fingerprint: hash_of(identity),
            tasks: Box::new(move |statistics| self.tasks(statistics)),
        }
    }

    /// Folded and split tensors are all held as F32, and the largest twice as it becomes a task.
    fn memory(&self) -> u64 {
        let is_held = |it: &&Stored| {
            !self.folds.is_empty() || it.scheme.is_some_and(|it| method_of(it) != Method::Gptq)
        };
        let sizes = self.tensors.iter().filter(is_held).map(|it| it.tensor.shape.iter().product());
        4 * (sizes.clone().sum::<usize>() + sizes.max().unwrap_or(0)) as u64
    }

    fn tasks(&self, statistics: &Statistics) -> Result<Vec<Task>> {
        let mut folded = Folded::default();
        self.folds.iter().try_for_each(|fold| self.apply(fold, statistics, &mut folded))?;
        let mut tasks = Vec::new();
        // Weights come first, since they may need their biases.
        let (weights, others): (Vec<_>, Vec<_>) =
            self.tensors.iter().partition(|it| it.scheme.is_some());
        for stored in weights.into_iter().chain(others) {
            tasks.extend(self.tasks_for(stored, statistics, &mut folded)?);
        }
        Ok(tasks)
    }

    fn tensor(&self, name: &str) -> Option<&Stored> {
        self.tensors.iter().find(|it| it.tensor.name == name)
    }

    /// Empty for a tensor that the model does not have.
    fn values<'a>(&self, name: &str, folded: &'a mut Folded) -> Result<&'a mut [f32]> {
        let Some(matrix) =
            self.tensor(name).and_then(|it| it.tensor.matrix()).filter(|it| it.weights() > 0)
        else {
            return Ok(&mut []);
        };
        if !folded.values.contains_key(name) {
            folded.values.insert(name.into(), matrix.read_all(name)?);
        }
        Ok(folded.values.entry(name.into()).or_default())
    }

    fn apply(&self, fold: &Fold, statistics: &Statistics, folded: &mut Folded) -> Result<()> {
        fold.consumers.iter().try_for_each(|name| self.values(name, folded).map(drop))?;
        let consumer = |name: &String| {
            Some(Consumer { weights: &folded.values[name], format: self.tensor(name)?.format? })
        };
        let consumers: Vec<_> = fold.consumers.iter().filter_map(consumer).collect();
        let Some((name, _)) = self.reads.iter().find(|it| fold.consumers.contains(&it.0)) else {
            return Ok(());
        };
        let mut scales = rescale::scales(fold, &statistics[name], &consumers);

        let precision = self.tensor(&fold.producer).and_then(|it| it.tensor.dtype.precision());
        let producer = self.values(&fold.producer, folded)?;
        if let Some(precision) = precision.filter(|_| producer.len() == scales.len()) {
            // A norm is stored in few bits, so the scale becomes the one that its rounding gives.
            for (gain, scale) in producer.iter().zip(&mut scales) {
                *scale = Some(gain / precision.round(gain / *scale))
                    .filter(|it| it.is_normal())
                    .unwrap_or(1.0);
            }
        }
        for name in [fold.producer.clone(), bias_of(&fold.producer)] {
            let values = self.values(&name, folded)?;
            for (row, scale) in
                values.chunks_mut(values.len().div_ceil(scales.len()).max(1)).zip(&scales)
            {
                row.iter_mut().for_each(|value| *value /= scale);
            }
        }
        let by_column: Vec<_> = fold.outputs.iter().map(|&output| scales[output]).collect();
        for name in &fold.consumers {
            for row in self.values(name, folded)?.chunks_mut(by_column.len()) {
                row.iter_mut().zip(&by_column).for_each(|(weight, scale)| *weight *= scale);
            }
            folded.input_scales.insert(name.clone(), by_column.clone());
        }
        Ok(())
    }

    fn tasks_for(
        &self,
        stored: &Stored,
        statistics: &Statistics,
        folded: &mut Folded,
    ) -> Result<Vec<Task>> {
        let (name, original) = (&stored.tensor.name, stored.tensor.matrix());
        let columns = original.as_ref().map_or(0, |it| it.columns);
        let scales = folded.input_scales.remove(name).unwrap_or_else(|| vec![1.0; columns]);
        let measured = self.measure(stored, statistics, &scales, folded)?;
        let matrix = original.map(|it| {
            folded.values.remove(name).map_or(it.clone(), |values| it.with_values(&values))
        });

        let mut tasks = stored.tasks(matrix.clone(), stored.absmax(matrix.as_ref())?);
        for encoding in tasks.iter_mut().flat_map(|task| &mut task.encodings) {
            match stored.scheme.map(method_of).filter(|_| matches!(encoding.to, Format::Rtn(_))) {
                Some(Method::Gptq) => encoding.gptq = statistics[name].gptq.clone(),
                Some(Method::Awq) if encoding.to.gains_by_high_effort() => {
                    let costs = rescale::importance_under(&scales, &statistics[name].mean_squares);
                    (encoding.importance, encoding.search) = (Some(costs.into()), Search::High);
                }
                _ => {}
            }
        }
        for (what, values) in measured {
            let part = stored
                .parts
                .iter()
                .find(|part| matches!(part.content, Content::Measured(it) if it == what));
            tasks.extend(part.map(|part| part.holding(&values)));
        }
        Ok(tasks)
    }

    fn measure(
        &self,
        stored: &Stored,
        statistics: &Statistics,
        scales: &[f32],
        folded: &mut Folded,
    ) -> Result<Vec<(Measured, Vec<f32>)>> {
        let (name, Some((scheme, format))) =
            (&stored.tensor.name, stored.scheme.zip(stored.format))
        else {
            return Ok(Vec::new());
        };
        if let Some(part) = stored
            .parts
            .iter()
            .find(|it| matches!(it.content, Content::Measured(Measured::LowRankInput)))
        {
            let factors = low_rank::split(
                self.values(name, folded)?,
                scales.len(),
                part.shape[0],
                format.precision,
            );
            return Ok([Measured::LowRankInput, Measured::LowRankOutput]
                .into_iter()
                .zip(factors)
                .collect());
        } else if !matches!(scheme.data(), Data::Ranges | Data::RangesPerStep) {
            return Ok(Vec::new());
        }
        let ranges =
            activations::ranges(&statistics[name], scales, scheme.data() == Data::RangesPerStep);
        if format.rule != Rule::MsModelSlim {
            return Ok(activations::symmetric(&ranges, format));
        }
        let bias = self.values(&bias_of(name), folded)?.to_vec();
        activations::with_offsets(&ranges, self.values(name, folded)?, scales.len(), &bias, format)
            .map_err(|bad_weight| {
                Matrix::of_bytes(stored.tensor.data.clone()).blame(name, bad_weight)
            })
    }
}
