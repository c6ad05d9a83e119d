//! The `general.*` keys, which describe a model to people. They follow gguf-py's `Metadata` class.

mod name;
mod sampling;
mod size;

use std::path::{Path, PathBuf};

use crate::container::checkpoint::{Checkpoint, check_is_inside};
use crate::container::gguf::{GgufTensor, Metadata, Value};
use crate::error::Result;
use crate::io::hub_cache;
use crate::model::Family;
use crate::model::card::{self, Card};
use crate::model::vocabulary::Vocabulary;
use name::{ModelName, title};

const HUB: &str = "https://huggingface.co/";

/// The most base models, and the most datasets, that are listed. Each takes four keys, and the
/// number of keys in a GGUF header is limited.
const MOST_SOURCES: usize = 1000;

/// llama.cpp looks these up in any model with Phi-3 in its name, and fails if one is missing.
const PHI3_TOKENS: [&str; 4] = ["<s>", "</s>", "<unk>", "<|endoftext|>"];

/// Adds the `general.*` keys, and returns the files that were read. The model runs without any of
/// these keys, so a broken file is only a warning.
pub fn add_to(
    metadata: &mut Metadata,
    checkpoint: &Checkpoint,
    family: &Family,
    tensors: &[GgufTensor],
    vocabulary: &Vocabulary,
    warnings: &mut Vec<String>,
) -> Vec<PathBuf> {
    let folder = checkpoint.folder.as_deref().unwrap_or(Path::new(""));
    // A broken link counts as a card too, so that the attempt to read it reports the cause.
    let card_file = checkpoint.folder.as_ref().map(|folder| folder.join(card::FILE));
    let card_file = card_file.filter(|path| path.symlink_metadata().is_ok());
    let sampling_file = checkpoint.side_file(sampling::FILE);
    let sampling = sampling_file.as_deref().map(|path| sampling::read(path, warnings));
    let sampling = or_warn(sampling, warnings);
    let read_card = |path| check_is_inside(folder, path).and_then(|()| Card::read(path));
    let mut card = or_warn(card_file.as_deref().map(read_card), warnings);
    let adapter_card_file = checkpoint.overlay.card();
    if !checkpoint.overlay.is_empty() {
        let adapter_card = or_warn(adapter_card_file.as_deref().map(Card::read), warnings);
        let name = || checkpoint.base_name().to_string_lossy().into_owned();
        let base = hub_cache::repository_of(&checkpoint.path).unwrap_or_else(name);
        card = adapter_card.merged_into(card, base);
    }
    let has_token = |text: &&str| vocabulary.tokens.iter().any(|token| token.text == *text);
    let can_be_phi3 = family.strips_after_special_tokens && PHI3_TOKENS.iter().all(has_token);

    metadata.set("general.type", Value::text("model"));
    for (key, value) in sampling {
        metadata.set(&format!("general.sampling.{key}"), value);
    }
    add_texts(metadata, "general", identity(checkpoint, &card, tensors, can_be_phi3));
    add_texts(metadata, "general", provenance(&card));
    add_sources(metadata, "general.base_model", &card.first(&["base_model", "base_models"]), "");
    add_sources(metadata, "general.dataset", &card.first(&["datasets", "dataset"]), "datasets/");
    for (key, fields) in
        [("tags", ["tags", "pipeline_tag"]), ("languages", ["languages", "language"])]
    {
        let items = fields.map(|field| card.list(field)).concat();
        if !items.is_empty() {
            metadata.set(&format!("general.{key}"), Value::strings(items.iter()));
        }
    }
    card_file.into_iter().chain(adapter_card_file).chain(sampling_file).collect()
}

/// Adds the keys that can be derived from a name, for a model that has no card or config.
pub fn add_name(metadata: &mut Metadata, name: &str, tensors: &[GgufTensor]) {
    metadata.set("general.type", Value::text("model"));
    let name = name_for_llama_cpp(title(name), false);
    add_texts(
        metadata,
        "general",
        vec![("name", name), ("size_label", Some(size::label(tensors)))],
    );
}

/// Returns what was read from a file. If the file is absent it returns the default, and if it is
/// broken it also adds a warning.
fn or_warn<T: Default>(read: Option<Result<T>>, warnings: &mut Vec<String>) -> T {
    match read {
        Some(Ok(content)) => content,
        Some(Err(error)) => {
            warnings.push(format!("{error}; the metadata leaves that file out"));
            T::default()
        }
        None => T::default(),
    }
}

