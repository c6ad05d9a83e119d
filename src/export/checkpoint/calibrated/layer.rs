//! The step for one layer of a model: folds its scales, and makes the tasks for its tensors.

use std::collections::HashMap;

use super::{Measured, activations};
use crate::backend::chunk::Search;
use crate::engine::Task;
use crate::error::Result;
use crate::export::checkpoint::tensors::Stored;
use crate::export::step::Step;
use crate::format::scheme::{Data, Method, Scheme};
use crate::format::{Format, Precision, Rule};
use crate::io::hash_of;
use crate::method::folds::Fold;
use crate::method::rescale::{self, Consumer};
use crate::method::{Statistics, low_rank};
use crate::model::bias_of;

#[derive(Default)]
pub struct LayerStep {
    pub tensors: Vec<Stored>,
    /// Of those that are quantized.
    pub schemes: HashMap<String, Scheme>,
    pub reads: Vec<(String, bool)>,
    pub folds: Vec<Fold>,
}

/// The layer's tensors as the folds leave them, by name.
#[derive(Default)]
struct Folded {
    values: HashMap<String, Vec<f32>>,
    /// What the inputs of each consumer are now divided by.
    input_scales: HashMap<String, Vec<f32>>,
}

impl LayerStep {
    pub fn into_step(self) -> Step {
        let identity: Vec<_> =
            self.tensors.iter().map(|it| (&it.matrix, self.schemes.get(&it.name))).collect();
        Step {
            name: self.reads.first().map_or(&self.tensors[0].name, |it| &it.0).clone(),
            reads: self.reads.clone(),
            bytes: self.tensors.iter().map(|it| it.matrix.bytes() as u64).sum(),
            memory: self.memory(),
            fingerprint: hash_of(identity),
            tasks: Box::new(move |statistics| self.tasks(statistics)),
        }
    }

    /// Folded and split tensors are all held as F32, and the largest twice as it becomes a task.
    fn memory(&self) -> u64 {
        let is_held = |it: &&Stored| {
            !self.folds.is_empty()
                || self.schemes.get(&it.name).is_some_and(|it| it.method() != Method::Gptq)
        };
        let sizes = self.tensors.iter().filter(is_held).map(|it| it.matrix.weights());
        4 * (sizes.clone().sum::<usize>() + sizes.max().unwrap_or(0)) as u64
    }

    fn tasks(&self, statistics: &Statistics) -> Result<Vec<Task>> {
        let mut folded = Folded::default();
        self.folds.iter().try_for_each(|fold| self.apply(fold, statistics, &mut folded))?;
        let mut tasks = Vec::new();
        // Weights come first, since they may need their biases.
        let (weights, others): (Vec<_>, Vec<_>) =
            self.tensors.iter().partition(|it| it.format.is_some());
        for stored in weights.into_iter().chain(others) {
            tasks.extend(self.tasks_for(stored, statistics, &mut folded)?);
        }
        Ok(tasks)
    }

    fn tensor(&self, name: &str) -> Option<&Stored> {
        self.tensors.iter().find(|it| it.name == name)
    }

    /// Empty for a tensor that the model does not have.
    fn values<'a>(&self, name: &str, folded: &'a mut Folded) -> Result<&'a mut [f32]> {
        let matrix = self.tensor(name).map(|it| &it.matrix);
        let Some(matrix) = matrix.filter(|it| it.format.is_float() && it.weights() > 0) else {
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
            Some(Consumer { weights: &folded.values[name], format: self.tensor(name)?.rtn()? })
        };
        let consumers: Vec<_> = fold.consumers.iter().filter_map(consumer).collect();
        let Some((name, _)) = self.reads.iter().find(|it| fold.consumers.contains(&it.0)) else {
            return Ok(());
        };
        let mut scales = rescale::scales(fold, &statistics[name], &consumers);

        let precision = self.tensor(&fold.producer).and_then(|it| Precision::of(it.matrix.format));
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
        let (Stored { name, matrix, .. }, scheme) = (stored, self.schemes.get(&stored.name));
        let scales = folded.input_scales.remove(name).unwrap_or_else(|| vec![1.0; matrix.columns]);
        let measured = self.measure(stored, statistics, &scales, folded)?;
        let matrix =
            folded.values.remove(name).map_or(matrix.clone(), |it| matrix.with_values(&it));

        let mut tasks = stored.tasks_within(&matrix, stored.absmax(&matrix)?);
        for encoding in tasks.iter_mut().flat_map(|task| &mut task.encodings) {
            match scheme.map(|it| it.method()).filter(|_| matches!(encoding.to, Format::Rtn(_))) {
                Some(Method::Gptq) => encoding.gptq = statistics[name].gptq.clone(),
                Some(Method::Awq) if encoding.to.gains_by_high_effort() => {
                    let costs = rescale::importance_under(&scales, &statistics[name].mean_squares);
                    (encoding.importance, encoding.search) = (Some(costs.into()), Search::High);
                }
                _ => {}
            }
        }
        for (what, values) in measured {
            let part = stored.parts.iter().find(|part| part.header.measured == Some(what));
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
            (&stored.name, self.schemes.get(&stored.name).zip(stored.rtn()))
        else {
            return Ok(Vec::new());
        };
        if let Some(part) =
            stored.parts.iter().find(|it| it.header.measured == Some(Measured::LowRankInput))
        {
            let (weights, rank) = (self.values(name, folded)?, part.header.shape[0]);
            let [input, output] = low_rank::split(weights, scales.len(), rank, format.precision);
            return Ok(vec![(Measured::LowRankInput, input), (Measured::LowRankOutput, output)]);
        } else if !matches!(scheme.data(), Data::Ranges | Data::RangesPerStep) {
            return Ok(Vec::new());
        }
        let ranges =
            activations::ranges(&statistics[name], scales, scheme.data() == Data::RangesPerStep);
        if format.rule != Rule::MsModelSlim {
            return Ok(activations::symmetric(&ranges, format));
        }
        let bias = self.values(&bias_of(name), folded)?.to_vec();
        let matrix = stored.matrix.with_values(self.values(name, folded)?);
        activations::with_offsets(&ranges, name, matrix, &bias, format)
    }
}
