//! Refuses a weight whose rows do not divide into whole groups of its format, and suggests the
//! option that avoids that.

use std::collections::BTreeSet;

use super::choice::Choice;
use crate::container::Fault;
use crate::container::checkpoint::Tensor;
use crate::error::terms::{BLOCK_SIZE, EXCLUDE, PER_CHANNEL};
use crate::format::Scaling;
use crate::layout::{Grouping, Layout};
use crate::model::anatomy::{Fusion, leaf_of, module_of};

/// The group sizes that the error may suggest. vLLM has no kernels for groups of 16 or 256.
const USUAL_GROUP_SIZES: [usize; 3] = [128, 64, 32];

struct GroupedWeight<'a> {
    tensor: &'a Tensor,
    /// The last part of the module's name, such as `q_proj`.
    leaf: &'a str,
    grouping: Grouping,
    /// Whether an option can change the size of its groups.
    is_adjustable: bool,
}

impl GroupedWeight<'_> {
    fn fits(&self) -> bool {
        self.grouping.fits(self.tensor)
    }
}

pub fn check(choices: &[Choice], layout: &dyn Layout) -> Result<(), Fault> {
    let mut weights = Vec::new();
    for &Choice { tensor, to, .. } in choices {
        let Some(to) = to else { continue };
        weights.push(GroupedWeight {
            tensor,
            leaf: leaf_of(module_of(tensor).unwrap_or(&tensor.name)),
            grouping: layout.grouping(tensor, to),
            is_adjustable: layout.takes_group_options()
                && matches!(to.format.scaling, Scaling::Group(_)),
        });
    }
    let Some(misfit) = weights.iter().find(|weight| !weight.fits()) else { return Ok(()) };
    let GroupedWeight { tensor, grouping, .. } = misfit;
    let problem = format!(
        "groups of {} do not divide the {} {} of tensor '{}'; {}",
        grouping.unit,
        grouping.run_len(tensor),
        if grouping.spans_rows { "weights" } else { "columns" },
        tensor.name,
        if misfit.is_adjustable { other_groups(&weights) } else { other_layers(&weights) },
    );
    Err(Fault::naming(&tensor.name, problem))
}

fn other_groups(weights: &[GroupedWeight]) -> String {
    let divides_all = |&unit: &usize| {
        let mut adjustable = weights.iter().filter(|weight| weight.is_adjustable);
        adjustable.all(|weight| Grouping { unit, ..weight.grouping }.fits(weight.tensor))
    };
    match USUAL_GROUP_SIZES.into_iter().find(divides_all) {
        Some(size) => format!("{BLOCK_SIZE} {size} divides every layer"),
        None => format!("{PER_CHANNEL} fits every layer"),
    }
}

fn other_layers(weights: &[GroupedWeight]) -> String {
    let misfits: BTreeSet<_> =
        weights.iter().filter(|weight| !weight.fits()).map(|weight| weight.leaf).collect();
    if weights.iter().all(|weight| misfits.contains(weight.leaf)) {
        return "choose FP8_DYNAMIC, which scales per channel".into();
    }
    // The modules of a fused layer have to be excluded together.
    let mut excluded = BTreeSet::new();
    for leaf in misfits {
        let alone = [leaf];
        let members = Fusion::of(leaf).map_or(&alone[..], |fusion| fusion.members);
        excluded.extend(members.iter().map(|member| regress::escape(member)));
    }
    let pattern = format!(r"\b({})$", Vec::from_iter(excluded).join("|"));
    format!("{EXCLUDE} '{pattern}' leaves such layers out, or take a type that scales per channel")
}
