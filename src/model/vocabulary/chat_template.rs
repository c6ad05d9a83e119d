//! The chat templates of a folder, wherever one or another version of transformers saved them.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::folder::Folder;
use crate::container::Container;
use crate::container::checkpoint::json;
use crate::error::{Error, Result};
use crate::io::read_text;

const DEFAULT: &str = "default";
const ADDITIONAL: &str = "additional_chat_templates";
const LARGEST: usize = 16 << 20;

/// A model's usual template, and the tokens that it may refer to.
pub struct ChatTemplate {
    pub source: String,
    pub start: String,
    pub end: String,
}

impl ChatTemplate {
    pub fn of(model: &Container) -> Result<Option<Self>> {
        let text = |value: &Value| value.as_str().or(value["content"].as_str()).map(String::from);
        let (source, ends) = match model {
            Container::Gguf(model) => {
                let get = |key: &str| {
                    model
                        .metadata
                        .get(&format!("tokenizer.{key}"))
                        .map_or(Value::Null, |it| it.to_json(usize::MAX))
                };
                let tokens = get("ggml.tokens");
                let token =
                    |end| text(&tokens[get(&format!("ggml.{end}_token_id")).as_u64()? as usize]);
                (text(&get("chat_template")), ["bos", "eos"].map(token))
            }
            Container::Checkpoint(model) if let Some(path) = &model.folder => {
                let mut folder = Folder::with_overlay(path, &model.overlay)?;
                (
                    read_all(&mut folder)?.remove(DEFAULT),
                    ["bos_token", "eos_token"].map(|it| text(&folder.settings[it])),
                )
            }
            _ => return Ok(None),
        };
        let [start, end] = ends.map(Option::unwrap_or_default);
        Ok(source.map(|source| Self { source, start, end }))
    }
}

/// By name. Of two with one name the later wins, so a file of its own does, as in transformers.
pub fn read_all(folder: &mut Folder) -> Result<BTreeMap<String, String>> {
    let of_processor = Value::from(folder.json("chat_template.json")?);
    let mut templates: BTreeMap<_, _> =
        [&of_processor, &folder.settings].into_iter().flat_map(listed_in).collect();
    if let Some(path) = folder.find("chat_template.jinja") {
        templates.insert(DEFAULT.into(), read(&path)?);
    }
    if let Some(additional) = folder.path_of(ADDITIONAL) {
        for entry in additional.read_dir().map_err(Error::read(&additional))? {
            let path = entry.map_err(Error::read(&additional))?.path();
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jinja"));
            // macOS leaves a binary `._name` beside each file that it copies to another system.
            if let Some(name) = name.filter(|name| !name.starts_with('.')) {
                templates.insert(name.into(), read(&path)?);
                folder.files.push(path);
            }
        }
    }
    Ok(templates)
}

/// The key holds one text, or a list of named ones.
fn listed_in(settings: &Value) -> impl Iterator<Item = (String, String)> {
    let value = &settings["chat_template"];
    let list = value.as_array().into_iter().flatten();
    let named = list.map(|it| (json::text(&it["name"]), json::text(&it["template"])));
    named
        .chain([(Some(DEFAULT), json::text(value))])
        .filter_map(|(name, text)| Some((name?.into(), text?.into())))
}

/// With line ends as Python reads them.
fn read(path: &Path) -> Result<String> {
    Ok(read_text(path, LARGEST)?.replace("\r\n", "\n"))
}
