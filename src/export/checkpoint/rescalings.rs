//! Chooses among a model's folds those that AWQ or SmoothQuant is to use.

use std::collections::{BTreeMap, BTreeSet};

use super::origins::Origins;
use crate::calibrate::{Rescaling, WeightName};
use crate::container::Fault;
use crate::container::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::scheme::{Data, Granularity, Method, Number, Scheme};
use crate::method::rescale::Rescale;
use crate::model::folds::{Fold, FoldedWeight, ScaledOutputs, folds_of_layer};
use crate::model::import::{NoOutline, outline_of_checkpoint};
use crate::model::{bias_of, families};
use crate::recipe::checkpoint::Choice;

/// The folds to apply, by layer. A tensor is identified by its index in the list of choices.
#[derive(Default)]
pub struct Rescalings {
    pub by_layer: BTreeMap<usize, Vec<Rescaling>>,
    /// The Conv1D weights that are rescaled but stay float, and so are still stored as
    /// `[inputs, outputs]`.
    pub transposed: BTreeSet<usize>,
}

impl Rescalings {
    pub fn find(
        source: &Checkpoint,
        choices: &[Choice],
        origins: &Origins,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut found = Self::default();
        let Some(method) = method_of_model(choices)? else { return Ok(found) };
        let model = match outline_of_checkpoint(source) {
            Ok(model) => model,
            Err(NoOutline::BadConfig(problem)) => {
                return Err(Fault::from(problem).in_file(&source.path));
            }
            Err(NoOutline::Unfamiliar(fault)) if method == Rescale::Awq => {
                let mut advice = String::from("GPTQ works for any model");
                if families::of_checkpoint(source).is_err() {
                    advice = format!("it knows {}, and {advice}", families::list(|_| true));
                }
                let refusal =
                    |why| format!("AWQ cannot tell where to fold its scales: {why}; {advice}");
                return Err(fault.within(refusal).in_file(&source.path));
            }
            Err(NoOutline::Unfamiliar(fault)) => {
                let warning = |why| {
                    format!(
                        "the activations are not smoothed, since SmoothQuant cannot tell where to fold its scales: {why}"
                    )
                };
                warnings.push(fault.within(warning).in_file(&source.path).to_string());
                return Ok(found);
            }
        };
        for layer in 0..model.layers.len() {
            for fold in folds_of_layer(&model, layer) {
                if let Some(rescaling) = found.resolve(fold, method, choices, origins) {
                    found.by_layer.entry(layer).or_default().push(rescaling);
                }
            }
        }
        Ok(found)
    }

    /// Finds the output's tensors for a fold. None if the fold gains nothing, or if the output does
    /// not have them as plain matrices.
    fn resolve(
        &mut self,
        fold: Fold,
        method: Rescale,
        choices: &[Choice],
        origins: &Origins,
    ) -> Option<Rescaling> {
        let scheme_of = |index: usize| choices[index].to.map(|to| to.scheme);
        let mut transposed = Vec::<usize>::new();
        let mut tensors_of = |weight: &FoldedWeight| {
            let name = WeightName { tensor: &weight.tensor, member: weight.expert };
            let tensors = origins.tensors_of(name).to_vec();
            if weight.is_transposed && tensors.iter().any(|&index| scheme_of(index).is_none()) {
                // A stack of transposed experts cannot be viewed as the transpose of one matrix, so
                // the fold is skipped.
                if weight.expert.is_some() {
                    return None;
                }
                transposed.extend(&tensors);
            }
            (!tensors.is_empty()).then_some(tensors)
        };
        let mut consumers = Vec::new();
        for weight in &fold.consumers {
            for index in tensors_of(weight)? {
                if !consumers.contains(&index) {
                    consumers.push(index);
                }
            }
        }
        if !consumers.iter().any(|&index| scheme_of(index).and_then(method_of).is_some()) {
            return None;
        }

        let mut outputs = fold.outputs;
        let producer = match (&tensors_of(&fold.producer)?[..], &mut outputs) {
            (&[only], _) if choices[only].tensor.shape.len() <= 2 => only,
            (&[gate, up], ScaledOutputs::Rows(rows)) => {
                rows.iter_mut().for_each(|row| *row -= choices[gate].tensor.shape[0]);
                up
            }
            _ => return None,
        };
        // If the producer's rows share one quantization scale, dividing them would cost more
        // accuracy than the consumers gain.
        let weights = scheme_of(producer).and_then(|scheme| scheme.weights());
        if weights.is_some_and(|weights| weights.granularity == Granularity::Tensor) {
            return None;
        }
        let bias = bias_of(&fold.producer.tensor);
        let producer_bias =
            origins.tensors_of(WeightName { tensor: &bias, member: None }).first().copied();
        self.transposed.extend(transposed);
        Some(Rescaling {
            method,
            producer,
            producer_bias,
            outputs,
            consumers,
            channels: fold.channels,
        })
    }
}

fn method_of(scheme: Scheme) -> Option<Rescale> {
    let is_static = matches!(scheme.data(), Data::Ranges | Data::RangesPerStep);
    // Activations in FP8 have the range for outliers, and need no smoothing.
    let is_int8 =
        scheme.activations().is_some_and(|activations| activations.format == Number::Int(8));
    match scheme.method() {
        Method::Awq => Some(Rescale::Awq),
        Method::LowRank => Some(Rescale::SmoothQuant),
        _ => (is_static && is_int8).then_some(Rescale::SmoothQuant),
    }
}

/// Returns the one rescaling method that the model's types use, if any. A fold changes several
/// tensors, so mixing methods is an error.
fn method_of_model(choices: &[Choice]) -> Result<Option<Rescale>> {
    let schemes = || choices.iter().filter_map(|choice| Some(choice.to?.scheme));
    let Some(method) = schemes().find_map(method_of) else { return Ok(None) };
    let is_another = |scheme: Scheme| {
        scheme.data() == Data::Moments || method_of(scheme).is_some_and(|own| own != method)
    };
    let is_nvfp4 = |scheme: Scheme| {
        scheme
            .weights()
            .is_some_and(|weights| matches!(weights.granularity, Granularity::TensorGroup(_)))
    };
    if schemes().any(is_another) {
        Err(Error::Usage("GPTQ, AWQ and smoothed types cannot be mixed in one model".into()))
    } else if schemes().any(is_nvfp4) {
        Err(Error::Usage("NVFP4 cannot be mixed with AWQ or smoothed types in one model".into()))
    } else {
        Ok(Some(method))
    }
}
