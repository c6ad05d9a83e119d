//! Statistics from one pass of the unquantized model over a text.

use std::collections::HashSet;
use std::ops::Range;

use super::source::{LayerOutcome, StatisticsSource};
use crate::backend::gpu::Gpu;
use crate::calibrate::encoder::StepEncoder;
use crate::calibrate::input::Needs;
use crate::calibrate::resumed::is_layer_written;
use crate::calibrate::schedule::{LayerSteps, Turn, demands_of, source_bytes_of};
use crate::calibrate::statistics::{starved_experts, statistics_of};
use crate::error::Result;
use crate::model::Group;
use crate::progress::Stage;
use crate::runtime::{EXPERTS_AT_ONCE, Pass, Text};

pub struct FromPass<'a> {
    text: &'a Text,
    pass: Pass<'a>,
}

impl<'a> FromPass<'a> {
    pub fn new(text: &'a Text, gpu: Option<&Gpu>) -> Result<Self> {
        Ok(Self { text, pass: Pass::new(&text.model, &text.tokens, gpu)? })
    }
}

impl StatisticsSource for FromPass<'_> {
    fn quantize(&mut self, layer: &LayerSteps, encoder: &mut StepEncoder) -> Result<LayerOutcome> {
        let hessians = demands_of(&layer.steps).filter(|demand| demand.needs == Needs::Hessian);
        let hessians: HashSet<_> = hessians.map(|demand| demand.input.id).collect();
        let wants_hessian = |input| hessians.contains(&input);

        let meter = encoder.meter;
        // Running the layer takes most of its time.
        let bytes = u128::from(source_bytes_of(&layer.steps));
        let tokens = self.text.tokens.ids.len();
        let bytes_after = |token: usize| (bytes * token as u128 / tokens as u128) as u64;
        let on_batch = |batch: Range<usize>| {
            let is_factoring_next = batch.end == tokens && !hessians.is_empty();
            let stage = if is_factoring_next { Stage::Factoring } else { layer.stage() };
            meter.advance(stage, bytes_after(batch.end) - bytes_after(batch.start))
        };
        meter.advance(layer.stage(), 0)?;
        if is_layer_written(encoder.sink, layer) {
            if layer.index < self.text.model.layers.len() {
                encoder
                    .pool
                    .install(|| self.pass.skip_next(&|_| meter.advance(layer.stage(), 0)))?;
            }
            return Ok(LayerOutcome::default());
        }
        let mut observations =
            encoder.pool.install(|| self.pass.observe_next(&wants_hessian, &on_batch))?;

        let groups = Group::in_layer(&self.text.model, layer.index);
        // An expert that stays float reads no statistics, so it does not matter how few tokens it got.
        let experts_read: HashSet<_> = demands_of(&layer.steps)
            .map(|demand| demand.input.id)
            .filter(|input| groups[input.group].is_experts())
            .filter_map(|input| input.member)
            .collect();
        let mut starved = starved_experts(&groups, &observations);
        starved.retain(|expert| experts_read.contains(expert));
        for Turn { first_expert, steps } in layer.turns() {
            let statistics = encoder.pool.install(|| {
                let observations = match first_expert {
                    None => std::mem::take(&mut observations),
                    Some(first) => {
                        self.pass.observe_experts(first..first + EXPERTS_AT_ONCE, &wants_hessian)?
                    }
                };
                statistics_of(&groups, observations, self.pass.multiplier())
            })?;
            encoder.write(&steps, &statistics)?;
        }
        Ok(LayerOutcome { starved_experts: starved.len() })
    }
}
