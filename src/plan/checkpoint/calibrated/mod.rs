//! The schemes that do more than round: what they need to know, and the steps that apply them.

mod activations;
mod block;
mod folds;
mod low_rank;
mod rescale;

use std::collections::{BTreeMap, HashMap, HashSet};

use super::choice::Choice;
use super::stored::Stored;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::error::{Error, Result};
use crate::method::{Calibration, Known};
use crate::model::bias_of;
use crate::plan::schedule::{Step, block_of, warning_if_scarce};
use crate::scheme::{Data, Method, Scheme};
use block::Block;
use folds::Fold;

/// A part of a quantized module that is known only when its step is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measured {
    InputScale,
    InputOffset,
    /// The input's scale times each row's.
    OutputScales,
    /// The bias in units of those, less what the input's offset adds.
    IntegerBias,
    LowRankInput,
    LowRankOutput,
}

#[derive(Default)]
pub struct Needs {
    /// How many steps of a diffusion the statistics have.
    pub steps: usize,
    pub warnings: Vec<String>,
    /// The weights whose statistics are read, and whether their moments are.
    reads: HashMap<String, bool>,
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
        for (tensor, scheme) in
            choices.iter().filter_map(|it| Some((it.tensor, it.quantized?.scheme)))
        {
            let is_low_rank = method_of(scheme) == Method::LowRank;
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
        if calibration.is_some() {
            needs.folds = folds::find(model, choices, &mut needs.warnings)?;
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
            (Some(known), Data::Moments) if !known.has_hessian => "no moments",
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
            "it gives {missing} for tensor '{}'; measure that too, or --exclude it",
            tensor.name
        );
        Err(Error::input(calibration.path(), problem).in_tensor(&tensor.name))
    }

    /// Takes the tensors that have to wait, and makes a step of those in each block.
    pub fn take_steps(self, tensors: &mut Vec<Stored>) -> Vec<Step> {
        let mut blocks = BTreeMap::<String, Block>::new();
        for stored in tensors.extract_if(.., |it| self.waiting.contains(&it.tensor.name)) {
            let (name, block) =
                (&stored.tensor.name, block_of(&bias_of(&stored.tensor.name)).to_string());
            let block = blocks.entry(block).or_default();
            block
                .reads
                .extend(self.reads.get(name).map(|&needs_hessian| (name.clone(), needs_hessian)));
            block.tensors.push(stored);
        }
        for fold in self.folds {
            blocks.entry(block_of(&fold.producer).into()).or_default().folds.push(fold);
        }
        blocks.into_values().map(Block::into_step).collect()
    }
}

fn method_of(scheme: Scheme) -> Method {
    scheme.weights().map_or(Method::Rounding, |weights| weights.method)
}
