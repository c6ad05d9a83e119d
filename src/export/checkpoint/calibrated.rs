//! The tensors of a checkpoint that wait for calibration, and their steps.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::origins::Origins;
use super::rescalings::Rescalings;
use super::tensors::{ShardPart, StoredInShard};
use crate::backend::chunk::Search;
use crate::calibrate::{
    Calibration, Deferred, Edit, EditedTensor, Input, Needs, Quantization, Rescaling,
    SmallTensorSlot, Step, WeightName,
};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::engine::Encoding;
use crate::error::terms::{CALIBRATION, EXCLUDE};
use crate::error::{Error, Result};
use crate::format::Content;
use crate::format::scheme::{Data, Method, Scheme};
use crate::layout::Layout;
use crate::model::anatomy::SplitOrigin;
use crate::model::bias_of;
use crate::recipe::checkpoint::Choice;

/// The tensors that wait for calibration. Each is identified by its index in the list of choices,
/// which is also its index among the stored tensors.
#[derive(Default)]
pub struct Calibrated {
    /// How many timesteps of a diffusion the statistics have.
    pub timesteps: usize,
    /// The weights whose method is more than rounding, each with its input if the job has
    /// calibration.
    waiting: BTreeMap<usize, Option<Input>>,
    /// The scheme of every tensor. It is empty if no tensor waits for calibration.
    schemes: Vec<Option<Scheme>>,
    rescalings: Rescalings,
}

