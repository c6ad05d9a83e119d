//! The index of a sharded checkpoint, such as `model.safetensors.index.json`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use super::json::{self, Json};
use crate::error::{Error, Result};

pub struct Index {
    /// Each is a bare file name, and so cannot lead out of the folder.
    pub shards: BTreeSet<OsString>,
    pub tensors: Vec<String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        let document = json::read(path)?;
        let weight_map = document.get("weight_map").and_then(Json::as_object);
        let Some(weight_map) = weight_map.filter(|map| !map.is_empty()) else {
            return Err(Error::input(path, "it has no weight_map"));
        };
        let is_file_name = |name: &&str| Path::new(name).file_name() == Some(name.as_ref());
        let mut shards = BTreeSet::new();
        for shard in weight_map.values() {
            let Some(name) = shard.as_str().filter(is_file_name) else {
                let problem = format!("it names {shard}, which is not a file in its folder");
                return Err(Error::input(path, problem));
            };
            shards.insert(name.into());
        }
        Ok(Self { shards, tensors: weight_map.keys().cloned().collect() })
    }
}
