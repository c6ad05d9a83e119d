//! Predicts the KL divergence that each format would add in each weight, by running the model forward.
//!
//! For small errors the divergence is a sum over the weights, of a sensitivity times the squared error
//! of the weight's output (the linearity theorem of HIGGS; Malinovskii et al., 2024). The errors come
//! from GPTQ on a few rows. A probe adds [`Noise`] of a known size, and gives the sensitivity.

use std::collections::{BTreeMap, HashMap};

use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, Mat, MatRef, Par};
use rayon::prelude::*;

use super::gptq::{factor, hessian_bytes};
use super::trial::{Trial, sample_rows};
use crate::backend::gptq::GptqFactors;
use crate::error::Result;
use crate::format::Format;
use crate::model::{Module, Modules, Role, Transformer};
use crate::runtime::{Noise, Observation, Observed, Pass, Text, Tokens, score};

/// The Hessians only have to rank formats, and need no more of the text than this.
const MOST_SEQUENCES: usize = 16;

/// A probe runs sequences of this length.
const PROBE_LEN: usize = 256;

/// All the probes together run this many of those for each chunk of the text, and at most this many.
const PROBED_PER_CHUNK: usize = 16;
const MOST_PROBED: usize = 1024;

/// The formats that a weight may take, by its name.
pub type Candidates<'a> = HashMap<&'a str, Vec<Format>>;

/// Told how much more is done, of a total of 1.
type OnProgress<'a> = &'a (dyn Fn(f64) -> Result<()> + Sync);

/// One way in which the errors of a weight reach the predictions. A tied embedding has two.
struct Use<'a> {
    module: &'a Module,
    is_lookup: bool,
    /// For each format, in the units of [`Noise`].
    errors: Vec<f64>,
    /// That of a format of about four bits.
    probed: f64,
}

/// The KL divergence for each of the candidates, as far as the model's run reaches their weights.
pub fn predict(
    text: &Text,
    candidates: &Candidates,
    on_progress: OnProgress,
) -> Result<HashMap<String, Vec<f64>>> {
    let for_hessians = text.tokens.sample(MOST_SEQUENCES, usize::MAX);
    let uses = find_errors(&text.model, &for_hessians, candidates, &|it| on_progress(0.3 * it))?;
    let budget = (PROBED_PER_CHUNK * text.tokens.sequences()).min(MOST_PROBED);
    let probes = share_probes(&text.model, &uses, budget / 2);
    let count = probes.values().map(Vec::len).sum::<usize>().max(1);
    let tokens = text.tokens.sample((budget / count).clamp(2, 8), PROBE_LEN);

    let (mut pass, quiet) = (Pass::new(&text.model, &tokens, None)?, &|_| on_progress(0.0));
    let mut predictors = vec![Pass::new(&text.model, &tokens, None)?.finish(quiet)?];
    let mut predicted = HashMap::<String, Vec<f64>>::new();
    for layer in 0..=text.model.layers.len() {
        let starting = probes.get(&layer).map_or(&[][..], Vec::as_slice);
        predictors.truncate(1);
        for probe in starting {
            predictors.push(pass.with_noise(&tokens, noise_for(probe))?.finish(quiet)?);
            on_progress(0.7 / count as f64)?;
        }
        let found = if starting.is_empty() {
            Vec::new()
        } else {
            score(&predictors, &tokens, &|_| Ok(()))?
        };
        for (probe, found) in starting.iter().zip(found) {
            for Use { module, errors, probed, .. } in probe {
                // Rounding can make a tiny divergence negative.
                let sensitivity = found.kld.max(1e-7) / probe.len() as f64 / probed;
                let sums = predicted.entry(module.name.clone()).or_insert(vec![0.0; errors.len()]);
                sums.iter_mut().zip(errors).for_each(|(sum, error)| *sum += sensitivity * error);
            }
        }
        if layer < text.model.layers.len() {
            pass.skip_next(quiet)?;
        }
    }
    Ok(predicted)
}

/// The Hessians of the widest layer, the factors of one, and the activations.
pub fn bytes(text: &Text) -> u64 {
    let of_layer = |layer: &Modules| {
        let dense = layer.groups().filter(|it| it[0].stacked.is_none());
        let sizes: Vec<_> = dense.map(|it| hessian_bytes(it[0].weights.columns, 1)).collect();
        sizes.iter().chain(sizes.iter().max()).sum::<u64>()
    };
    text.model.layers.iter().map(of_layer).max().unwrap_or(0) + text.bytes(1)
}

fn noise_for(probe: &[&Use]) -> Noise {
    match probe[0] {
        Use { is_lookup: true, probed, .. } => Noise::Embedding(*probed as f32),
        Use { module, .. } => Noise::Outputs(
            module.role,
            probe.iter().map(|it| (it.module.layer, it.probed as f32)).collect(),
        ),
    }
}

/// The uses that each probe has, by the layer where it starts. If there may not be one for each, the
/// weights of one role share a probe with their neighbours, but for those of the first and last layer.
fn share_probes<'a>(
    model: &Transformer,
    uses: &'a [Use],
    most: usize,
) -> BTreeMap<usize, Vec<Vec<&'a Use<'a>>>> {
    let (layers, span) = (model.layers.len(), uses.len().div_ceil(most.max(1)));
    let start_of = |it: &Use| match it.module.layer {
        None => {
            if it.is_lookup {
                0
            } else {
                layers
            }
        }
        Some(layer) if layer == 0 || layer + 1 == layers => layer,
        Some(layer) => layer - (layer - 1) % span,
    };
    let mut shared = BTreeMap::<(usize, Role), Vec<_>>::new();
    uses.iter().for_each(|it| shared.entry((start_of(it), it.module.role)).or_default().push(it));
    let mut probes = BTreeMap::<_, Vec<_>>::new();
    shared.into_iter().for_each(|((start, _), probe)| probes.entry(start).or_default().push(probe));
    probes
}

