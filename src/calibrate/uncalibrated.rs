//! Builds the rival of a calibrated output: a baseline with the same formats and no calibration.

use std::collections::HashMap;

use super::input::Needs;
use super::schedule::Schedule;
use super::step::Step;
use crate::format::Format;
use crate::method::has_tensor_scale;
use crate::model::{Module, Transformer, bare_name};
use crate::tensor::Matrix;

/// The format of each tensor that calibration writes, by its bare name. None marks a tensor that is only
/// rescaled, such as a norm.
pub struct CalibratedTensors<'a>(HashMap<&'a str, Option<Format>>);

impl<'a> CalibratedTensors<'a> {
    /// Lists the tensors of the output whose files start at `first_file`. Returns None if that
    /// output cannot be made without calibration, as when it has static activation scales.
    pub fn of(schedule: &'a Schedule, first_file: usize) -> Option<Self> {
        let mut formats = HashMap::new();
        for scheduled in schedule.layers(&[first_file]).flat_map(|layer| layer.steps) {
            if scheduled.step.demands().iter().any(|demand| demand.needs == Needs::Ranges) {
                return None;
            }
            match &scheduled.step {
                Step::Encode(deferred) => {
                    formats.insert(
                        bare_name(&deferred.task.name),
                        Some(deferred.task.encodings[0].to),
                    );
                }
                Step::Edit(edit) => {
                    for tensor in &edit.tensors {
                        let format = tensor.quantization.as_ref().map(|it| it.format);
                        formats.insert(bare_name(&tensor.name), format.map(Format::Rtn));
                    }
                }
                Step::Record(_) => return None,
            }
        }
        formats.values().flatten().copied().all(is_rounded_by_row).then_some(Self(formats))
    }

    /// Replaces each calibrated weight of `output` with the `source`'s weight, rounded on demand to
    /// the same format. Returns None if the modules of the two models do not correspond.
    pub fn undo(&self, mut output: Transformer, source: &Transformer) -> Option<Transformer> {
        for module in output.modules_mut() {
            if !module.origin.tensors.iter().any(|name| self.0.contains_key(bare_name(name))) {
                continue;
            }
            let modules = match module.layer {
                Some(layer) => source.layers.get(layer)?,
                None => &source.outer,
            };
            let original = modules.get(module.role)?;
            module.weights = self.rounded_weights(module, original)?;
            module.bias.clone_from(&original.bias);
        }
        Some(output)
    }

    fn rounded_weights(&self, module: &Module, original: &Module) -> Option<Matrix> {
        let shape = |module: &Module| [module.weights.rows, module.weights.columns];
        if shape(module) != shape(original) {
            return None;
        }
        let round = |name: &str, source: Matrix, written: Matrix| match self.0.get(bare_name(name))
        {
            Some(&Some(to)) => source.rounded(to),
            Some(None) => source,
            None => written,
        };
        if let [name] = &module.origin.tensors[..] {
            return Some(round(name, original.weights.clone(), module.weights.clone()));
        }
        // Each expert is a tensor of its own, and may have its own format.
        let mut experts = Vec::new();
        for (expert, name) in module.origin.tensors.iter().enumerate() {
            experts.push(round(
                name,
                original.member(expert).weights,
                module.member(expert).weights,
            ));
        }
        Some(Matrix::stacked(experts))
    }
}

/// Whether each row can be quantized by itself, because no scale of the format spans several rows.
fn is_rounded_by_row(format: Format) -> bool {
    let Format::Rtn(rtn) = format else { return true };
    !has_tensor_scale(rtn) && rtn.outer_span().is_none_or(|[rows, _]| rows == 1)
}
