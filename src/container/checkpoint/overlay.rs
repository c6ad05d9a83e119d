//! The files that a trainer saves beside a LoRA adapter, such as a tokenizer with new tokens. Once the
//! adapter is merged, they take the place of the base model's.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::folder::{absolute, is_present, name_of, names_in, repository_name};
use super::json::{self, Object};
use super::links::check_is_inside;
use super::model_files::TEMPLATE_FOLDER;
use super::weight_files::ADAPTER_WEIGHTS;
use crate::error::Result;
use crate::io::read_text_start;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
const CARD: &str = "README.md";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

// Only the files below are taken. A trainer's folder also holds logs, data and optimizer states.
const VOCABULARIES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
];
const TOKENIZER_SETTINGS: [&str; 3] =
    [TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"];
const TEMPLATES: [&str; 3] = ["chat_template.jinja", PROCESSOR_TEMPLATE, TEMPLATE_FOLDER];
const OTHER_SETTINGS: [&str; 4] = [
    GENERATION_CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

/// Empty for a model into which nothing has been merged.
#[derive(Clone, Default)]
pub struct Overlay {
    /// The files and folders that are no longer the base model's, by name.
    replaced: BTreeMap<&'static str, Replacement>,
    adapters: Vec<MergedAdapter>,
    /// A hash of the adapters' weights, which may change too few rows for a sample to show.
    pub fingerprint: Option<u64>,
    /// The `generation_config.json` for a new checkpoint, if the merge has changed it.
    pub generation_config: Option<Object>,
}

#[derive(Clone)]
enum Replacement {
    /// By the file of the same name in this folder.
    From(PathBuf),
    /// By nothing.
    Dropped,
}

#[derive(Clone)]
struct MergedAdapter {
    name: OsString,
    /// Where the trainer has saved its side files.
    folder: PathBuf,
}

/// A file of an adapter that a new checkpoint gets.
pub struct OverlaidFile<'a> {
    pub folder: &'a Path,
    pub name: PathBuf,
}

impl Overlay {
    /// Takes the files that were saved with an adapter, and tells whether a tokenizer is among them.
    /// `base` is the base model's folder.
    pub(super) fn add(&mut self, adapter: &Path, base: Option<&Path>) -> Result<bool> {
        let saved = saved_folder(adapter);
        let has = |name: &&str| is_present(&saved.join(name));
        let is_in_base = base.is_some_and(|base| is_same(base, adapter));

        let mut dropped = superseded_by(&saved)?;
        if !is_in_base {
            // The base model's card describes another model.
            dropped.push(CARD);
        }
        for name in dropped {
            self.replaced.insert(name, Replacement::Dropped);
        }
        let known = [&VOCABULARIES[..], &TOKENIZER_SETTINGS, &TEMPLATES, &OTHER_SETTINGS].concat();
        for name in known.into_iter().filter(has) {
            self.replaced.insert(name, Replacement::From(saved.clone()));
        }
        if has(&GENERATION_CONFIG) {
            self.generation_config = None;
        }
        let name = if is_in_base { "lora".into() } else { adapter_name(adapter) };
        self.adapters.push(MergedAdapter { name, folder: saved.clone() });

        for OverlaidFile { folder, name } in self.files()? {
            check_is_inside(folder, &folder.join(name))?;
        }
        check_is_inside(&saved, &saved.join(CARD))?;
        Ok(VOCABULARIES.iter().any(has) || TOKENIZER_SETTINGS.iter().any(has))
    }

    pub fn is_empty(&self) -> bool {
        self.adapters.is_empty()
    }

    /// Where a side file now is, if there is one. `base` is the base model's folder.
    pub fn locate(&self, base: Option<&Path>, name: &Path) -> Option<PathBuf> {
        let folder = match self.replacement_of(name) {
            Some(Replacement::From(folder)) => folder,
            Some(Replacement::Dropped) => return None,
            None => base?,
        };
        Some(folder.join(name)).filter(|path| is_present(path))
    }

    /// None if the file is still the base model's.
    fn replacement_of(&self, name: &Path) -> Option<&Replacement> {
        self.replaced.get(name.iter().next()?.to_str()?)
    }

    /// The name of each file or folder that comes from an adapter, and the folder that holds it.
    fn taken(&self) -> impl Iterator<Item = OverlaidFile<'_>> {
        self.replaced.iter().filter_map(|(name, replacement)| match replacement {
            Replacement::From(folder) => Some(OverlaidFile { folder, name: name.into() }),
            Replacement::Dropped => None,
        })
    }

    /// Whether `path` is a file that it has taken from an adapter.
    pub fn has_file(&self, path: &Path) -> bool {
        self.taken().any(|OverlaidFile { folder, name }| path.starts_with(folder.join(name)))
    }

    /// The files that it has taken. From a folder, those are the chat templates.
    pub fn files(&self) -> Result<Vec<OverlaidFile<'_>>> {
        let mut files = Vec::new();
        for OverlaidFile { folder, name } in self.taken() {
            let path = folder.join(&name);
            if !path.is_dir() {
                files.push(OverlaidFile { folder, name });
                continue;
            }
            for inner in names_in(&path)? {
                if Path::new(&inner).extension() == Some("jinja".as_ref()) {
                    files.push(OverlaidFile { folder, name: name.join(inner) });
                }
            }
        }
        Ok(files)
    }

    /// The model card of the last adapter that has one.
    pub fn card(&self) -> Option<PathBuf> {
        let mut cards = self.adapters.iter().map(|adapter| adapter.folder.join(CARD));
        cards.rfind(|path| path.exists())
    }

    /// Whether a new checkpoint gets this file from the merge, and not by a copy.
    pub fn rewrites(&self, name: &Path) -> bool {
        self.generation_config.is_some() && name == Path::new(GENERATION_CONFIG)
    }

    /// Whether this entry of the base model's folder has been replaced, or is a merged adapter.
    pub(super) fn hides(&self, base: &Path, name: &Path) -> bool {
        self.replacement_of(name).is_some()
            || self.rewrites(name)
            || self.adapters.iter().any(|adapter| is_same(&adapter.folder, &base.join(name)))
    }

    /// `<base>-<adapter>`, or just the adapter's name if that starts with the base's.
    pub(super) fn name_after(&self, base: OsString) -> OsString {
        let lower = |name: &OsStr| name.to_string_lossy().to_lowercase();
        let mut name = base;
        for adapter in &self.adapters {
            if lower(&adapter.name).starts_with(&format!("{}-", lower(&name))) {
                name = adapter.name.clone();
            } else {
                name.push("-");
                name.push(&adapter.name);
            }
            // An output's name drops a precision at its end, which could leave just the base's name.
            if ["f16", "f32"].iter().any(|precision| lower(&name).ends_with(precision)) {
                name.push("-lora");
            }
        }
        name
    }
}

