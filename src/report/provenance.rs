//! What a model says of its own origin, which a quantized copy has to pass on.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::container::Container;
use crate::container::checkpoint::{check_is_inside, is_terms_of_use};
use crate::container::gguf::Metadata;
use crate::error::Result;
use crate::io::hub_cache;
use crate::model::card::{self, Card};

/// More than any model has.
const MOST_LANGUAGES: usize = 10_000;

/// The fields of a model card on the Hugging Face hub. All come from the model, so escape them before
/// you display them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Provenance {
    /// `owner/name`, if the model lies in the Hugging Face cache.
    pub repository: Option<String>,
    /// `license`: the hub's identifiers, such as `apache-2.0`.
    pub licenses: Vec<String>,
    /// `license_name`, for the licence `other`.
    pub license_name: Option<String>,
    /// `license_link`
    pub license_link: Option<String>,
    /// `language`
    pub languages: Vec<String>,
    /// The files of its folder that hold its terms of use, such as `LICENSE` and `NOTICE`.
    pub terms: Vec<PathBuf>,
}

pub fn provenance(model: &Container) -> Result<Provenance> {
    let stated = match model {
        Container::Gguf(file) => of_metadata(&file.metadata),
        Container::Checkpoint(checkpoint) => match &checkpoint.folder {
            Some(folder) if folder.join(card::FILE).exists() => {
                let path = folder.join(card::FILE);
                check_is_inside(folder, &path)?;
                of_card(&Card::read(&path)?)
            }
            _ => Provenance::default(),
        },
        Container::Ggml(_) | Container::Onnx(_) => Provenance::default(),
    };
    let terms = match model {
        Container::Checkpoint(checkpoint) => checkpoint.folder.as_deref().map(terms_in),
        _ => None,
    };
    let repository = hub_cache::repository_of(model.path());
    Ok(Provenance { repository, terms: terms.unwrap_or_default(), ..stated })
}

fn terms_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| is_terms_of_use(&entry.file_name().to_string_lossy()));
    let paths = named.map(|entry| entry.path());
    paths.filter(|path| path.is_file() && check_is_inside(folder, path).is_ok()).collect()
}

fn of_card(card: &Card) -> Provenance {
    Provenance {
        repository: None,
        terms: Vec::new(),
        licenses: card.list("license"),
        license_name: card.text("license_name"),
        license_link: card.text("license_link"),
        languages: card.first(&["language", "languages"]),
    }
}

fn of_metadata(metadata: &Metadata) -> Provenance {
    let value = |key| Some(metadata.get(key)?.to_json(MOST_LANGUAGES));
    let text = |key| Some(value(key)?.as_str()?.to_owned());
    let licenses = text("general.license").unwrap_or_default();
    let languages = value("general.languages").unwrap_or_default();
    let languages = languages.as_array().into_iter().flatten().filter_map(Value::as_str);
    Provenance {
        repository: None,
        terms: Vec::new(),
        licenses: licenses.split_terminator(',').map(Into::into).collect(),
        license_name: text("general.license.name"),
        license_link: text("general.license.link"),
        languages: languages.map(Into::into).collect(),
    }
}
