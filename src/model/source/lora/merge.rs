//! Applies an adapter's changes to a model's tensors, as views.

use super::changes::{Changes, LoraFactors, TokenRows, WholeTensor};
use super::experts;
use super::settings::LoraSettings;
use super::tied_head::EmbeddingAndHead;
use super::weights::{BaseWeights, misfit, no_such_weight};
use crate::container::Fault;
use crate::container::checkpoint::Checkpoint;
use crate::format::Format;
use crate::io::Span;
use crate::model::anatomy::{Anatomy, is_conv1d, is_tower, leaf_of};
use crate::model::vision::is_vision_tensor;
use crate::tensor::Matrix;

/// How much of a multimodal model a job uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MergeScope {
    Whole,
    /// Only the text model is used, so the adapter's tensors for a vision or audio tower need not
    /// match the model.
    Text,
    /// The vision tower is used too.
    TextAndVision,
}

impl MergeScope {
    fn includes(self, parameter: &str) -> bool {
        let is_in_text_model = !parameter.split('.').any(is_tower);
        match self {
            Self::Whole => true,
            Self::Text => is_in_text_model,
            Self::TextAndVision => is_in_text_model || is_vision_tensor(parameter),
        }
    }
}

struct Merge<'a> {
    settings: &'a LoraSettings,
    scope: MergeScope,
    weights: BaseWeights<'a>,
    ends: Option<EmbeddingAndHead>,
}

/// Applies the changes to the model. `anatomy` describes the base model.
pub fn merge(
    anatomy: Anatomy,
    changes: &Changes,
    settings: &LoraSettings,
    scope: MergeScope,
) -> Result<Checkpoint, Fault> {
    let mut weights = BaseWeights::new(anatomy);
    let ends = EmbeddingAndHead::find(&mut weights, changes);
    Merge { settings, scope, weights, ends }.apply(changes)
}

