//! Updates the special token ids in a merged model's configs to match its tokenizer. transformers'
//! `Trainer` does that in memory, but PEFT does not save the result, and `generate` stops only at
//! the ids in the configs.

use std::path::Path;
use std::slice;

use serde::Deserialize;

use crate::container::checkpoint::json::{self, Json, Object};
use crate::container::checkpoint::{Checkpoint, GENERATION_CONFIG};
use crate::error::{Error, Result};
use crate::io::read_text;
use crate::model::vocabulary::{LARGEST_TOKENIZER, TOKENIZER_JSON};

const ROLES: [&str; 3] = ["bos", "eos", "pad"];

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<AddedTokenJson>,
}

#[derive(Deserialize)]
struct AddedTokenJson {
    id: u64,
    content: String,
}

/// `adapter` is the folder that the tokenizer comes from.
pub fn align(model: &mut Checkpoint, adapter: &Path) -> Result<()> {
    let settings = read(model, "tokenizer_config.json")?;
    let older_settings = read(model, "special_tokens_map.json")?;
    let added = added_tokens(model, &settings)?;
    let mut generation = generation_config(model);
    for role in ROLES {
        let name = format!("{role}_token");
        let Some(token) = settings.get(&name).or(older_settings.get(&name)) else { continue };
        let text = token.as_str().or(token["content"].as_str());
        let found = added.iter().find(|token| Some(&*token.content) == text);
        let Some(&AddedTokenJson { id, ref content }) = found else { continue };
        if let Some(size) = vocabulary_size(model)
            && id >= size
        {
            if role != "eos" {
                continue;
            }
            return Err(Error::input(
                adapter,
                format!(
                    "its tokenizer ends a text with '{content}', which is not among the model's {size} tokens; save the adapter with save_embedding_layers=True"
                ),
            ));
        }
        let key = format!("{role}_token_id");
        for config in configs(&mut model.config, &key) {
            if !ids_in(config).contains(&id.into()) {
                *config = id.into();
            }
        }
        let Some(generation) = &mut generation else { continue };
        let old = generation.get(&key).map_or(&[][..], ids_in);
        if !old.contains(&id.into()) {
            // The new EOS is added to the base model's, so that generation stops at either.
            let new = match role {
                "eos" if !old.is_empty() => Json::Array([&[id.into()], old].concat()),
                _ => id.into(),
            };
            generation.insert(key, new);
            model.overlay.generation_config = Some(generation.clone());
        }
    }
    Ok(())
}

/// Removes the token ids that lie beyond a vocabulary that has shrunk. PyTorch fails on such a
/// padding id.
pub fn drop_lost_ids(model: &mut Checkpoint, base: &Checkpoint) {
    let Some(size) = vocabulary_size(model) else { return };
    if vocabulary_size(base).is_none_or(|base_size| base_size <= size) {
        return;
    }
    let is_lost = |id: &Json| id.as_u64().is_some_and(|id| id >= size);
    let drop_lost = |ids: &mut Json| match ids {
        Json::Array(ids) => ids.retain(|id| !is_lost(id)),
        id if is_lost(id) => *id = Json::Null,
        _ => {}
    };
    let mut generation = generation_config(model);
    for key in ROLES.map(|role| format!("{role}_token_id")) {
        configs(&mut model.config, &key).into_iter().for_each(drop_lost);
        generation.iter_mut().filter_map(|config| config.get_mut(&key)).for_each(drop_lost);
    }
    model.overlay.generation_config = generation;
}

fn vocabulary_size(model: &Checkpoint) -> Option<u64> {
    Some(model.setting::<usize>("vocab_size").ok()?? as u64)
}

/// Returns each value that the key has in config.json: at the top level, in `text_config`, or both.
fn configs<'a>(config: &'a mut Object, key: &str) -> Vec<&'a mut Json> {
    let value_of = |(name, value): (&String, &'a mut Json)| match name.as_str() {
        "text_config" => value.get_mut(key),
        name => (name == key).then_some(value),
    };
    config.iter_mut().filter_map(value_of).collect()
}

/// Returns the token ids in a config's value, which may be one id, a list or null.
fn ids_in(value: &Json) -> &[Json] {
    match value {
        Json::Null => &[],
        Json::Array(ids) => ids,
        id => slice::from_ref(id),
    }
}

/// Reads generation_config.json. None if it is absent or broken; a broken one is reported by the
/// code that needs it.
fn generation_config(model: &Checkpoint) -> Option<Object> {
    let stored = || json::read(&model.side_file(GENERATION_CONFIG)?).ok();
    model.overlay.generation_config.clone().or_else(stored)
}

fn read(model: &Checkpoint, name: &str) -> Result<Object> {
    model.side_file(name).map_or(Ok(Object::default()), |path| json::read(&path))
}

/// Reads the added tokens, which include every special token. A tokenizer lists them in one of
/// three places.
fn added_tokens(model: &Checkpoint, settings: &Object) -> Result<Vec<AddedTokenJson>> {
    let mut tokens = Vec::new();
    if let Some(path) = model.side_file(TOKENIZER_JSON) {
        let tokenizer: TokenizerFile = serde_json::from_str(&read_text(&path, LARGEST_TOKENIZER)?)
            .map_err(|error| {
                Error::input(&path, format!("it is not a valid tokenizer ({error})"))
            })?;
        tokens = tokenizer.added_tokens;
    }
    let decoder = settings.get("added_tokens_decoder").and_then(Json::as_object);
    for (id, token) in decoder.into_iter().flatten() {
        if let (Ok(id), Some(content)) = (id.parse(), token["content"].as_str()) {
            tokens.push(AddedTokenJson { id, content: content.into() });
        }
    }
    for (content, id) in read(model, "added_tokens.json")? {
        tokens.extend(id.as_u64().map(|id| AddedTokenJson { id, content }));
    }
    Ok(tokens)
}
