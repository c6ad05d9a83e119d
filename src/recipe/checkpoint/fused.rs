//! What a serving engine runs as one layer has to have one format: the query, key and value; the
//! gate and up projections; and all the experts of a layer.

use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;

use super::fit::row_unit;
use super::{Choice, Quantized, stored_format};
use crate::container::Fault;
use crate::container::checkpoint::Tensor;
use crate::error::Result;
use crate::error::terms::{EXCLUDE, INCLUDE, TENSOR_TYPES};
use crate::format::Format;
use crate::format::scheme::{self, Granularity, Method, Number};
use crate::method::{Trial, sample_rows};
use crate::model::LayerName;
use crate::model::anatomy::{Fusion, experts_of, leaf_of, module_of};
use crate::recipe::catalog::Layout;
use crate::recipe::options::Effort;
use crate::recipe::reason::Reason;

/// The module that holds the tensor's group, and a pattern for the members within that.
fn group_of(tensor: &Tensor) -> Option<(String, &'static [&'static str])> {
    let module = module_of(tensor).filter(|_| tensor.shape.len() == 2)?;
    let experts = experts_of(tensor).map(|experts| (experts, &[][..]));
    experts.or_else(|| Fusion::of(module).map(|(parent, it)| (parent.into(), it.members)))
}

/// A pattern for all modules of these names, and for those that are fused with them.
pub fn pattern_with_siblings<'a>(modules: impl Iterator<Item = &'a str>) -> String {
    let siblings =
        |module| Fusion::of(module).map_or(vec![leaf_of(module)], |it| it.1.members.into());
    let leaves: BTreeSet<_> = modules.flat_map(siblings).map(regress::escape).collect();
    format!(r"\b({})$", Vec::from_iter(leaves).join("|"))
}

pub fn check(choices: &[Choice]) -> Result<(), Fault> {
    let mut groups = BTreeMap::<_, Vec<&Choice>>::new();
    for choice in choices {
        group_of(choice.tensor)
            .into_iter()
            .for_each(|it| groups.entry(it).or_default().push(choice));
    }
    let meaning =
        |it: &Choice| it.to.map(|it| (it.format.code, it.format.scaling, it.scheme.activations()));
    let is_whole =
        |members: &Vec<&Choice>| members.iter().all(|it| meaning(it) == meaning(members[0]));
    let Some(((_, leaves), members)) = groups.iter().find(|(_, members)| !is_whole(members)) else {
        return Ok(());
    };
    // The one that a flag has singled out leads, and the pattern takes the rest along.
    let odd = members
        .iter()
        .min_by_key(|it| (it.to.is_some(), it.reason.is_open()))
        .unwrap_or(&members[0]);
    let other = members.iter().find(|it| meaning(it) != meaning(odd)).unwrap_or(odd);
    let alike = || groups.iter().filter(|((_, others), _)| others == leaves);
    let split: Vec<_> =
        alike().filter(|(_, it)| !is_whole(it)).map(|((parent, _), _)| &**parent).collect();
    let start =
        if split.len() == alike().count() { r"\b".into() } else { pattern_of_parents(&split) };
    let pattern = match leaves {
        [] if start == r"\b" => r"\bexperts\.".into(),
        [] => start,
        _ => {
            let present: BTreeSet<_> =
                members.iter().filter_map(|it| module_of(it.tensor).map(leaf_of)).collect();
            format!("{start}({})$", Vec::from_iter(present).join("|"))
        }
    };
    let remedy = match odd.to {
        None if matches!(odd.reason, Reason::NotIncluded) => format!("add {INCLUDE} '{pattern}'"),
        None => format!("add {EXCLUDE} '{pattern}'"),
        Some(it) => format!("put {TENSOR_TYPES} '{pattern}={}' first", it.type_name),
    };
    let (name, type_name) = (&odd.tensor.name, odd.to.map_or("not quantized", |it| it.type_name));
    let problem = format!(
        "vLLM runs tensors '{name}' and '{}' as one layer, which needs one type, but the first is {type_name} ({}); {remedy}",
        other.tensor.name, odd.reason
    );
    Err(Fault::naming(name, problem))
}

