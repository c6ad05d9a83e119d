//! The weights among which a size target shares its bytes.

use std::collections::{BTreeMap, HashMap};

use super::choice::Choice;
use super::decide::quantized;
use super::settings::Settings;
use crate::container::checkpoint::Tensor;
use crate::format::Format;
use crate::loader::Quantized;
use crate::model::anatomy::{Anatomy, experts_of, leaf_of, parent_of};
use crate::model::{Role, bare_name, families};
use crate::recipe::reason::Reason;
use crate::recipe::target::sensitivity_of_kind;

/// Weights that get one width together: the experts of a stack, or the parts of one source tensor.
pub struct Pool<'a> {
    /// The source's name for the first of them, by which the runtime knows the module.
    pub name: &'a str,
    /// Their indices among the choices.
    pub members: Vec<usize>,
    /// The types that they may take, from the smallest to the largest.
    pub candidates: Vec<Quantized>,
    /// The KL divergence to expect for each unit of relative squared error.
    pub usual_sensitivity: f64,
}

impl<'a> Pool<'a> {
    /// `origin_of` gives the source's name for the tensor at an index.
    pub fn all(
        source: &Anatomy,
        choices: &[Choice],
        settings: &Settings,
        origin_of: impl Fn(usize) -> &'a str,
    ) -> Vec<Self> {
        let mut stack_origins = HashMap::new();
        let mut members = BTreeMap::<&str, Vec<usize>>::new();
        for (index, Choice { tensor, to, reason }) in choices.iter().enumerate() {
            if to.is_some() && reason.is_open() {
                let origin = stack_origins.entry(stack_of(tensor)).or_insert(origin_of(index));
                members.entry(origin).or_default().push(index);
            }
        }

        let family = families::of_checkpoint(source.model).ok();
        let role_of = |name: &str| {
            let module = bare_name(name).trim_end_matches(".weight");
            family?.places_of(module).next().map(|place| place.role)
        };
        let is_tied = members.keys().all(|name| role_of(name) != Some(Role::Output));
        let mut counts = HashMap::<_, f64>::new();
        for name in members.keys() {
            *counts.entry(role_of(name)).or_default() += 1.0;
        }
        let pool = |(name, members): (&'a str, Vec<usize>)| {
            let role = role_of(name);
            let tensor = choices[members[0]].tensor;
            let candidates =
                settings.candidates.iter().filter_map(|&it| quantized(tensor, it, settings));
            let usual_sensitivity =
                sensitivity_of_kind(role.unwrap_or(Role::Up), is_tied) / counts[&role];
            Self { name, members, candidates: candidates.collect(), usual_sensitivity }
        };
        members.into_iter().map(pool).collect()
    }

    pub fn formats(&self) -> Vec<Format> {
        self.candidates.iter().map(|to| Format::Rtn(to.format)).collect()
    }

    /// The size of the members' codes, scales and offsets in one of the candidates.
    pub fn bytes(&self, choices: &[Choice], candidate: usize) -> u64 {
        let format = self.candidates[candidate].format;
        let weights_of = |&index: &usize| choices[index].tensor.shape.iter().product::<usize>();
        let groups = self.members.iter().map(weights_of).sum::<usize>() / format.group_len();
        (groups * (format.code_bytes() + format.precision.format().bytes_for(2))) as u64
    }

    pub fn settle(&self, choices: &mut [Choice], candidate: usize) {
        for &index in &self.members {
            choices[index].to = Some(self.candidates[candidate]);
            choices[index].reason = Reason::SizeTarget;
        }
    }
}

/// A name that is the same for one projection of all the experts of a layer.
fn stack_of(tensor: &Tensor) -> String {
    match experts_of(tensor) {
        Some(experts) => format!("{experts}.{}", leaf_of(parent_of(&tensor.name))),
        None => tensor.name.clone(),
    }
}
