//! How a sentence-transformers model pools its tokens' embeddings into one.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::container::checkpoint::json::{self, Json};
use crate::container::checkpoint::{Checkpoint, check_is_inside};
use crate::container::gguf::{Metadata, Value};
use crate::error::{Error, Result};
use crate::io::read_text;

struct Mode {
    /// The value of `pooling_mode`.
    name: &'static str,
    /// The key that older configs set to true instead.
    switch: &'static str,
    /// llama.cpp's `pooling_type`.
    id: u32,
}

const MODES: [Mode; 3] = [
    Mode { name: "mean", switch: "pooling_mode_mean_tokens", id: 1 },
    Mode { name: "cls", switch: "pooling_mode_cls_token", id: 2 },
    Mode { name: "lasttoken", switch: "pooling_mode_lasttoken", id: 3 },
];

/// An entry of modules.json.
#[derive(Deserialize)]
struct ListedModule {
    path: String,
    /// The module's class with its Python package, as in `sentence_transformers.models.Pooling`.
    #[serde(rename = "type")]
    class: String,
}

/// Adds the pooling type to `metadata`, and returns the files that were read.
pub fn add_to(metadata: &mut Metadata, checkpoint: &Checkpoint) -> Result<Vec<PathBuf>> {
    let Some(folder) = &checkpoint.folder else { return Ok(Vec::new()) };
    let list = folder.join("modules.json");
    if list.symlink_metadata().is_err() {
        return Ok(Vec::new());
    }
    check_is_inside(folder, &list)?;
    let modules: Vec<ListedModule> = serde_json::from_str(&read_text(&list, 1 << 20)?)
        .map_err(|error| Error::input(&list, format!("it is not a list of modules: {error}")))?;
    let mut files = vec![list.clone()];
    for ListedModule { path, class } in modules {
        match class.rsplit('.').next().unwrap_or_default() {
            // `Normalize` needs no key, since llama.cpp normalizes embeddings when its caller asks.
            "Transformer" | "Normalize" => {}
            "Pooling" if Path::new(&path).file_name() == Some(path.as_ref()) => {
                let config = list.with_file_name(path).join("config.json");
                check_is_inside(folder, &config)?;
                let key = format!("{}.pooling_type", metadata.architecture());
                metadata.set(&key, Value::u32(pooling_type(&config)?));
                files.push(config);
            }
            other => {
                return Err(Error::input(
                    &list,
                    format!(
                        "requant cannot convert its module '{path}', of the type {other}, to GGUF"
                    ),
                ));
            }
        }
    }
    Ok(files)
}

fn pooling_type(path: &Path) -> Result<u32> {
    let config = json::read(path)?;
    let mut stated = Vec::new();
    for (key, value) in &config {
        if key == "pooling_mode" {
            let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            stated.extend(names.iter().filter_map(Json::as_str));
        } else if key.starts_with("pooling_mode_") && value.as_bool() == Some(true) {
            stated.push(key);
        }
    }
    match MODES.iter().find(|mode| stated == [mode.name] || stated == [mode.switch]) {
        Some(mode) => Ok(mode.id),
        None => {
            let problem = "llama.cpp pools only by the mean, the first token or the last token";
            Err(Error::input(path, problem))
        }
    }
}
