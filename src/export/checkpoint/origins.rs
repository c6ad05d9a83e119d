//! Matches the output's tensors to the source's. Calibration uses the source's names, while the
//! output may have its experts split and renamed.

use std::collections::HashMap;

use crate::calibrate::WeightName;
use crate::container::checkpoint::Checkpoint;
use crate::model::anatomy::SplitOrigin;
use crate::recipe::checkpoint::Choice;

/// Where each tensor of the output comes from. A tensor is identified by its index in the list of
/// choices.
pub struct Origins<'a> {
    of_tensor: Vec<WeightName<'a>>,
    /// For each weight of the source, the output's tensors in the order of their rows. An expert's
    /// fused gate and up become two tensors.
    tensors_of: HashMap<WeightName<'a>, Vec<usize>>,
}

impl<'a> Origins<'a> {
    pub fn new(source: &Checkpoint, splits: &[SplitOrigin<'a>], choices: &[Choice<'a>]) -> Self {
        let own_name =
            |choice: &Choice<'a>| WeightName { tensor: &choice.tensor.name, member: None };
        let mut of_tensor: Vec<_> = choices.iter().map(own_name).collect();
        let mut tensors_of = HashMap::<_, Vec<_>>::new();
        let mut new_names = HashMap::new();
        for (index, name) in of_tensor.iter().enumerate() {
            if source.tensor(name.tensor).is_some() {
                tensors_of.insert(*name, vec![index]);
            } else {
                new_names.insert(name.tensor, index);
            }
        }
        for split in splits {
            if let Some(&index) = new_names.get(&*split.name) {
                of_tensor[index] = WeightName { tensor: split.source, member: split.expert };
                tensors_of.entry(of_tensor[index]).or_default().push(index);
            }
        }
        Self { of_tensor, tensors_of }
    }

    pub fn of_tensor(&self, index: usize) -> WeightName<'a> {
        self.of_tensor[index]
    }

    /// Returns the output's tensors that hold `weight`. For an expert that is not split off, that
    /// is the fused tensor of all experts.
    pub fn tensors_of<'b>(&'b self, weight: WeightName<'b>) -> &'b [usize] {
        let tensors_of: &HashMap<WeightName<'b>, _> = &self.tensors_of;
        let whole = WeightName { member: None, ..weight };
        tensors_of.get(&weight).or(tensors_of.get(&whole)).map_or(&[], Vec::as_slice)
    }
}
