//! The table from which a size target chooses: what each format would cost each tensor.

use std::collections::HashMap;

use rayon::prelude::*;

use super::cost::Cost;
use super::rates::Rates;
use super::sensitivity;
use crate::backend::gpu::Gpu;
use crate::engine::MemoryNeed;
use crate::error::Result;
use crate::error::terms::IMATRIX;
use crate::format::Format;
use crate::method::{Trial, sample_rows};
use crate::progress::{Meter, OnProgress, Stage};
use crate::runtime::Text;
use crate::tensor::Matrix;

/// A tensor, and the formats that it may take.
pub struct Contender<'a> {
    pub name: String,
    pub matrix: &'a Matrix,
    pub formats: Vec<Format>,
    /// The imatrix entry, as one value for each column.
    pub importance: Option<Vec<f32>>,
    /// The KL divergence to expect for each unit of relative squared error, used if the model is
    /// not run. None if the tensor's format is already fixed, so that its loss does not matter.
    pub usual_sensitivity: Option<f64>,
}

/// Where losses are measured, and who is told of the progress.
#[derive(Clone, Copy)]
pub struct Measuring<'a> {
    /// The GPU that runs the probes, or None for the CPU.
    pub gpu: Option<&'a Gpu>,
    pub on_progress: OnProgress<'a>,
}

/// Returns the loss of each format for each tensor. With a `text`, the loss is a KL divergence that
/// is predicted by running the model with noise, on the `gpu` if there is one, for every tensor where that
/// can be measured.
pub fn measure_losses(
    contenders: &[Contender],
    text: Option<&Text>,
    Measuring { gpu, on_progress }: Measuring,
) -> Result<Vec<Vec<f64>>> {
    let bytes = contenders.iter().map(|contender| contender.matrix.bytes() as u64).sum();
    let meter = Meter::new(on_progress, bytes);
    let predicted = match text {
        Some(text) => probe(contenders, text, gpu, &meter, bytes)?,
        None => HashMap::new(),
    };
    let losses_of = |contender: &Contender| {
        if text.is_none() {
            meter.advance(Stage::TryingFormats, contender.matrix.bytes() as u64)?;
        }
        match predicted.get(&contender.name) {
            Some(losses) => Ok(losses.clone()),
            None => estimate(contender),
        }
    };
    contenders.par_iter().map(losses_of).collect()
}

fn probe(
    contenders: &[Contender],
    text: &Text,
    gpu: Option<&Gpu>,
    meter: &Meter,
    bytes: u64,
) -> Result<HashMap<String, Vec<f64>>> {
    let remedy = format!("with an {IMATRIX} and no text, a size target does not run the model");
    MemoryNeed { bytes: sensitivity::bytes(text), tensor: None, remedy }.check(bytes)?;
    let candidates = contenders
        .iter()
        .filter(|contender| contender.formats.first().is_some_and(|format| format.has_gptq()))
        .map(|contender| (&*contender.name, &*contender.formats))
        .collect();
    let on_progress = |share: f64| meter.advance(Stage::Probing, (share * bytes as f64) as u64);
    on_progress(0.0)?;
    let errors = Rates::usual().seconds(&Cost::of_finding_errors(text));
    let share_of_errors = errors / (errors + Rates::usual().seconds(&Cost::of_probes(text)));
    sensitivity::predict(text, &candidates, gpu, share_of_errors, &on_progress)
}

/// Estimates the error of each format by encoding a sample of the tensor's rows.
fn estimate(contender: &Contender) -> Result<Vec<f64>> {
    let Contender { name, matrix, formats, importance, usual_sensitivity } = contender;
    let Some(sensitivity) = usual_sensitivity else { return Ok(vec![0.0; formats.len()]) };
    let sample = sample_rows(name, matrix)?;
    let trial = Trial { importance: importance.as_deref(), ..Trial::new(&sample, matrix.columns) };
    Ok(formats.iter().map(|&format| sensitivity * trial.error(format)).collect())
}