/// Keys with their values. A key whose value is None or empty is not written.
type Texts = Vec<(&'static str, Option<String>)>;

fn add_texts(metadata: &mut Metadata, prefix: &str, texts: Texts) {
    for (key, text) in texts {
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            metadata.set(&format!("{prefix}.{key}"), Value::text(&text));
        }
    }
}

/// Returns the keys that name the model. Each comes from the card, or else from the first of the
/// model's names that has that part.
fn identity(
    checkpoint: &Checkpoint,
    card: &Card,
    tensors: &[GgufTensor],
    can_be_phi3: bool,
) -> Texts {
    let weights = tensors.iter().map(GgufTensor::weights).sum();
    let names: Vec<_> = ids_of(checkpoint).iter().map(|id| ModelName::parse(id, weights)).collect();
    let find = |key, part: fn(&ModelName) -> Option<String>| {
        card.own(key).or_else(|| names.iter().find_map(part))
    };
    let name = find("name", |name| Some(title(&name.model)));
    vec![
        ("name", name.and_then(|name| name_for_llama_cpp(name, can_be_phi3))),
        ("author", card.own("author").or(card.text("model_creator"))),
        ("version", find("version", |name| name.version.clone())),
        ("organization", find("organization", |name| name.owner.as_deref().map(title))),
        ("finetune", find("finetune", |name| name.finetune.clone())),
        ("basename", find("basename", |name| name.base.clone())),
        ("description", card.own("description")),
        ("size_label", find("size_label", |name| name.size.clone()).or(Some(size::label(tensors)))),
    ]
}

/// The names that the model is known by, best first. A config's `_name_or_path` often names the
/// model that was fine-tuned, so a repository's name is used instead if there is one.
fn ids_of(checkpoint: &Checkpoint) -> Vec<String> {
    if !checkpoint.overlay.is_empty() {
        return vec![checkpoint.name().to_string_lossy().into_owned()];
    } else if let Some(repository) = hub_cache::repository_of(&checkpoint.path) {
        return vec![repository];
    }
    let configured = checkpoint.setting::<&str>("_name_or_path").ok().flatten();
    let is_id = |name: &&str| {
        let is_path = name.matches('/').count() > 1
            || name.starts_with(['/', '~'])
            || name.contains(['\\', ':']);
        !is_path && name.ends_with(char::is_alphanumeric)
    };
    let folder = checkpoint.name().to_string_lossy().into_owned();
    configured.filter(is_id).map(String::from).into_iter().chain([folder]).collect()
}

/// If `general.name` contains "phi3" or "phi-3", llama.cpp strips the white space after special
/// tokens, as Phi-3's tokenizer does. So a Phi-3 needs such a name, and no other model may have one.
fn name_for_llama_cpp(name: String, can_be_phi3: bool) -> Option<String> {
    if can_be_phi3 {
        return Some(name.replace("Phi 3", "Phi-3"));
    }
    let lowercase = name.to_lowercase();
    let looks_like_phi3 = lowercase.contains("phi3") || lowercase.contains("phi-3");
    if looks_like_phi3 { None } else { Some(name) }
}

fn provenance(card: &Card) -> Texts {
    vec![
        ("license", Some(card.list("license").join(","))),
        ("license.name", card.text("license_name")),
        ("license.link", card.text("license_link")),
        ("source.url", card.own("url")),
        ("source.doi", card.own("doi")),
        ("source.uuid", card.own("uuid")),
        ("source.repo_url", card.own("repo_url")),
    ]
}

/// Adds the keys that list base models or datasets. `section` is the part of the hub's URL under
/// which those are found.
fn add_sources(metadata: &mut Metadata, prefix: &str, sources: &[String], section: &str) {
    let sources = &sources[..sources.len().min(MOST_SOURCES)];
    if !sources.is_empty() {
        metadata.set(&format!("{prefix}.count"), Value::count(sources.len()));
    }
    for (index, source) in sources.iter().enumerate() {
        add_texts(metadata, &format!("{prefix}.{index}"), describe(source, section));
    }
}

/// Returns the keys for one base model or dataset. `source` is a URL, or a name on the hub.
fn describe(source: &str, section: &str) -> Texts {
    let pages = format!("{HUB}{section}");
    let id =
        source.strip_prefix(&pages).filter(|id| id.matches('/').count() == 1).unwrap_or(source);
    if id.contains("://") {
        return vec![("repo_url", Some(source.into()))];
    }
    let ModelName { model, owner, version, .. } = ModelName::parse(id, 0);
    vec![
        ("name", Some(title(&model))),
        ("version", version),
        ("organization", owner.as_deref().map(title)),
        ("repo_url", owner.map(|owner| format!("{pages}{owner}/{model}"))),
    ]
}
