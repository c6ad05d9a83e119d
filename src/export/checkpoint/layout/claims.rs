//! Patterns that claim exactly the quantized modules, under every name that a loader has for them.
//!
//! A loader also has modules that the file lacks, such as a tied head, and puts other wrappers
//! before the names. So nothing is claimed by its class, and a pattern holds as little as will do.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use crate::container::Problem;
use crate::error::terms::EXCLUDE;
use crate::model::LayerName;
use crate::model::anatomy::{Anatomy, Fusion, Kind, experts_of, is_tower, leaf_of, module_of};
use crate::recipe::checkpoint::Choice;

/// Each is a regular expression that has to match from the start of a name.
pub struct Claims {
    /// For each group of quantized modules.
    pub targets: Vec<BTreeSet<String>>,
    /// The modules that stay float. These win over the targets.
    pub ignored: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Pattern<'a> {
    /// Everything below a module of this name.
    Tower(&'a str),
    /// A module of this name, anywhere in a numbered layer.
    InLayer(&'a str),
    Ending(&'a str),
    Whole(&'a str),
}

/// One of the names that a module goes by.
struct Name<'a> {
    text: Cow<'a, str>,
    /// None if it stays float.
    group: Option<usize>,
    /// An expert is claimed through the module that holds it, and no other group may match it.
    is_expert: bool,
}

/// `groups` has that of each quantized choice.
pub fn claims(
    anatomy: &Anatomy,
    choices: &[Choice],
    groups: &[Option<usize>],
) -> Result<Claims, Problem> {
    let names =
        choices.iter().zip(groups).flat_map(|(choice, &group)| names_of(anatomy, choice, group));
    let names: Vec<_> = names.collect();
    let count = groups.iter().flatten().max().map_or(0, |last| last + 1);
    // In the usual case the broadest patterns will do, and the rest need no memory.
    claim_with(&names, count, 1).or_else(|_| claim_with(&names, count, usize::MAX)).map_err(|name| {
        let pattern = regress::escape(leaf_of(name));
        format!("a loader calls two modules '{name}', and only one would be quantized; {EXCLUDE} '{pattern}' keeps both")
    })
}

fn names_of<'a>(anatomy: &Anatomy, choice: &Choice<'a>, group: Option<usize>) -> Vec<Name<'a>> {
    let tensor = choice.tensor;
    let may_be_linear = tensor.shape.len() == 2 && anatomy.kind_of(tensor) != Kind::Embedding;
    let (module, experts) = (module_of(tensor).filter(|_| may_be_linear), experts_of(tensor));
    let fusion = module.and_then(Fusion::of).filter(|_| experts.is_none());
    let fused = fusion.filter(|(_, it)| module.map(leaf_of) == Some(it.members[0]));
    let is_expert = experts.is_some();
    let own = module
        .map(|it| (Cow::from(it), is_expert))
        .into_iter()
        .chain(experts.map(|it| (it.into(), false)));
    let mut names = Vec::new();
    for (text, is_expert) in own {
        let loaded = Some(anatomy.loaded_name(&text)).filter(|it| *it != text).map(Cow::into_owned);
        names.extend(loaded.map(|it| Name { text: it.into(), group, is_expert }));
        names.push(Name { text, group, is_expert });
    }
    names.extend(fused.map(|(parent, it)| Name {
        text: format!("{parent}.{}", it.name).into(),
        group,
        is_expert,
    }));
    names
}

/// Tries up to `depth` endings of each name. The error is a name that none of them tells apart.
fn claim_with<'a>(names: &'a [Name], groups: usize, depth: usize) -> Result<Claims, &'a str> {
    let patterns = |name: &'a Name| {
        let towers = name.text.split('.').filter(|it| is_tower(it) && *it != leaf_of(&name.text));
        towers.map(Pattern::Tower).chain(Pattern::matching(&name.text, depth))
    };
    // The group of the quantized modules that a pattern matches, or None if there are several.
    let mut owners = HashMap::new();
    for name in names.iter().filter(|it| it.group.is_some()) {
        for pattern in patterns(name) {
            let owner = owners.entry(pattern).or_insert(name.group);
            *owner = owner.filter(|&it| Some(it) == name.group);
        }
    }
    let (mut targets, mut ignored) = (vec![BTreeSet::new(); groups], BTreeSet::new());
    for name in names.iter().filter(|it| !it.is_expert) {
        let is_apt = |pattern: &Pattern| match (name.group, pattern) {
            (Some(_), Pattern::Tower(_)) => false,
            (Some(_), _) => owners[pattern] == name.group,
            (None, Pattern::InLayer(_)) => false,
            (None, _) => !owners.contains_key(pattern),
        };
        let pattern = patterns(name).find(is_apt).ok_or(&*name.text)?;
        name.group.map_or(&mut ignored, |group| &mut targets[group]).insert(pattern);
    }
    let spell = |patterns: BTreeSet<Pattern>| patterns.into_iter().map(Pattern::spell).collect();
    Ok(Claims { targets: targets.into_iter().map(spell).collect(), ignored: spell(ignored) })
}

impl<'a> Pattern<'a> {
    /// The broadest first.
    fn matching(name: &'a str, depth: usize) -> impl Iterator<Item = Self> {
        let is_in_layer = LayerName::of(name).is_some_and(|it| !it.rest.is_empty());
        let endings = name.rmatch_indices('.').map(|(dot, _)| &name[dot + 1..]).chain([name]);
        let in_layer = is_in_layer.then_some(Self::InLayer(leaf_of(name)));
        in_layer.into_iter().chain(endings.map(Self::Ending).chain([Self::Whole(name)]).take(depth))
    }

    fn spell(self) -> String {
        let (start, name) = match self {
            Self::Tower(name) => return format!(r"(.*\.)?{}\..*", regress::escape(name)),
            Self::InLayer(name) => (r"(.*\.)?\d+\.(.*\.)?", name),
            Self::Ending(name) => (r"(.*\.)?", name),
            Self::Whole(name) => ("", name),
        };
        let members = if leaf_of(name) == "experts" { r"(\..*)?" } else { "" };
        format!("{start}{}{members}$", regress::escape(name))
    }
}
