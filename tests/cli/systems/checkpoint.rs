//! The smallest checkpoint, for tests of how a folder is written.

use std::fs;

use serde_json::json;

use crate::support::scratch::Scratch;

pub const JOB: &str = "in out W8A16 --backend cpu --threads 1";

/// A scratch folder with a checkpoint `in`, which has one weight, and a side file in a folder.
pub fn folder_with_checkpoint() -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir_all(scratch.path("in/more_tokenizer")).unwrap();
    let data: Vec<u8> = (0..=255_u8).flat_map(|value| f32::from(value).to_le_bytes()).collect();
    let entry = json!({ "dtype": "F32", "shape": [2, 128], "data_offsets": [0, data.len()] });
    let header = json!({ "layers.0.q_proj.weight": entry }).to_string().into_bytes();
    let header_len = (header.len() as u64).to_le_bytes().to_vec();
    scratch.write("in/model.safetensors", [header_len, header, data].concat());
    scratch.write("in/more_tokenizer/vocab.txt", "notes");
    scratch
}

/// What the manifest in `out` lists.
pub fn listed_files(scratch: &Scratch) -> serde_json::Value {
    let manifest: serde_json::Value =
        serde_json::from_slice(&scratch.read("out/.requant.json")).unwrap();
    manifest["files"].clone()
}
