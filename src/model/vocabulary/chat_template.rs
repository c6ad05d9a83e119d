//! The chat templates of a folder, wherever one or another version of transformers saved them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::folder::{TokenizerFolder, text_of};
use crate::container::checkpoint::json::Json;
use crate::container::gguf::Metadata;
use crate::container::{Container, Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::read_text;
use crate::model::jinja;

const DEFAULT: &str = "default";
const ADDITIONAL: &str = "additional_chat_templates";
const LARGEST: usize = 16 << 20;
/// Published models have up to three.
const MOST_TEMPLATES: usize = 64;

/// A model's usual template, and the tokens that it may refer to.
#[derive(Clone)]
pub struct ChatTemplate {
    pub source: String,
    pub bos_token: String,
    pub eos_token: String,
}

impl ChatTemplate {
    /// Reads the model's chat template, or returns None if it has none.
    pub fn of(model: &Container) -> Result<Option<Self>> {
        match model {
            Container::Gguf(model) => Ok(Self::of_gguf(&model.metadata)),
            Container::Checkpoint(model) if let Some(path) = &model.folder => {
                Self::of_folder(TokenizerFolder::with_overlay(path, &model.overlay)?)
            }
            _ => Ok(None),
        }
    }

    pub fn of_gguf(metadata: &Metadata) -> Option<Self> {
        let get = |key: &str| {
            metadata.get(key).map(|value| value.to_json(usize::MAX)).unwrap_or_default()
        };
        let tokens = get("tokenizer.ggml.tokens");
        let token_at = |key| {
            let text = get(key).as_u64().and_then(|id| tokens[id as usize].as_str());
            text.unwrap_or_default().into()
        };
        Some(Self {
            source: get("tokenizer.chat_template").as_str()?.into(),
            bos_token: token_at("tokenizer.ggml.bos_token_id"),
            eos_token: token_at("tokenizer.ggml.eos_token_id"),
        })
    }

    fn of_folder(mut folder: TokenizerFolder) -> Result<Option<Self>> {
        let Some(source) = read_all(&mut folder)?.remove(DEFAULT) else { return Ok(None) };
        let token = |key: &str| text_of(&folder.settings[key]).unwrap_or_default().into();
        Ok(Some(Self { source, bos_token: token("bos_token"), eos_token: token("eos_token") }))
    }

    /// Those that transformers always sets. `tools` is null for a chat that has none.
    pub fn variables(&self, messages: &[Value], tools: &Value) -> Value {
        json!({
            "messages": messages, "tools": tools, "documents": null, "add_generation_prompt": false,
            "bos_token": self.bos_token, "eos_token": self.eos_token,
        })
    }

    /// Refuses a folder with a template that transformers could not use either.
    pub fn check_all(folder: &Path) -> Result<()> {
        let found = find_all(&mut TokenizerFolder::open(folder)?)?;
        match found.values().find(|template| jinja::is_cut_short(&template.source)) {
            Some(TemplateInFile { file, .. }) => Err(Error::input(
                file,
                "a chat template is cut short; download it again, or mend it",
            )),
            None => Ok(()),
        }
    }
}

/// A template, and the file that it is in.
struct TemplateInFile {
    source: String,
    file: PathBuf,
}

/// Finds the folder's templates, by name. As in transformers, a `.jinja` file wins over a template
/// of the same name in a JSON file.
fn find_all(folder: &mut TokenizerFolder) -> Result<BTreeMap<String, TemplateInFile>> {
    let mut found = BTreeMap::new();
    let of_processor = Json::from(folder.json("chat_template.json")?);
    for (name, settings) in
        [("chat_template.json", &of_processor), ("tokenizer_config.json", &folder.settings)]
    {
        let Some(file) = folder.path_of(name) else { continue };
        let listed = listed_in(&settings["chat_template"]);
        for (name, source) in listed.map_err(|problem| Error::input(&file, problem))? {
            found.insert(
                name.to_string(),
                TemplateInFile { source: source.into(), file: file.clone() },
            );
        }
    }
    if let Some(file) = folder.find("chat_template.jinja")? {
        found.insert(DEFAULT.into(), read(file)?);
    }
    if let Some(additional) = folder.path_of(ADDITIONAL) {
        for entry in additional.read_dir().map_err(Error::read(&additional))? {
            let file_name = entry.map_err(Error::read(&additional))?.file_name();
            let name = file_name.to_str().and_then(|name| name.strip_suffix(".jinja"));
            // macOS leaves a binary `._name` beside each file that it copies to another system.
            if let Some(name) = name.filter(|name| !name.starts_with('.'))
                && let Some(file) = folder.find(Path::new(ADDITIONAL).join(&file_name))?
            {
                found.insert(name.into(), read(file)?);
            }
        }
    }
    Ok(found)
}

/// The templates for a GGUF file. Each has to parse, or llama.cpp would abort.
pub fn read_all(folder: &mut TokenizerFolder) -> Result<BTreeMap<String, String>> {
    let found = find_all(folder)?;
    let count = found.len();
    let mut templates = BTreeMap::new();
    for (name, TemplateInFile { source, file }) in found {
        let refusal = |problem: Problem| Err(Error::input(&file, problem));
        if count > MOST_TEMPLATES {
            return refusal(format!(
                "there are {count} chat templates, and the limit is {MOST_TEMPLATES}"
            ));
        } else if let Err(problem) = jinja::check(&source) {
            let which = if name == DEFAULT { String::new() } else { format!(" '{name}'") };
            return refusal(format!(
                "the chat template{which} {problem}; download it again, or mend it"
            ));
        }
        let key = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        if templates.insert(key.clone(), source).is_some() {
            return refusal(format!("two chat templates would both be called '{key}'; rename one"));
        }
    }
    Ok(templates)
}

/// Reads the value of `chat_template`, which is one text, a mapping of names to texts, or a list of
/// named texts.
fn listed_in(value: &Json) -> Result<Vec<(&str, &str)>, Problem> {
    let listed = match value {
        Json::Null => Some(Vec::new()),
        Json::Array(items) => {
            items.iter().map(|item| item["name"].as_str().zip(item["template"].as_str())).collect()
        }
        Json::Object(by_name) => {
            by_name.iter().map(|(name, text)| Some((name.as_str(), text.as_str()?))).collect()
        }
        text => text.as_str().map(|text| vec![(DEFAULT, text)]),
    };
    listed.ok_or_else(|| "its chat_template is neither a text nor texts with names".into())
}

/// Reads a template file, and normalizes its line ends as Python does.
fn read(file: PathBuf) -> Result<TemplateInFile> {
    let text = read_text(&file, LARGEST)?;
    match explain_non_model(text.as_bytes()) {
        Some(problem) => Err(Error::input(&file, problem)),
        None => Ok(TemplateInFile { source: text.replace("\r\n", "\n").replace('\r', "\n"), file }),
    }
}
