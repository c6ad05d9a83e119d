//! Writes small checkpoints for tests, by the format's definition and without `lay_out`.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::folder::CONFIG;
use super::model::Checkpoint;
use super::open::open_folder;
use super::weight_files::USUAL_WEIGHTS;

/// An F32 tensor.
pub struct TestTensor {
    name: String,
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl TestTensor {
    /// `value` gives each element from its index in row-major order.
    pub fn new(name: &str, shape: &[usize], value: impl Fn(usize) -> f32) -> Self {
        let values = (0..shape.iter().product()).map(value).collect();
        Self { name: name.into(), shape: shape.into(), values }
    }

    /// The `weight` of a module, where the values do not matter.
    pub fn weight_of(module: &str) -> Self {
        Self::new(&format!("{module}.weight"), &[2, 128], |index| index as f32)
    }
}

pub fn write_safetensors(path: &Path, tensors: &[TestTensor]) {
    let mut header = Map::new();
    let mut data = Vec::new();
    for TestTensor { name, shape, values } in tensors {
        let start = data.len();
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        let entry = json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, data.len()] });
        header.insert(name.clone(), entry);
    }
    let header = Value::from(header).to_string();
    let header_len = (header.len() as u64).to_le_bytes();
    fs::write(path, [&header_len, header.as_bytes(), &data].concat()).unwrap();
}

pub fn write_checkpoint(folder: &Path, config: Value, tensors: &[TestTensor]) -> Checkpoint {
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join(CONFIG), config.to_string()).unwrap();
    write_safetensors(&folder.join(USUAL_WEIGHTS), tensors);
    open_folder(folder).unwrap()
}
