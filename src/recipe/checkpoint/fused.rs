//! Checks the weights that a loader fuses into one layer, which all need one format: Q, K and V;
//! gate and up; and all the experts of an MoE layer. Options that give them different formats are
//! refused, and the error suggests a pattern that matches the whole layer.

use std::collections::{BTreeMap, BTreeSet};

use super::choice::Choice;
use crate::container::Fault;
use crate::container::checkpoint::Tensor;
use crate::error::terms::{EXCLUDE, INCLUDE, TENSOR_TYPES};
use crate::layout::Layout;
use crate::model::LayerName;
use crate::model::anatomy::{Fusion, experts_of, leaf_of, module_of, parent_of};
use crate::recipe::reason::Reason;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct FusedLayer {
    /// The name of the module that contains the fused layer's members.
    parent: String,
    pub members: Members,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Members {
    Experts,
    Siblings(&'static Fusion),
}

impl FusedLayer {
    /// Returns the fused layer that this weight is a member of, if any.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        let module = module_of(tensor).filter(|_| tensor.shape.len() == 2)?;
        if let Some(parent) = experts_of(tensor) {
            return Some(Self { parent, members: Members::Experts });
        }
        let members = Members::Siblings(Fusion::of(module)?);
        Some(Self { parent: parent_of(module).into(), members })
    }
}

type FusedLayers<'a> = BTreeMap<FusedLayer, Vec<&'a Choice<'a>>>;

pub fn check(choices: &[Choice], layout: &dyn Layout) -> Result<(), Fault> {
    let Some(loader) = layout.loaders().iter().find(|loader| loader.fuses_layers()) else {
        return Ok(());
    };
    let mut layers = FusedLayers::new();
    for choice in choices {
        if let Some(layer) = FusedLayer::of(choice.tensor) {
            layers.entry(layer).or_default().push(choice);
        }
    }
    let Some((layer, members)) = layers.iter().find(|(_, members)| is_split(members)) else {
        return Ok(());
    };

    // The error suggests making the other members like this one: the member that stays float, or
    // else the one that the user singled out.
    let odd = members.iter().min_by_key(|member| (member.to.is_some(), member.reason.is_open()));
    let odd = odd.unwrap_or(&members[0]);
    let other = members.iter().find(|member| !load_alike(member, odd)).unwrap_or(odd);
    let pattern = pattern_for_all_like(layer, &layers);
    let remedy = match odd.to {
        Some(to) => format!("put {TENSOR_TYPES} '{pattern}={}' first", to.type_name),
        None if matches!(odd.reason, Reason::NotIncluded) => format!("add {INCLUDE} '{pattern}'"),
        None => format!("add {EXCLUDE} '{pattern}'"),
    };
    let problem = format!(
        "{} runs tensors '{}' and '{}' as one layer, which needs one type, but the first is {} \
         ({}); {remedy}",
        loader.name(),
        odd.tensor.name,
        other.tensor.name,
        odd.to.map_or("not quantized", |to| to.type_name),
        odd.reason
    );
    Err(Fault::naming(&odd.tensor.name, problem))
}

fn load_alike(first: &Choice, second: &Choice) -> bool {
    match (first.to, second.to) {
        (Some(first), Some(second)) => first.loads_like(second),
        (None, None) => true,
        _ => false,
    }
}

fn is_split(members: &[&Choice]) -> bool {
    members.iter().any(|member| !load_alike(member, members[0]))
}

/// Returns a pattern that matches every member of `layer`, and of each other fused layer with the
/// same members and mixed formats.
fn pattern_for_all_like(layer: &FusedLayer, layers: &FusedLayers) -> String {
    let mut split_parents = Vec::new();
    let mut are_all_split = true;
    for (other, members) in layers.iter().filter(|(other, _)| other.members == layer.members) {
        if is_split(members) {
            split_parents.push(&*other.parent);
        } else {
            are_all_split = false;
        }
    }
    let start = if are_all_split { r"\b".into() } else { pattern_of_parents(&split_parents) };
    match layer.members {
        Members::Experts if are_all_split => r"\bexperts\.".into(),
        Members::Experts => start,
        Members::Siblings(_) => {
            let modules = layers[layer].iter().filter_map(|member| module_of(member.tensor));
            let leaves: BTreeSet<_> = modules.map(leaf_of).collect();
            format!("{start}({})$", Vec::from_iter(leaves).join("|"))
        }
    }
}

/// Returns a pattern for everything within these modules, such as `^(layers\.(0|3)\.mlp)\.`
fn pattern_of_parents(parents: &[&str]) -> String {
    // The layer numbers, by the text before and after them.
    let mut numbers = BTreeMap::<(&str, &str), Vec<String>>::new();
    for parent in parents {
        let (before, number) = match LayerName::of(parent) {
            Some(layer) if layer.stack.is_empty() => ("", layer.index.to_string()),
            Some(layer) => (&parent[..=layer.stack.len()], layer.index.to_string()),
            None => (*parent, String::new()),
        };
        let after = &parent[before.len() + number.len()..];
        numbers.entry((before, after)).or_default().push(number);
    }
    let alternatives = numbers.iter().map(|((before, after), numbers)| {
        format!("{}({}){}", regress::escape(before), numbers.join("|"), regress::escape(after))
    });
    format!(r"^({})\.", Vec::from_iter(alternatives).join("|"))
}
