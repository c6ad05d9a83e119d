//! Chooses the width of each module of a checkpoint, for the least loss within a size.

use super::drafter::Drafter;
use super::origins::Origins;
use crate::calibrate::{Calibration, Contender, Measuring, measure_losses};
use crate::error::Result;
use crate::model::anatomy::Anatomy;
use crate::recipe::SizeLimit;
use crate::recipe::checkpoint::{Choice, Pool};
use crate::recipe::target::{Budget, Item};

pub struct SizeTarget<'a> {
    pub limit: SizeLimit,
    pub source: &'a Anatomy<'a>,
    pub origins: &'a Origins<'a>,
    pub calibration: Option<&'a Calibration>,
    pub measuring: Measuring<'a>,
}

impl SizeTarget<'_> {
    /// Returns the KL divergence to expect, if the model was run to measure it.
    pub fn meet(&self, choices: &mut [Choice], drafter: &Drafter) -> Result<Option<f64>> {
        let origin_of = |index| self.origins.of_tensor(index).tensor;
        let pools = Pool::all(self.source, choices, drafter.settings, origin_of);
        let placed = drafter.place(choices, 0)?;

        let mut contenders = Vec::new();
        for pool in &pools {
            let first = pool.members[0];
            let matrix = &placed.stored[first].matrix;
            let recorded = |calibration: &Calibration| {
                calibration.recorded_mean_squares(self.origins.of_tensor(first), matrix.columns)
            };
            contenders.push(Contender {
                name: pool.name.into(),
                matrix,
                formats: pool.formats(),
                importance: self.calibration.map(recorded).transpose()?.flatten(),
                usual_sensitivity: Some(pool.usual_sensitivity),
            });
        }
        let text = self.calibration.and_then(Calibration::text);
        let losses = measure_losses(&contenders, text, self.measuring)?;
        let mut lists = Vec::new();
        for (pool, losses) in pools.iter().zip(&losses) {
            let item = |(candidate, &loss)| Item { bytes: pool.bytes(choices, candidate), loss };
            lists.push(Vec::from_iter(losses.iter().enumerate().map(item)));
        }

        let planned = &placed.planned;
        let pooled = pools.iter().flat_map(|pool| &pool.members).map(|&index| planned[index].bytes);
        let budget = Budget {
            limit: self.limit,
            weights: planned.iter().map(|it| it.shape.iter().product::<usize>() as f64).sum(),
            fixed_bytes: planned.iter().map(|it| it.bytes).sum::<u64>() - pooled.sum::<u64>(),
        };
        let picks = budget.meet(&lists, "", |picks| {
            for (pool, &pick) in pools.iter().zip(picks) {
                pool.settle(choices, pick);
            }
            Ok(drafter.place(choices, 0)?.work.files.iter().map(|file| file.len).sum())
        })?;
        Ok(text.map(|_| losses.iter().zip(picks).map(|(losses, pick)| losses[pick]).sum()))
    }
}