fn find_errors<'a>(
    model: &'a Transformer,
    tokens: &'a Tokens,
    candidates: &Candidates,
    on_progress: OnProgress,
) -> Result<Vec<Use<'a>>> {
    let (mut pass, mut uses) = (Pass::new(model, tokens, None)?, Vec::new());
    let formats_of = |module: &Module| candidates.get(&*module.name);
    for _ in 0..=model.layers.len() {
        for Observed { group, members } in
            pass.observe_next(&|it| candidates.contains_key(it), &|_| on_progress(0.0))?
        {
            let inputs = Inputs::new(members);
            for (module, formats) in group.iter().filter_map(|it| Some(it).zip(formats_of(it))) {
                let [outputs, weights] = inputs.errors(module, formats)?;
                uses.extend(Use::new(module, false, outputs, formats));
                uses.extend(
                    Use::new(module, true, weights, formats)
                        .filter(|_| module.role == Role::Embedding),
                );
            }
        }
        on_progress(1.0 / (1 + model.layers.len()) as f64)?;
    }
    let embedding = model.embedding();
    if let Some(formats) = formats_of(embedding).filter(|_| model.head().role != Role::Embedding) {
        let inputs = Inputs { mean_squares: vec![1.0; model.width()], hessian: None };
        let [_, weights] = inputs.errors(embedding, formats)?;
        uses.extend(Use::new(embedding, true, weights, formats));
    }
    Ok(uses)
}

impl<'a> Use<'a> {
    /// None for weights that have no error to speak of, or no finite one.
    fn new(
        module: &'a Module,
        is_lookup: bool,
        errors: Vec<f64>,
        formats: &[Format],
    ) -> Option<Self> {
        let probed = errors[formats.iter().position(|it| it.bytes_for(256) >= 128).unwrap_or(0)];
        (probed as f32).is_normal().then_some(Self { module, is_lookup, errors, probed })
    }
}

/// What a group takes in. Those of a stack are pooled, and have no Hessian.
struct Inputs {
    mean_squares: Vec<f32>,
    /// The lower triangle of the mean of x xᵀ, and its factors.
    hessian: Option<(Vec<f32>, GptqFactors)>,
}

impl Inputs {
    fn new(mut members: Vec<(usize, Observation)>) -> Self {
        let tokens: usize = members.iter().map(|it| it.1.tokens).sum();
        let mean = |column: usize| {
            (members.iter().map(|it| it.1.squares[column]).sum::<f64>() / tokens as f64) as f32
        };
        let mean_squares: Vec<_> = (0..members[0].1.squares.len()).map(mean).collect();
        let mut hessian = std::mem::take(&mut members[0].1.hessian);
        hessian.iter_mut().for_each(|it| *it /= tokens as f32);
        let factors = (!hessian.is_empty()).then(|| factor(hessian.clone(), tokens)).flatten();
        Self { mean_squares, hessian: Some(hessian).zip(factors) }
    }

    /// For each format, the mean squared error of the outputs and of the weights, both over the mean
    /// square of the weights.
    fn errors(&self, module: &Module, formats: &[Format]) -> Result<[Vec<f64>; 2]> {
        let (weights, columns) =
            (sample_rows(&module.name, &module.weights)?, module.weights.columns);
        let squares = |values: &[f32]| values.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>();
        let of_format = |&to: &Format| {
            let gptq = self.hessian.as_ref().map(|it| &it.1);
            let trial = Trial {
                importance: Some(&self.mean_squares),
                prefers_high_effort: true,
                gptq,
                ..Trial::new(&weights, columns)
            };
            let Ok(errors) = trial.errors(to) else { return (f64::INFINITY, f64::INFINITY) };
            let total = squares(&weights);
            (self.output_error(&errors) * columns as f64 / total, squares(&errors) / total)
        };
        let (outputs, own) = formats.par_iter().map(of_format).unzip();
        Ok([outputs, own])
    }

    /// Σ e H eᵀ over the rows e.
    fn output_error(&self, errors: &[f32]) -> f64 {
        let columns = self.mean_squares.len();
        let by_column = errors.iter().zip(self.mean_squares.iter().cycle());
        let diagonal: f64 = by_column.map(|(error, mean)| f64::from(error * error * mean)).sum();
        let Some((hessian, _)) = &self.hessian else { return diagonal };
        let [errors, hessian] = [errors, hessian]
            .map(|it| MatRef::from_row_major_slice(it, it.len() / columns, columns));
        let mut sums = Mat::zeros(errors.nrows(), columns);
        let (all, lower) = (BlockStructure::Rectangular, BlockStructure::TriangularLower);
        triangular::matmul(
            &mut sums,
            all,
            Accum::Replace,
            errors,
            all,
            hessian,
            lower,
            1.0,
            Par::Seq,
        );
        let mut lower = 0.0;
        faer::zip!(&sums, errors)
            .for_each(|faer::unzip!(sum, error)| lower += f64::from(sum * error));
        // Other text is not quite like the calibration's, and gains less from GPTQ.
        (2.0 * lower - diagonal).max(0.0) + 0.02 * diagonal
    }
}