/// The base model's files that must go, given those in `saved`. A tokenizer or a chat template is
/// replaced as a whole, since a loader could prefer a file that was left to the new one.
fn superseded_by(saved: &Path) -> Result<Vec<&'static str>> {
    let has = |name: &&str| is_present(&saved.join(name));
    let mut names = vec![ADAPTER_CONFIG];
    names.extend(ADAPTER_WEIGHTS);
    if VOCABULARIES.iter().any(has) {
        names.extend(VOCABULARIES);
        if has(&TOKENIZER_CONFIG) {
            names.extend(TOKENIZER_SETTINGS);
        }
    }
    if TEMPLATES.iter().any(has) {
        names.extend(TEMPLATES);
    } else if has(&TOKENIZER_CONFIG) && has_template(&saved.join(TOKENIZER_CONFIG))? {
        // A processor does not read the tokenizer's config, and so keeps its own template.
        names.extend(TEMPLATES.iter().filter(|&&name| name != PROCESSOR_TEMPLATE));
    }
    Ok(names)
}

/// In the Hugging Face cache that is `<repository>`, or `<repository>-<subfolder>`.
fn adapter_name(adapter: &Path) -> OsString {
    let mut name = name_of(adapter);
    let path = absolute(adapter);
    let own = path.file_name().unwrap_or_default();
    let is_snapshot = path.parent().is_some_and(|parent| parent.ends_with("snapshots"));
    let is_in_cache = path.iter().any(|part| repository_name(part).is_some());
    if is_in_cache && !is_snapshot && own != name {
        name.push("-");
        name.push(own);
    }
    name
}

/// PEFT puts an adapter that is not called `default` in a subfolder. Its card, and the tokenizer
/// that a trainer adds, are then in the folder above.
fn saved_folder(adapter: &Path) -> PathBuf {
    let is_bare = [CARD, TOKENIZER_CONFIG].iter().all(|name| !adapter.join(name).exists());
    let parent = absolute(adapter).with_file_name("");
    let card =
        read_text_start(&parent.join(CARD), 4096).map(|start| start.text).unwrap_or_default();
    let is_peft_card = card.lines().any(|line| line == "library_name: peft");
    if is_bare && is_peft_card { parent } else { adapter.into() }
}

fn has_template(tokenizer_config: &Path) -> Result<bool> {
    let config = json::read(tokenizer_config)?;
    Ok(config.get("chat_template").is_some_and(|template| !template.is_null()))
}

fn is_same(first: &Path, second: &Path) -> bool {
    same_file::is_same_file(first, second).unwrap_or(false)
}
