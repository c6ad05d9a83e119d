//! How a model of sentence-transformers makes one embedding of those of its tokens.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::container::checkpoint::{Checkpoint, check_is_inside, json};
use crate::container::gguf::{Metadata, Value};
use crate::error::{Error, Result};
use crate::io::read_text;

/// Each mode by its name, by its older switch, and as llama.cpp's `pooling_type`.
const MODES: [(&str, &str, u32); 3] = [
    ("mean", "pooling_mode_mean_tokens", 1),
    ("cls", "pooling_mode_cls_token", 2),
    ("lasttoken", "pooling_mode_lasttoken", 3),
];

/// An entry of modules.json.
#[derive(Deserialize)]
struct Stage {
    path: String,
    r#type: String,
}

/// Returns the files that it has read.
pub fn add_to(metadata: &mut Metadata, checkpoint: &Checkpoint) -> Result<Vec<PathBuf>> {
    let Some(folder) = &checkpoint.folder else { return Ok(Vec::new()) };
    let list = folder.join("modules.json");
    if list.symlink_metadata().is_err() {
        return Ok(Vec::new());
    }
    check_is_inside(folder, &list)?;
    let stages: Vec<Stage> = serde_json::from_str(&read_text(&list, 1 << 20)?)
        .map_err(|error| Error::input(&list, format!("it is not a list of modules: {error}")))?;
    let mut files = vec![list.clone()];
    for Stage { path, r#type } in stages {
        match r#type.rsplit('.').next().unwrap_or_default() {
            // llama.cpp normalizes on request.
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
    let switches =
        config.iter().filter(|(key, on)| key.starts_with("pooling_mode_") && **on == true);
    let named = config
        .get("pooling_mode")
        .map(|it| it.as_array().map_or(vec![it], |it| it.iter().collect()));
    let named = named.into_iter().flatten().filter_map(json::text);
    let modes: Vec<_> = switches.map(|(key, _)| key.as_str()).chain(named).collect();
    let known = MODES.iter().find(|(name, switch, _)| modes == [*name] || modes == [*switch]);
    let unknown = || {
        Error::input(path, "llama.cpp pools only by one of the mean, the first token and the last")
    };
    known.map(|it| it.2).ok_or_else(unknown)
}
