//! The files that a trainer saves beside an adapter, which take the place of the base model's.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::setting::Object;
use super::side_files::{SideFiles, names_in};
use super::{Checkpoint, absolute, check_is_inside, json, name_of};
use crate::error::Result;
use crate::io::read_text_start;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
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
const TEMPLATES: [&str; 3] =
    ["chat_template.jinja", PROCESSOR_TEMPLATE, "additional_chat_templates"];
const OTHER_SETTINGS: [&str; 4] = [
    GENERATION_CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

/// Empty for a model into which nothing has been merged.
#[derive(Clone, Default)]
pub struct Overlay {
    /// The folder that each file now comes from. None where the base model's is only dropped.
    folders: BTreeMap<&'static str, Option<PathBuf>>,
    /// The names of the adapters.
    names: Vec<OsString>,
    /// The folders that they were saved to.
    adapters: Vec<PathBuf>,
    /// A hash of the adapters' weights. They may change too few rows for a sample to tell.
    pub fingerprint: Option<u64>,
    /// What a new checkpoint gets, if that differs from the file.
    pub generation_config: Option<Object>,
}

/// A file of an adapter that a new checkpoint gets.
pub struct OverlaidFile<'a> {
    pub folder: &'a Path,
    pub name: PathBuf,
}

impl Checkpoint {
    /// The path of one of the small files beside the weights, if the model has it.
    pub fn side_file(&self, name: impl AsRef<Path>) -> Option<PathBuf> {
        self.overlay.locate(self.folder.as_deref(), name.as_ref())
    }

    /// Gives the model the adapter's name and the files that were saved with it. Tells whether a
    /// tokenizer is among them.
    pub fn overlay_with(&mut self, adapter: &Path) -> Result<bool> {
        let saved = &saved_folder(adapter);
        let has = |name: &&str| saved.join(name).symlink_metadata().is_ok();
        let has_vocabulary = VOCABULARIES.iter().any(has);
        let is_own_folder = self.folder.as_ref().is_some_and(|it| is_same(it, adapter));

        // A tokenizer or a template goes as a whole: a file that was left could win over the new.
        let mut dropped = vec![ADAPTER_CONFIG, ADAPTER_WEIGHTS];
        if has_vocabulary {
            dropped.extend(VOCABULARIES);
        }
        if has_vocabulary && has(&TOKENIZER_CONFIG) {
            dropped.extend(TOKENIZER_SETTINGS);
        }
        if TEMPLATES.iter().any(has) {
            dropped.extend(TEMPLATES);
        } else if has(&TOKENIZER_CONFIG) && has_template(&saved.join(TOKENIZER_CONFIG))? {
            // A processor does not read the tokenizer's config, and so keeps its own template.
            dropped.extend(TEMPLATES.iter().filter(|&&name| name != PROCESSOR_TEMPLATE));
        }
        if !is_own_folder {
            dropped.push(CARD);
        }
        let overlay = &mut self.overlay;
        overlay.folders.extend(dropped.into_iter().map(|name| (name, None)));
        let known = [&VOCABULARIES[..], &TOKENIZER_SETTINGS, &TEMPLATES, &OTHER_SETTINGS].concat();
        for name in known.into_iter().filter(has) {
            overlay.folders.insert(name, Some(saved.clone()));
        }
        if has(&GENERATION_CONFIG) {
            overlay.generation_config = None;
        }
        overlay.names.push(if is_own_folder { "lora".into() } else { adapter_name(adapter) });
        overlay.adapters.push(saved.clone());

        let card = OverlaidFile { folder: saved, name: CARD.into() };
        for OverlaidFile { folder, name } in self.overlay.files()?.into_iter().chain([card]) {
            check_is_inside(folder, &folder.join(name))?;
        }
        Ok(has_vocabulary || TOKENIZER_SETTINGS.iter().any(has))
    }
}

impl Overlay {
    pub fn is_empty(&self) -> bool {
        self.adapters.is_empty()
    }

