//! The small files in a tokenizer's folder that configure it, such as tokenizer_config.json.

use std::path::{Path, PathBuf};

use super::draft::AddedToken;
use crate::container::checkpoint::json::{self, Json, Object};
use crate::container::checkpoint::setting::look_up;
use crate::container::checkpoint::{CONFIG, Overlay, check_is_inside};
use crate::error::Result;

#[derive(Default)]
pub struct TokenizerFolder {
    /// The folder. None for a tokenizer file that is read without the files beside it.
    path: Option<PathBuf>,
    overlay: Overlay,
    /// tokenizer_config.json and the older special_tokens_map.json.
    pub settings: Json,
    config: Object,
    generation_config: Json,
    added_tokens: Object,
    /// The files that have been read, which count as the job's inputs.
    pub files: Vec<PathBuf>,
}

impl TokenizerFolder {
    pub fn open(path: &Path) -> Result<Self> {
        Self::with_overlay(path, &Overlay::default())
    }

    /// Opens the folder, where a file that a merged adapter brings takes the place of the folder's
    /// own.
    pub fn with_overlay(path: &Path, overlay: &Overlay) -> Result<Self> {
        let mut folder =
            Self { path: Some(path.into()), overlay: overlay.clone(), ..Self::default() };
        let config = folder.json("tokenizer_config.json")?;
        let special_tokens = folder.json("special_tokens_map.json")?;
        // As in transformers, special_tokens_map.json wins unless the config is of the newer kind.
        let (weaker, stronger) = if config.contains_key("added_tokens_decoder") {
            (special_tokens, config)
        } else {
            (config, special_tokens)
        };
        folder.settings = Json::Object(weaker.into_iter().chain(stronger).collect());
        folder.config = folder.json(CONFIG)?;
        // A broken generation_config.json is ignored here. The conversion warns of it when it reads
        // the sampling settings.
        let generation = folder.find("generation_config.json")?;
        let generation = generation.and_then(|path| json::read(&path).ok());
        folder.generation_config = generation.unwrap_or_default().into();
        folder.added_tokens = folder.json("added_tokens.json")?;
        Ok(folder)
    }

    pub fn path_of(&self, name: impl AsRef<Path>) -> Option<PathBuf> {
        self.overlay.locate(self.path.as_deref(), name.as_ref())
    }

    /// Returns the path of a file if it exists, and records it as an input of the job.
    pub fn find(&mut self, name: impl AsRef<Path>) -> Result<Option<PathBuf>> {
        let Some(path) = self.path_of(name) else { return Ok(None) };
        self.check_link(&path)?;
        self.files.push(path.clone());
        Ok(Some(path))
    }

    /// Refuses a file that is a link to somewhere outside the folder. An adapter's files were
    /// checked when it was merged.
    pub fn check_link(&self, path: &Path) -> Result<()> {
        match &self.path {
            Some(folder) if !self.overlay.has_file(path) => check_is_inside(folder, path),
            _ => Ok(()),
        }
    }

    /// Reads a JSON object from a file of the folder. It is empty if there is no such file.
    pub fn json(&mut self, name: &str) -> Result<Object> {
        self.find(name)?.map_or(Ok(Object::default()), |path| json::read(&path))
    }

    /// A key of config.json, or of the `text_config` in that of a multimodal model.
    pub fn config(&self, key: &str) -> &Json {
        look_up(&self.config, key).unwrap_or(&Json::Null)
    }

    /// The tokens at which transformers' `generate` stops.
    pub fn stop_ids(&self) -> &Json {
        or_else(&self.generation_config["eos_token_id"], self.config("eos_token_id"))
    }

    /// The tokens that transformers' `generate` never chooses.
    pub fn suppressed_ids(&self) -> &Json {
        &self.generation_config["suppress_tokens"]
    }

    /// Whether the model embeds or scores a text, and so is not run to continue one.
    pub fn is_of_embedder(&self) -> bool {
        let class = self.config("architectures")[0].as_str().unwrap_or_default();
        let has_no_head = class.ends_with("Model") && !class.ends_with("LMHeadModel");
        has_no_head || class.ends_with("Classification") || self.path_of("modules.json").is_some()
    }

    /// The tokenizer's class in transformers, such as `LlamaTokenizer`.
    pub fn tokenizer_class(&self) -> Option<&str> {
        let class = or_else(&self.settings["tokenizer_class"], self.config("tokenizer_class"));
        class.as_str().map(|name| name.trim_end_matches("Fast"))
    }

    /// Whether transformers would load the tokenizer as this `class`, which is the usual one of this
    /// `model_type`.
    pub fn has_class(&self, class: &str, model_type: &str) -> bool {
        match self.tokenizer_class() {
            Some(stated) => stated == class,
            None => self.config("model_type").as_str() == Some(model_type),
        }
    }

    /// The added tokens of added_tokens.json, and then those of the newer `added_tokens_decoder`.
    pub fn added_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let older = self.added_tokens.iter().filter_map(|(content, id)| {
            Some(AddedToken { id: id.as_u64()? as usize, content: content.clone(), special: false })
        });
        let decoder = self.settings["added_tokens_decoder"].as_object().into_iter().flatten();
        older.chain(decoder.filter_map(|(id, token)| {
            let content = text_of(token)?.into();
            let special = token["special"] == true;
            Some(AddedToken { id: id.parse().ok()?, content, special })
        }))
    }
}

/// Returns a token's text. The settings give a token either as a string, or as an object with
/// flags.
pub fn text_of(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn or_else<'a>(value: &'a Json, other: &'a Json) -> &'a Json {
    if value.is_null() { other } else { value }
}