impl Merge<'_> {
    fn apply(mut self, changes: &Changes) -> Result<Checkpoint, Fault> {
        let bases = self.replace_all(&changes.bases)?;
        if let Some(ends) = &self.ends {
            ends.share(&mut self.weights, &bases);
        }
        let copies = self.replace_all(&changes.copies)?;

        let mut trained = copies.clone();
        let (fused, plain): (Vec<_>, Vec<_>) =
            changes.low_ranks.iter().partition(|low_rank| leaf_of(&low_rank.module) == "experts");
        experts::add_all(&mut self.weights, &fused, self.settings)?;
        for low_rank in plain {
            trained.extend(self.add(low_rank)?);
        }
        if self.settings.ensure_weight_tying
            && let Some(ends) = &self.ends
        {
            ends.share(&mut self.weights, &trained);
        }

        self.replace_tokens(&changes.tokens)?;
        let mut config = self.weights.anatomy.model.config.clone();
        if let Some(ends) = self.ends {
            ends.settle(&mut self.weights, &copies, &mut config)?;
        }
        let mut merged = self.weights.anatomy.model.with_tensors(self.weights.tensors);
        merged.config = config;
        Ok(merged)
    }

    /// Returns the index of a parameter among the model's tensors. None if it is in a vision or
    /// audio tower that this job does not need.
    fn find(&self, parameter: &str, tensor_name: &str) -> Result<Option<usize>, Fault> {
        match self.weights.find(parameter) {
            None if !self.scope.includes(parameter) => Ok(None),
            None => Err(no_such_weight(tensor_name)),
            found => Ok(found),
        }
    }

    /// Replaces parameters with the tensors that the adapter holds in full, and returns their
    /// indices.
    fn replace_all(&mut self, wholes: &[WholeTensor]) -> Result<Vec<usize>, Fault> {
        let mut replaced = Vec::new();
        for WholeTensor { parameter, tensor } in wholes {
            let Some(index) = self.find(parameter, &tensor.name)? else { continue };
            let old = &self.weights.tensors[index];
            let is_resized = self.ends.as_ref().is_some_and(|ends| ends.has_token_axis(index))
                && tensor.shape.len() == old.shape.len()
                && tensor.shape.get(1..) == old.shape.get(1..)
                && !tensor.shape.contains(&0);
            let fits = tensor.shape == old.shape || is_resized;
            match tensor.matrix().filter(|_| self.weights.floats(index).is_some()) {
                Some(values) if fits => self.weights.set(index, values),
                // A tensor that is not of floats is a buffer, such as a batch norm's count.
                None if tensor.shape == old.shape && tensor.dtype == old.dtype => {
                    self.weights.tensors[index].data = tensor.data.clone();
                }
                _ => return Err(misfit(&tensor.name)),
            }
            replaced.push(index);
        }
        Ok(replaced)
    }

    /// Adds one pair of LoRA factors to its weight, and returns the index of that weight.
    fn add(&mut self, low_rank: &LoraFactors) -> Result<Option<usize>, Fault> {
        let LoraFactors { module, tensor_name, a, b, .. } = low_rank;
        let parameter = format!("{module}.weight");
        let Some(index) = self.find(&parameter, tensor_name)? else { return Ok(None) };
        // A router is a bare parameter and not a Linear, so PEFT matches its patterns against the
        // parameter's name.
        let target = if self.settings.targets_parameter(&parameter) { &parameter } else { module };
        let scale = self.settings.scale(target, a.rows)?;
        let sum = self.sum(index, low_rank, scale).ok_or_else(|| misfit(tensor_name))?;
        self.weights.set(index, sum);

        if let Some(added) = &low_rank.bias {
            let found = self.weights.find(&format!("{module}.bias"));
            let old = found.and_then(|index| self.weights.floats(index));
            let fits = |old: &Matrix| old.rows == 1 && [old.columns, added.columns] == [b.rows; 2];
            let Some((bias_index, old)) = found.zip(old.filter(fits)) else {
                let problem = "comes with a lora_bias, for which the model has no bias";
                return Err(Fault::of_tensor(tensor_name, problem));
            };
            let one = Matrix::stored(Span::owned(1f32.to_le_bytes().into()), Format::F32, 1, 1);
            self.weights.set(bias_index, old.plus_product(one, added.clone(), scale));
        }
        Ok(Some(index))
    }

    /// W + scale · B A, rescaled for DoRA. None if the shapes do not fit.
    fn sum(&self, index: usize, low_rank: &LoraFactors, scale: f32) -> Option<Matrix> {
        let LoraFactors { a, b, magnitudes, .. } = low_rank;
        let shape = &self.weights.tensors[index].shape;
        let stored = self.weights.floats(index).filter(|_| shape.len() >= 2)?;
        let row_len = stored.columns;
        // A convolution is a linear layer whose inputs are the channels at each place of its kernel.
        let weight = stored.with_row_len(shape[1..].iter().product())?;
        let is_transposed = low_rank.is_embedding || self.is_conv1d(index);
        let (left, right) = if is_transposed {
            (a.clone().transposed(), b.clone().transposed())
        } else {
            (b.clone(), a.clone())
        };
        if [left.rows, right.columns] != [weight.rows, weight.columns] {
            return None;
        }
        let sum = weight.plus_product(left, right, scale).uncast().clone();
        // DoRA (Liu et al., 2024) normalizes each row of the sum, and gives it a trained length.
        let sum = match magnitudes.clone() {
            None => sum,
            Some(magnitudes) if magnitudes.columns != b.rows => return None,
            Some(magnitudes) if is_transposed => {
                sum.transposed().with_row_norms(magnitudes).transposed()
            }
            Some(magnitudes) => sum.with_row_norms(magnitudes),
        };
        sum.with_row_len(row_len)
    }

    /// Whether the weight is stored as `[inputs, outputs]`. PEFT's `fan_in_fan_out` is unreliable,
    /// since PEFT sets it anew for each module and saves the last value. So it counts only for a
    /// model that requant does not know.
    fn is_conv1d(&self, index: usize) -> bool {
        let anatomy = &self.weights.anatomy;
        if anatomy.is_conv1d {
            is_conv1d(&self.weights.tensors[index])
        } else {
            self.settings.fan_in_fan_out && !anatomy.is_tested
        }
    }

    /// Writes the trained token rows. As in PEFT, a tied LM head gets the embedding's new rows
    /// unless it has its own.
    fn replace_tokens(&mut self, all: &[TokenRows]) -> Result<(), Fault> {
        let mut targets = Vec::new();
        for tokens in all {
            let found = self.find(&format!("{}.weight", tokens.module), &tokens.tensor_name)?;
            targets.extend(found.map(|index| (index, tokens)));
        }
        if let Some(ends) = &self.ends
            && let Some(head) = ends.tied_head()
            && targets.iter().all(|&(index, _)| index != head)
            && let Some(&(_, tokens)) = targets.iter().find(|(index, _)| *index == ends.embedding)
        {
            targets.push((head, tokens));
        }
        for (index, TokenRows { tensor_name, indices, rows, .. }) in targets {
            let is_matrix = self.weights.tensors[index].shape.len() == 2;
            let old = self.weights.floats(index).filter(|_| is_matrix);
            let new = old.and_then(|old| old.with_rows_replaced(indices, rows.clone()));
            self.weights.set(index, new.ok_or_else(|| misfit(tensor_name))?);
        }
        Ok(())
    }
}
