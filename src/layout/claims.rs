//! Builds the regular expressions for a config, which match exactly the quantized modules.
//!
//! They have to be right under every name that a loader has for a module, since loaders rename some
//! modules, fuse others, and put their own prefixes in front. A loader also has modules that the
//! file lacks, such as a tied head, so no module is selected by its class. Each pattern is the
//! broadest one that matches no wrong module.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use crate::container::Problem;
use crate::container::checkpoint::Tensor;
use crate::error::terms::EXCLUDE;
use crate::loader::{Quantized, QuantizedModel};
use crate::model::LayerName;
use crate::model::anatomy::{
    Anatomy, Fusion, TensorKind, experts_of, is_tower, leaf_of, module_of, parent_of,
};

/// The patterns of a config. Each has to match from the start of a name, as Python's `re.match`
/// does.
pub struct Claims {
    /// The patterns of each config group of quantized modules.
    pub targets: Vec<Vec<String>>,
    /// The patterns of the modules that stay float. These take precedence over the targets.
    pub ignored: Vec<String>,
}

impl Claims {
    /// `group_of` gives each format its config group. The groups are numbered from 0, without gaps.
    pub fn new(
        model: &QuantizedModel,
        group_of: impl Fn(Quantized) -> usize,
    ) -> Result<Self, Problem> {
        let mut aliases = Vec::new();
        for assignment in &model.assignments {
            let group = assignment.to.map(&group_of);
            aliases.extend(aliases_of(model.anatomy, assignment.tensor, group));
        }
        // The last part of each name usually tells the modules apart. Longer endings take much more
        // memory, so they are tried only if that fails.
        Self::with_endings(&aliases, 1).or_else(|_| Self::with_endings(&aliases, usize::MAX))
    }

    /// Finds the patterns, using at most the last `endings` parts of each name.
    fn with_endings(aliases: &[Alias], endings: usize) -> Result<Self, Problem> {
        let mut owners = HashMap::new();
        for alias in aliases {
            let Some(group) = alias.group else { continue };
            for pattern in TargetPattern::matching(&alias.name, endings) {
                let owner = owners.entry(pattern).or_insert(Owner::Group(group));
                if *owner != Owner::Group(group) {
                    *owner = Owner::SeveralGroups;
                }
            }
        }

        let last_group = aliases.iter().filter_map(|alias| alias.group).max();
        let mut targets = vec![BTreeSet::new(); last_group.map_or(0, |last| last + 1)];
        let mut ignored = BTreeSet::new();
        for alias in aliases.iter().filter(|alias| !alias.is_one_expert) {
            let is_exact = |pattern: &TargetPattern| match (alias.group, pattern) {
                // A pattern for a whole tower cannot be a target, since it would match the tower's
                // norms and embeddings too. A module that stays float is ignored by the ending of
                // its name, which is simpler than a pattern that also demands a numbered layer.
                (Some(_), TargetPattern::Tower(_)) | (None, TargetPattern::InLayer(_)) => false,
                (Some(group), _) => owners[pattern] == Owner::Group(group),
                (None, _) => !owners.contains_key(pattern),
            };
            let Some(pattern) = TargetPattern::matching(&alias.name, endings).find(is_exact) else {
                let name = &alias.name;
                return Err(format!(
                    "a loader calls two modules '{name}', and only one would be quantized; \
                     {EXCLUDE} '{}' keeps both",
                    regress::escape(leaf_of(name))
                ));
            };
            match alias.group {
                Some(group) => targets[group].insert(pattern),
                None => ignored.insert(pattern),
            };
        }
        Ok(Self { targets: targets.iter().map(regexes).collect(), ignored: regexes(&ignored) })
    }
}

/// Which config groups have modules that a pattern matches.
#[derive(PartialEq, Eq)]
enum Owner {
    Group(usize),
    SeveralGroups,
}

/// One of the names that a module has, in the file or in a loader.
struct Alias<'a> {
    name: Cow<'a, str>,
    /// The module's config group, or None if it stays float.
    group: Option<usize>,
    /// Whether this is a single expert. It needs no pattern of its own, since the module that holds
    /// all experts gets one. It is listed so that no other group's pattern matches it.
    is_one_expert: bool,
}

fn aliases_of<'a>(anatomy: &Anatomy, tensor: &'a Tensor, group: Option<usize>) -> Vec<Alias<'a>> {
    let mut aliases = Vec::new();
    let mut add_with_loaded_name = |name: Cow<'a, str>, is_one_expert| {
        let loaded = anatomy.loaded_name(&name);
        if loaded != name {
            aliases.push(Alias { name: loaded.into_owned().into(), group, is_one_expert });
        }
        aliases.push(Alias { name, group, is_one_expert });
    };

    let may_be_linear = tensor.shape.len() == 2 && anatomy.kind_of(tensor) != TensorKind::Embedding;
    let module = module_of(tensor).filter(|_| may_be_linear);
    let experts = experts_of(tensor);
    if let Some(module) = module {
        add_with_loaded_name(module.into(), experts.is_some());
    }
    if let Some(experts) = experts {
        add_with_loaded_name(experts.into(), false);
    } else if let Some(module) = module
        && let Some(fusion) = Fusion::of(module)
        && leaf_of(module) == fusion.members[0]
    {
        let name = format!("{}.{}", parent_of(module), fusion.name).into();
        aliases.push(Alias { name, group, is_one_expert: false });
    }
    aliases
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum TargetPattern<'a> {
    /// Everything below a module of this name.
    Tower(&'a str),
    /// A module of this name, anywhere in a numbered layer.
    InLayer(&'a str),
    /// A name whose last parts are these.
    Ending(&'a str),
    Whole(&'a str),
}

impl<'a> TargetPattern<'a> {
    /// The patterns that match a name, from the broadest to the narrowest.
    fn matching(name: &'a str, most_endings: usize) -> impl Iterator<Item = Self> {
        let leaf = leaf_of(name);
        let towers = name.split('.').filter(move |&part| is_tower(part) && part != leaf);
        let is_in_layer = LayerName::of(name).is_some_and(|layer| !layer.rest.is_empty());
        let endings = name.rmatch_indices('.').map(|(dot, _)| Self::Ending(&name[dot + 1..]));
        let endings = endings.chain([Self::Ending(name), Self::Whole(name)]);
        towers
            .map(Self::Tower)
            .chain(is_in_layer.then_some(Self::InLayer(leaf)))
            .chain(endings.take(most_endings))
    }

    fn regex(self) -> String {
        let (start, name) = match self {
            Self::Tower(name) => return format!(r"(.*\.)?{}\..*", regress::escape(name)),
            Self::InLayer(name) => (r"(.*\.)?\d+\.(.*\.)?", name),
            Self::Ending(name) => (r"(.*\.)?", name),
            Self::Whole(name) => ("", name),
        };
        let each_expert = if leaf_of(name) == "experts" { r"(\..*)?" } else { "" };
        format!("{start}{}{each_expert}$", regress::escape(name))
    }
}

fn regexes(patterns: &BTreeSet<TargetPattern>) -> Vec<String> {
    let mut regexes: Vec<_> = patterns.iter().map(|pattern| pattern.regex()).collect();
    regexes.sort();
    regexes
}