/// Such as `^(layers\.(0|3)\.mlp)\.`
fn pattern_of_parents(parents: &[&str]) -> String {
    let mut layers = BTreeMap::<_, Vec<_>>::new();
    for parent in parents {
        let (start, index) = LayerName::of(parent).map_or((*parent, String::new()), |it| {
            (&parent[..it.stack.len() + usize::from(!it.stack.is_empty())], it.index.to_string())
        });
        layers.entry((start, &parent[start.len() + index.len()..])).or_default().push(index);
    }
    let spell = |((start, end), indices): ((&str, &str), Vec<String>)| {
        format!("{}({}){}", regress::escape(start), indices.join("|"), regress::escape(end))
    };
    format!(r"^({})\.", Vec::from_iter(layers.into_iter().map(spell)).join("|"))
}

/// Settles the types that may be integers or floats, a group at a time. All the experts of the
/// model are one group here, since transformers needs that.
pub fn pick_by_error(choices: &mut [Choice], effort: Effort) -> Result<()> {
    let mut groups = BTreeMap::<_, Vec<(&mut Choice, Vec<Quantized>)>>::new();
    for choice in choices {
        let Some(rivals) = choice.to.and_then(rivals) else { continue };
        let group = match group_of(choice.tensor) {
            Some((_, [])) => (String::new(), &[][..]),
            group => group.unwrap_or((choice.tensor.name.clone(), &[])),
        };
        groups.entry((group, rivals[0].type_name)).or_default().push((choice, rivals));
    }
    groups.into_par_iter().try_for_each(|(_, members)| {
        let errors =
            members.par_iter().map(|(choice, rivals)| errors_of(choice.tensor, rivals, effort));
        let errors: Vec<_> = errors.collect::<Result<_>>()?;
        let total = |rival: usize| errors.iter().map(|it| it[rival]).sum::<f64>();
        let best = (0..errors[0].len()).min_by(|&a, &b| total(a).total_cmp(&total(b))).unwrap_or(0);
        for (choice, rivals) in members {
            choice.to = Some(rivals[best]);
            choice.reason = Reason::LeastError(choice.reason.clone().into());
        }
        Ok(())
    })
}

/// None unless the type leaves the choice open.
fn rivals(mut integers: Quantized) -> Option<Vec<Quantized>> {
    let weights = integers.scheme.weights().filter(|it| it.method == Method::BestOfIntAndFloat)?;
    integers.scheme = integers.scheme.with_weights(|weights| weights.method = Method::Rounding);
    let scheme = match weights.format {
        Number::Int(4) => scheme::MXFP4,
        _ => scheme::weights(scheme::E4M3, Granularity::Channel),
    };
    let format = stored_format(scheme, Layout::CompressedTensors, integers.format.precision)?;
    Some(vec![integers, Quantized { scheme, format, ..integers }])
}

/// Relative and squared, so that each member of a group counts the same.
fn errors_of(tensor: &Tensor, rivals: &[Quantized], effort: Effort) -> Result<Vec<f64>> {
    let Some(matrix) = tensor.matrix() else { return Ok(vec![0.0; rivals.len()]) };
    let sample = sample_rows(&tensor.name, &matrix)?;
    let trial = Trial {
        prefers_high_effort: matches!(effort, Effort::High | Effort::Best),
        gptq: None,
        ..Trial::new(&sample, matrix.columns)
    };
    let error = |rival: &Quantized| match matrix.columns.is_multiple_of(row_unit(*rival)) {
        true => trial.error(Format::Rtn(rival.format)),
        false => f64::INFINITY,
    };
    Ok(rivals.iter().map(error).collect())
}
