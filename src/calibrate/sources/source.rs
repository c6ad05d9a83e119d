//! What the loop over layers asks of a source of statistics.

use crate::calibrate::encoder::StepEncoder;
use crate::calibrate::schedule::LayerSteps;
use crate::error::Result;

pub trait StatisticsSource: Send {
    /// Writes the steps of a layer. It is called for every layer in order, also for one without steps.
    fn quantize(&mut self, layer: &LayerSteps, encoder: &mut StepEncoder) -> Result<LayerOutcome>;
}

#[derive(Default)]
pub struct LayerOutcome {
    /// How many experts got too few tokens for statistics of their own.
    pub starved_experts: usize,
}
