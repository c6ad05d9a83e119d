//! The loop over a model's layers, which gets the statistics of each layer and then quantizes it.

use super::calibration::Calibration;
use super::encoder::StepEncoder;
use super::schedule::{Schedule, source_bytes_of};
use super::sources::{FromFile, FromPass, FromStudent, StatisticsSource};
use super::statistics::FEW_TOKENS;
use crate::backend::effort::Effort;
use crate::backend::gpu::Gpu;
use crate::engine::{Run, Sink};
use crate::error::Result;
use crate::progress::Meter;

/// Quantizes and writes every step of the `schedule`, running the model on `gpu` if there is one.
/// `layer_seconds` has the expected time of each layer, for the `meter`. Returns a warning if some
/// experts got too few tokens.
pub fn run_layers(
    schedule: &Schedule,
    run: &mut Run,
    gpu: Option<&Gpu>,
    sink: &dyn Sink,
    meter: &Meter,
    layer_seconds: &[f64],
) -> Result<Option<String>> {
    let mut most_starved = 0;
    let mut layer_seconds = layer_seconds.iter();
    for outputs in schedule.rounds() {
        let mut encoder = StepEncoder::new(schedule, run, sink, meter)?;
        let mut source = encoder.pool.install(|| start(schedule, gpu))?;
        let mut starved = 0;
        for layer in schedule.layers(outputs) {
            if let Some(&seconds) = layer_seconds.next() {
                meter.begin_part(seconds, source_bytes_of(&layer.steps));
            }
            starved += source.quantize(&layer, &mut encoder)?.starved_experts;
        }
        most_starved = most_starved.max(starved);
        if let Some(gpu) = gpu {
            run.credit(gpu);
        }
    }
    Ok((most_starved > 0).then(|| {
        format!(
            "{most_starved} experts got fewer than {FEW_TOKENS} calibration tokens, so their statistics are filled in from the layer's average; a longer or more varied text would reach more"
        )
    }))
}

fn start<'a>(schedule: &'a Schedule, gpu: Option<&Gpu>) -> Result<Box<dyn StatisticsSource + 'a>> {
    Ok(match schedule.calibration() {
        Some(Calibration::Text { text, .. }) if schedule.effort == Effort::Best => {
            Box::new(FromStudent::new(text, gpu)?)
        }
        Some(Calibration::Text { text, .. }) => Box::new(FromPass::new(text, gpu)?),
        Some(Calibration::Recorded(recorded)) => Box::new(FromFile(Some(recorded))),
        None => Box::new(FromFile(None)),
    })
}