impl Calibrated {
    pub fn new<'a>(
        source: &Checkpoint,
        splits: &[SplitOrigin<'a>],
        choices: &[Choice<'a>],
        layout: &dyn Layout,
        calibration: Option<&Calibration>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let schemes = choices.iter().map(|choice| choice.to.map(|to| to.scheme));
        let waits =
            |scheme: Scheme| scheme.method() == Method::LowRank || scheme.data() != Data::None;
        let mut calibrated = Self::default();
        if !schemes.clone().flatten().any(waits) {
            return Ok(calibrated);
        }
        calibrated.schemes = schemes.collect();
        let origins = Origins::new(source, splits, choices);
        for (index, choice) in choices.iter().enumerate() {
            let Some(scheme) = calibrated.schemes[index].filter(|&scheme| waits(scheme)) else {
                continue;
            };
            let origin = origins.of_tensor(index);
            if let Some(calibration) = calibration.filter(|_| layout.adapts_to_calibration()) {
                if let Some(input) = find_input(choice.tensor, origin, calibration)? {
                    calibrated.waiting.insert(index, Some(input));
                }
                continue;
            }
            let find =
                |calibration| calibrated.input_for(choice.tensor, origin, scheme, calibration);
            let input = calibration.map(find).transpose()?;
            calibrated.waiting.insert(index, input);
        }
        if calibration.is_some() {
            calibrated.rescalings = Rescalings::find(source, choices, &origins, warnings)?;
        }
        Ok(calibrated)
    }

    /// Returns the tensor's input. It is an error unless `calibration` has all the statistics that
    /// the `scheme` needs.
    fn input_for(
        &mut self,
        tensor: &Tensor,
        origin: WeightName,
        scheme: Scheme,
        calibration: &Calibration,
    ) -> Result<Input> {
        let name = &tensor.name;
        let missing = match (find_input(tensor, origin, calibration)?, scheme.data()) {
            (None, _) => "nothing",
            (Some(input), Data::Moments) if !input.has_hessian => "no Hessian (.moments)",
            (Some(input), Data::Moments | Data::MeanSquares) => return Ok(input),
            (Some(input), _) if input.timesteps == 0 => "no ranges",
            (Some(input), Data::RangesPerStep)
                if ![0, input.timesteps].contains(&self.timesteps) =>
            {
                "another number of steps"
            }
            (Some(input), Data::RangesPerStep) => {
                self.timesteps = input.timesteps;
                return Ok(input);
            }
            (Some(input), _) => return Ok(input),
        };
        let advice = match calibration {
            // No imatrix can have some tensors, such as MLA's `kv_b_proj`, which llama.cpp never runs.
            Calibration::Recorded(file) if file.is_imatrix() => {
                format!("pass {CALIBRATION} in place of the imatrix, or {EXCLUDE} the tensor")
            }
            Calibration::Recorded(_) => format!("measure that too, or {EXCLUDE} it"),
            Calibration::Text { .. } => format!("{EXCLUDE} the tensor to keep it as it is"),
        };
        let problem = format!("it gives {missing} for tensor '{name}'; {advice}");
        Err(Error::input(calibration.path(), problem).in_tensor(name))
    }

    /// Removes the tensors that wait for calibration from `tensors`, and returns the steps that
    /// write them. Their parts must already have places in the files.
    pub fn take_steps(mut self, tensors: &mut Vec<StoredInShard>) -> Result<Vec<Step>> {
        if self.waiting.is_empty() {
            return Ok(Vec::new());
        }
        let by_name: HashMap<_, _> =
            tensors.iter().enumerate().map(|(index, stored)| (&*stored.name, index)).collect();
        let mut steps = Vec::new();
        let mut taken = BTreeSet::new();
        for rescalings in std::mem::take(&mut self.rescalings.by_layer).into_values() {
            let members = rescalings.iter().flat_map(Rescaling::tensors).collect();
            steps.push(Step::Edit(self.edit(members, rescalings, tensors, &by_name, &mut taken)));
        }
        for (&index, &input) in &self.waiting {
            if taken.contains(&index) {
                continue;
            }
            let method = self.schemes[index].map(Scheme::method);
            let only_encodes = matches!(method, Some(Method::Gptq | Method::Weighted));
            let Some(input) = input.filter(|_| only_encodes) else {
                steps.push(Step::Edit(self.edit(
                    [index].into(),
                    Vec::new(),
                    tensors,
                    &by_name,
                    &mut taken,
                )));
                continue;
            };
            let stored = &tensors[index];
            let is_gptq = method == Some(Method::Gptq) && input.has_hessian;
            let needs = if is_gptq { Needs::Hessian } else { Needs::MeanSquares };
            for mut task in stored.tasks_within(&stored.matrix, stored.absmax(&stored.matrix)?) {
                // Only this search reads an imatrix.
                if !is_gptq {
                    task.prefer(Search::High);
                }
                steps.push(Step::Encode(Deferred { task, input, needs }));
            }
            taken.insert(index);
        }
        let mut indices = 0..;
        tensors.retain(|_| indices.next().is_some_and(|index| !taken.contains(&index)));
        Ok(steps)
    }

    /// Makes the step that edits these `members` of `tensors` and their biases, and adds them all
    /// to `taken`.
    fn edit(
        &self,
        mut members: BTreeSet<usize>,
        mut rescalings: Vec<Rescaling>,
        tensors: &[StoredInShard],
        by_name: &HashMap<&str, usize>,
        taken: &mut BTreeSet<usize>,
    ) -> Edit {
        // The bias joins the step, because Ascend's static layers also store it as integers.
        let bias_of_tensor = |index: usize| {
            let bias = *by_name.get(&*bias_of(&tensors[index].name))?;
            let matrix = &tensors[bias].matrix;
            let is_usable = matrix.format.is_float() && matrix.weights() > 0;
            (self.waiting.contains_key(&index) && is_usable).then_some(bias)
        };
        members.extend(Vec::from_iter(members.iter().filter_map(|&index| bias_of_tensor(index))));
        taken.extend(&members);

        let position: HashMap<_, _> = members.iter().copied().zip(0..).collect();
        for rescaling in &mut rescalings {
            rescaling.renumber(|index| position[&index]);
        }
        let edited = |index: usize| {
            let stored = &tensors[index];
            let is_transposed = self.rescalings.transposed.contains(&index);
            let matrix = stored.matrix.clone();
            let quantization =
                self.schemes[index].zip(stored.rtn()).map(|(scheme, format)| Quantization {
                    scheme,
                    format,
                    input: self.waiting.get(&index).copied().flatten(),
                    bias: bias_of_tensor(index).map(|bias| position[&bias]),
                    tensor_scale: stored
                        .parts
                        .iter()
                        .find(|part| is_tensor_scale(part))
                        .map(slot_of),
                    measured: stored
                        .parts
                        .iter()
                        .filter_map(|part| Some((part.header.measured?, slot_of(part))))
                        .collect(),
                });
            EditedTensor {
                name: stored.name.clone(),
                matrix: if is_transposed { matrix.transposed() } else { matrix },
                is_transposed,
                encoding: encoding_of(stored),
                quantization,
            }
        };
        Edit { tensors: members.into_iter().map(edited).collect(), rescalings }
    }
}

fn find_input(
    tensor: &Tensor,
    origin: WeightName,
    calibration: &Calibration,
) -> Result<Option<Input>> {
    let &[_, columns] = &tensor.shape[..] else { return Ok(None) };
    match calibration.input_of(origin, columns)? {
        // A file may have been measured on the model with its experts split.
        None => calibration.input_of(WeightName { tensor: &tensor.name, member: None }, columns),
        found => Ok(found),
    }
}

/// Returns how an edited tensor is written. A float tensor is encoded anew instead of being copied,
/// since its values may change.
fn encoding_of(stored: &StoredInShard) -> Option<Encoding> {
    if stored.format.is_some() {
        return stored.tasks(&stored.matrix, None).pop()?.encodings.pop();
    }
    let part = stored.parts.first()?;
    Some(Encoding::blocks(part.header.dtype.precision()?.format(), None, part.destination))
}

fn is_tensor_scale(part: &ShardPart) -> bool {
    matches!(part.content, Content::TensorScale(_))
}

fn slot_of(part: &ShardPart) -> SmallTensorSlot {
    let precision = part.header.dtype.precision();
    SmallTensorSlot { precision, shape: part.header.shape.clone(), destination: part.destination }
}