    /// `base` is the base model's folder. A broken link counts, so that reading it gives the cause.
    pub fn locate(&self, base: Option<&Path>, name: &Path) -> Option<PathBuf> {
        let folder = self.folder_of(name).map_or(base, Option::as_deref)?;
        Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())
    }

    /// None if the file is still the base model's.
    fn folder_of(&self, name: &Path) -> Option<&Option<PathBuf>> {
        self.folders.get(name.iter().next()?.to_str()?)
    }

    /// Whether `path` is one that it has taken from an adapter.
    pub fn has_file(&self, path: &Path) -> bool {
        let holds = |(name, folder): (&&str, &Option<PathBuf>)| {
            folder.as_ref().is_some_and(|folder| path.starts_with(folder.join(name)))
        };
        self.folders.iter().any(holds)
    }

    /// That of the last adapter that has one.
    pub fn card(&self) -> Option<PathBuf> {
        self.adapters.iter().rev().map(|folder| folder.join(CARD)).find(|path| path.exists())
    }

    pub fn files(&self) -> Result<Vec<OverlaidFile<'_>>> {
        let mut files = Vec::new();
        for (name, folder) in &self.folders {
            let Some(folder) = folder else { continue };
            let name = Path::new(name);
            if folder.join(name).is_dir() {
                let inner = names_in(&folder.join(name))?.into_iter().map(|it| name.join(it));
                let templates = inner.filter(|it| it.extension() == Some("jinja".as_ref()));
                files.extend(templates.map(|name| OverlaidFile { folder, name }));
            } else {
                files.push(OverlaidFile { folder, name: name.into() });
            }
        }
        Ok(files)
    }

    /// Whether a new checkpoint gets this file from the merge, and not by a copy.
    pub fn rewrites(&self, name: &Path) -> bool {
        self.generation_config.is_some() && name == Path::new(GENERATION_CONFIG)
    }

    /// Takes what has been replaced out of the base model's files. Its card describes another model.
    pub fn remove_from(&self, files: &mut SideFiles, base: &Path) {
        let is_adapter = |name: &Path| self.adapters.iter().any(|it| is_same(it, &base.join(name)));
        let stays = |name: &PathBuf| {
            self.folder_of(name).is_none() && !self.rewrites(name) && !is_adapter(name)
        };
        files.copied.retain(stays);
        files.left_out.retain(stays);
    }

    /// `<base>-<adapter>`, or just the adapter's name if that starts with the base's.
    pub fn name_after(&self, base: OsString) -> OsString {
        let lower = |name: &OsStr| name.to_string_lossy().to_lowercase();
        let mut name = base;
        for adapter in &self.names {
            if lower(adapter).starts_with(&format!("{}-", lower(&name))) {
                name = adapter.clone();
            } else {
                name.push("-");
                name.push(adapter);
            }
            // An output's name drops a precision at the end, which could leave the base's name.
            if ["f16", "f32"].iter().any(|precision| lower(&name).ends_with(precision)) {
                name.push("-lora");
            }
        }
        name
    }
}

/// In the Hugging Face cache it is the repository's, and then that of any folder in it.
fn adapter_name(adapter: &Path) -> OsString {
    let mut name = name_of(adapter);
    let path = absolute(adapter);
    let own = path.file_name().unwrap_or_default();
    let is_snapshot = path.parent().is_some_and(|parent| parent.ends_with("snapshots"));
    let is_in_cache = path.iter().any(|part| part.as_encoded_bytes().starts_with(b"models--"));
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
    let card = read_text_start(&parent.join(CARD), 4096).map(|(text, _)| text).unwrap_or_default();
    let is_peft_card = card.lines().any(|line| line == "library_name: peft");
    if is_bare && is_peft_card { parent } else { adapter.into() }
}

fn has_template(tokenizer_config: &Path) -> Result<bool> {
    Ok(json::read(tokenizer_config)?.get("chat_template").is_some_and(|it| !it.is_null()))
}

fn is_same(a: &Path, b: &Path) -> bool {
    same_file::is_same_file(a, b).unwrap_or(false)
}
