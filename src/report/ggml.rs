//! The header of a file from before GGUF.

use serde_json::{Map, Value};

use crate::container::ggml::Ggml;

pub fn metadata(model: &Ggml) -> Map<String, Value> {
    let fields = model.header.iter().map(|&(name, value)| (name.into(), value.into()));
    [("family".into(), model.dialect.name().into())].into_iter().chain(fields).collect()
}
