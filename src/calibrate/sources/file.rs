//! Statistics from a statistics file or an imatrix.

use std::collections::BTreeMap;

use super::source::{LayerOutcome, StatisticsSource};
use crate::calibrate::encoder::StepEncoder;
use crate::calibrate::input::{Demand, Needs};
use crate::calibrate::recorded::Recorded;
use crate::calibrate::schedule::{LayerSteps, demands_of, source_bytes_of};
use crate::calibrate::statistics::LayerStatistics;
use crate::error::Result;
use crate::progress::Stage;

/// Reads statistics from a file. With no file it serves SVDQuant's low-rank branch, the one method
/// that has steps but needs no statistics.
pub struct FromFile<'a>(pub Option<&'a Recorded>);

impl StatisticsSource for FromFile<'_> {
    fn quantize(&mut self, layer: &LayerSteps, encoder: &mut StepEncoder) -> Result<LayerOutcome> {
        for turn in layer.turns() {
            let mut demands: Vec<_> = demands_of(&turn.steps).collect();
            if demands.iter().any(|demand| demand.needs == Needs::Hessian) {
                encoder.meter.advance(Stage::Factoring, 0)?;
            }
            // Several outputs may ask for one input. Sorting puts the greatest need last, so that
            // it overwrites the others.
            demands.sort_by_key(|demand| demand.needs);
            let demands: BTreeMap<_, _> =
                demands.into_iter().map(|demand| (demand.input.id, demand)).collect();
            let statistics = encoder.pool.install(|| self.read(demands.into_values()))?;
            encoder.write(&turn.steps, &statistics)?;
            encoder.meter.advance(Stage::Encoding, source_bytes_of(&turn.steps))?;
        }
        Ok(LayerOutcome::default())
    }
}

impl FromFile<'_> {
    fn read<'d>(&self, demands: impl Iterator<Item = Demand<'d>>) -> Result<LayerStatistics> {
        let Some(recorded) = self.0 else { return Ok(LayerStatistics::new()) };
        demands.map(|demand| Ok((demand.input.id, recorded.read(demand)?))).collect()
    }
}
