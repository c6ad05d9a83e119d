//! The model card: the YAML between the two `---` lines that open a README.

use std::collections::HashMap;
use std::path::Path;

use yaml_rust2::parser::Parser;
use yaml_rust2::{Event, Yaml, YamlLoader};

use crate::container::{Problem, explain_lfs_pointer};
use crate::error::{Error, Result};
use crate::io::names::{looks_like_absolute_path, without_folders};
use crate::io::paths_in_text::without_paths;
use crate::io::{TextStart, read_text_start};

pub const FILE: &str = "README.md";

/// The size limit of a card. Those that list benchmark results reach a few hundred kilobytes.
const LONGEST: usize = 4 << 20;
/// The size limit of a parsed card in memory, with every YAML alias expanded.
const LARGEST: usize = 32 << 20;
const DEEPEST: usize = 32;

#[derive(Default)]
pub struct Card(Option<Yaml>);

impl Card {
    pub fn read(path: &Path) -> Result<Self> {
        let TextStart { text, replaced, .. } = read_text_start(path, LONGEST)?;
        if replaced > 0 {
            return Err(Error::input(path, "it has bytes that are not UTF-8; save it as UTF-8"));
        }
        if let Some(problem) = explain_lfs_pointer(text.as_bytes()) {
            return Err(Error::input(path, problem));
        }
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        parse(&text).map(Self).map_err(|problem| Error::input(path, problem))
    }

    pub fn text(&self, key: &str) -> Option<String> {
        scalar(&self.0.as_ref()?[key])
    }

    /// Reads one of the keys that llama.cpp defines for cards. It may also be spelt `model_<key>`.
    pub fn own(&self, key: &str) -> Option<String> {
        self.text(key).or_else(|| self.text(&format!("model_{key}")))
    }

    /// Reads a list of texts. A single value counts as a list of one.
    pub fn list(&self, key: &str) -> Vec<String> {
        match self.0.as_ref().map(|card| &card[key]) {
            Some(Yaml::Array(items)) => items.iter().filter_map(scalar).collect(),
            _ => self.text(key).into_iter().collect(),
        }
    }

    /// Turns an adapter's card into the card of the merged model, which inherits the licence and
    /// the languages of `base`. PEFT names the base model by the local path that it was trained
    /// from, so `base_id` replaces that path, and the tag that repeats the path is dropped.
    pub fn merged_into(self, base: Self, base_id: String) -> Self {
        let key = |name: &str| Yaml::String(name.into());
        let tags = self.list("tags").into_iter().filter(|tag| !tag.starts_with("base_model:"));
        let tags = Yaml::Array(tags.map(Yaml::String).collect());
        let mut fields = self.0.and_then(Yaml::into_hash).unwrap_or_default();
        let inherited = base.0.and_then(Yaml::into_hash).unwrap_or_default();
        for group in [&["license", "license_name", "license_link"][..], &["language", "languages"]]
        {
            let keys = Vec::from_iter(group.iter().copied().map(key));
            if !keys.iter().any(|key| fields.contains_key(key)) {
                fields.extend(inherited.clone().into_iter().filter(|(key, _)| keys.contains(key)));
            }
        }
        // TRL sets `model_name` to the name of its output folder, which says nothing about the
        // model.
        fields.remove(&key("model_name"));
        fields.insert(key("tags"), tags);
        fields.insert(key("base_model"), Yaml::String(base_id));
        Self(Some(Yaml::Hash(fields)))
    }

    /// Returns the list under the first of these `keys` that has one.
    pub fn first(&self, keys: &[&str]) -> Vec<String> {
        keys.iter().map(|key| self.list(key)).find(|list| !list.is_empty()).unwrap_or_default()
    }
}

/// A scalar as text, without any local path. In YAML 1.2 the language `no` is text, and not false.
fn scalar(value: &Yaml) -> Option<String> {
    match value {
        Yaml::String(path) if looks_like_absolute_path(path) => Some(without_folders(path).into()),
        Yaml::String(text) => without_paths(text).or_else(|| Some(text.clone())),
        Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        _ => None,
    }
}

fn parse(readme: &str) -> Result<Option<Yaml>, Problem> {
    // As huggingface_hub does, it skips any white space before the first fence.
    let lines: Vec<_> = readme.trim_start().lines().collect();
    let is_fence = |line: &&str| line.trim_end() == "---";
    if !lines.first().is_some_and(is_fence) {
        return Ok(None);
    }
    let len = lines[1..].iter().position(is_fence);
    let len =
        len.ok_or_else(|| format!("its front matter does not end within {} MiB", LONGEST >> 20))?;
    // The opening `---` is included, so that errors have the README's line numbers. Tabs become
    // spaces, since published cards indent with them although YAML forbids it.
    let yaml = lines[..=len].join("\n").replace('\t', "  ") + "\n";
    check_size(&yaml)?;
    match YamlLoader::load_from_str(&yaml).map_err(not_yaml)?.into_iter().next() {
        Some(card @ Yaml::Hash(_)) => Ok(Some(card)),
        None | Some(Yaml::Null | Yaml::BadValue) => Ok(None),
        Some(_) => Err("its front matter is not a mapping of keys to values".into()),
    }
}

fn not_yaml(error: yaml_rust2::ScanError) -> Problem {
    format!("its front matter is not YAML: {error}")
}

/// A YAML node whose end has not been reached yet.
struct OpenNode {
    /// The id of the node's anchor, or 0 if it has none.
    anchor: usize,
    /// The total size of everything before this node.
    start: usize,
}

/// Refuses YAML that would be too deep or too large once loaded. The loader recurses, and copies a
/// node for its anchor and for each alias, so a few lines could exhaust the stack or the memory.
fn check_size(yaml: &str) -> Result<(), Problem> {
    let mut parser = Parser::new_from_str(yaml);
    let mut total = 0;
    let mut open = Vec::new();
    let mut anchored = HashMap::new();
    while total <= LARGEST && open.len() <= DEEPEST {
        let (event, _) = parser.next_token().map_err(not_yaml)?;
        let start = total;
        total += size_of::<Yaml>();
        let mut finished = None;
        match event {
            Event::StreamEnd => return Ok(()),
            Event::Alias(anchor) => total += anchored.get(&anchor).unwrap_or(&0),
            Event::Scalar(text, _, anchor, _) => {
                total += text.len();
                finished = Some(OpenNode { anchor, start });
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push(OpenNode { anchor, start });
            }
            Event::SequenceEnd | Event::MappingEnd => finished = open.pop(),
            _ => {}
        }
        if let Some(OpenNode { anchor: anchor @ 1.., start }) = finished {
            anchored.insert(anchor, total - start);
            total += total - start;
        }
    }
    Err("its front matter is too large or too deeply nested".into())
}
