//! The keys that tell people what a model is.

use crate::container::gguf::{Metadata, Value};

pub fn add_to(metadata: &mut Metadata, name: &str) {
    metadata.set("general.type", Value::text("model"));
    // By such a name llama.cpp takes a model for Phi-3, and fails to find Phi-3's tokens.
    if !["phi3", "phi-3"].iter().any(|it| name.to_lowercase().contains(it)) {
        metadata.set("general.name", Value::text(name));
    }
}
