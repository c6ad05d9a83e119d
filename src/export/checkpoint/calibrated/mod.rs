//! The schemes that do more than round: what they need to know, and the steps that apply them.

mod activations;
mod layer;

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::error::terms::EXCLUDE;
use crate::error::{Error, Result};
use crate::export::checkpoint::tensors::Stored;
use crate::export::step::{Step, layer_key, warning_if_scarce};
use crate::format::scheme::{Data, Method, Scheme};
use crate::layout::Measured;
use crate::method::folds::{self, Fold};
use crate::method::{Calibration, Known};
use crate::model::bias_of;
use crate::recipe::checkpoint::Choice;
use layer::LayerStep;

#[derive(Default)]
pub struct Needs {
    /// How many steps of a diffusion the statistics have.
    pub steps: usize,
    pub warnings: Vec<String>,
    /// The weights whose statistics are read, and whether their Hessians are.
    reads: HashMap<String, bool>,
    /// Of the quantized weights, if any has to wait.
    schemes: HashMap<String, Scheme>,
    folds: Vec<Fold>,
    /// Every tensor that a step writes.
    waiting: HashSet<String>,
}

impl Needs {
    pub fn new(
        model: &Checkpoint,
        choices: &[Choice],
        calibration: Option<&Calibration>,
    ) -> Result<Self> {
        let (mut needs, mut with_gptq) = (Self::default(), Vec::new());
        for (tensor, scheme) in choices.iter().filter_map(|it| Some((it.tensor, it.to?.scheme))) {
            let is_low_rank = scheme.method() == Method::LowRank;
            if is_low_rank || scheme.data() != Data::None {
                // The bias of a static layer becomes part of what its step writes.
                needs.waiting.extend([tensor.name.clone(), bias_of(&tensor.name)]);
            }
            let Some(calibration) = calibration.filter(|_| needs.waiting.contains(&tensor.name))
            else {
                continue;
            };
            let known = needs.check(calibration, tensor, scheme)?;
            needs.reads.insert(tensor.name.clone(), scheme.data() == Data::Moments);
            if scheme.data() == Data::Moments {
                with_gptq.push((tensor.name.clone(), tensor.shape[1], known));
            }
        }
        needs.warnings.extend(warning_if_scarce(&with_gptq));
        if calibration.is_some() || !needs.waiting.is_empty() {
            needs.schemes = choices
                .iter()
                .filter_map(|it| Some((it.tensor.name.clone(), it.to?.scheme)))
                .collect();
        }
        if calibration.is_some() {
            needs.folds = folds::find(model, &needs.schemes, &mut needs.warnings)?;
        }
        needs.waiting.extend(needs.folds.iter().flat_map(Fold::tensors));
        Ok(needs)
    }

    fn check(
        &mut self,
        calibration: &Calibration,
        tensor: &Tensor,
        scheme: Scheme,
    ) -> Result<Known> {
        let missing = match (calibration.knows(&tensor.name, tensor.shape[1])?, scheme.data()) {
            (None, _) => "nothing",
            (Some(known), Data::Moments) if !known.has_hessian => "no Hessian (.moments)",
            (Some(known), Data::Ranges | Data::RangesPerStep | Data::None) if known.steps == 0 => {
                "no ranges"
            }
            (Some(known), Data::RangesPerStep) if ![0, known.steps].contains(&self.steps) => {
                "another number of steps"
            }
            (Some(known), data) => {
                self.steps = if data == Data::RangesPerStep { known.steps } else { self.steps };
                return Ok(known);
            }
        };
        let problem = format!(
            "it gives {missing} for tensor '{}'; measure that too, or {EXCLUDE} it",
            tensor.name
        );
        Err(Error::input(calibration.path(), problem).in_tensor(&tensor.name))
    }

    /// Takes the tensors that have to wait, and makes a step of those in each layer or expert.
    pub fn take_steps(mut self, tensors: &mut Vec<Stored>) -> Vec<Step> {
        let mut layers = BTreeMap::<String, LayerStep>::new();
        for stored in tensors.extract_if(.., |it| self.waiting.contains(&it.name)) {
            let name = &stored.name;
            let layer = layers.entry(step_key(&bias_of(name)).into()).or_default();
            layer
                .reads
                .extend(self.reads.get(name).map(|&needs_hessian| (name.clone(), needs_hessian)));
            layer.schemes.extend(self.schemes.remove_entry(name));
            layer.tensors.push(stored);
        }
        for fold in self.folds {
            layers.entry(layer_key(&fold.producer).into()).or_default().folds.push(fold);
        }
        layers.into_values().map(LayerStep::into_step).collect()
    }
}

/// Each expert is a step of its own, since only a few have their Hessians at one time.
fn step_key(name: &str) -> &str {
    match name.split_once(".experts.").and_then(|(_, rest)| rest.split_once('.')) {
        Some((_, within)) => &name[..name.len() - within.len()],
        None => layer_key(name),
    }
}
