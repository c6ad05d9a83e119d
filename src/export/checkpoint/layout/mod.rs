//! How each family of loaders wants a quantized weight named, split and described.

mod ascend;
mod bitsandbytes;
mod claims;
mod compressed_tensors;

use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::export::checkpoint::tensors::Stored;
use crate::format::Precision;
use crate::model::anatomy::Anatomy;
use crate::recipe::catalog::Layout;
use crate::recipe::checkpoint::{Choice, Settings};

/// A checkpoint whose contents are settled, but not their places.
#[derive(Default)]
pub struct Draft {
    /// In the order of the source.
    pub tensors: Vec<Stored>,
    pub config: Map<String, Value>,
    /// Other JSON files, by name.
    pub documents: Vec<(String, Value)>,
    /// The name of one private file that takes the place of all the shards.
    pub single_file: Option<String>,
    pub warnings: Vec<String>,
}

/// `steps` is the number of steps of a diffusion that have statistics.
pub fn draft(
    anatomy: &Anatomy,
    settings: &Settings,
    choices: &[Choice],
    steps: usize,
) -> Result<Draft> {
    let model = anatomy.model;
    let mut draft = Draft { config: model.config.clone(), ..Draft::default() };
    if let Some(precision) = choices.iter().find_map(|choice| settings.cast_of(choice.tensor)) {
        draft.state_precision(precision);
    }
    match settings.layout {
        Layout::Ascend => ascend::fill(&mut draft, model, settings, choices, steps),
        _ if choices.iter().all(|choice| choice.to.is_none()) => {
            draft.tensors = choices
                .iter()
                .map(|choice| Stored::unquantized(choice, settings.cast_of(choice.tensor)))
                .collect();
            Ok(())
        }
        Layout::CompressedTensors => {
            compressed_tensors::fill(&mut draft, anatomy, settings, choices)
        }
        Layout::BitsAndBytes => bitsandbytes::fill(&mut draft, anatomy, settings, choices),
    }
    .map_err(|problem| Error::input(&model.path, problem))?;
    Ok(draft)
}

impl Draft {
    /// Sets what a loader takes for the model's precision, under whichever key the config has it.
    fn state_precision(&mut self, precision: Precision) {
        let has_new_key = self.config.contains_key("dtype");
        if has_new_key {
            self.config["dtype"] = torch_name(precision).into();
        }
        if !has_new_key || self.config.contains_key("torch_dtype") {
            self.config.insert("torch_dtype".into(), torch_name(precision).into());
        }
    }
}

fn torch_name(precision: Precision) -> &'static str {
    match precision {
        Precision::F32 => "float32",
        Precision::F16 => "float16",
        Precision::BF16 => "bfloat16",
    }
}
