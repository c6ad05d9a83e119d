//! How each family of loaders wants a quantized weight named, split and described.

mod ascend;
mod bitsandbytes;
mod compressed_tensors;

use serde_json::{Map, Value};

use super::choice::Choice;
use super::settings::Settings;
use super::stored::Stored;
use crate::container::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::{Code, Codebook, Minifloat, Precision, Rtn, Rule, Scaling};
use crate::scheme::names::{self, Layout};
use crate::scheme::{Granularity, Number, Scheme};
pub use compressed_tensors::suits_experts;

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
    model: &Checkpoint,
    settings: &Settings,
    choices: &[Choice],
    steps: usize,
) -> Result<Draft> {
    let mut draft = Draft { config: model.config.clone(), ..Draft::default() };
    if let Some(precision) = choices.iter().find_map(|choice| choice.cast) {
        draft.state_precision(precision);
    }
    match settings.layout {
        Layout::Ascend => ascend::fill(&mut draft, model, settings, choices, steps)
            .map_err(|problem| Error::input(&model.path, problem))?,
        _ if choices.iter().all(|choice| choice.quantized.is_none()) => {
            draft.tensors =
                choices.iter().map(|choice| Stored::unquantized(choice, choice.cast)).collect();
        }
        Layout::CompressedTensors => compressed_tensors::fill(&mut draft, choices),
        Layout::BitsAndBytes => bitsandbytes::fill(&mut draft, choices),
    }
    Ok(draft)
}

impl Draft {
    /// Sets what a loader takes for the model's precision, under whichever key the config has it.
    fn state_precision(&mut self, precision: Precision) {
        let keys = ["dtype", "torch_dtype"];
        let key = keys.into_iter().find(|key| self.config.contains_key(*key)).unwrap_or(keys[1]);
        for key in keys
            .into_iter()
            .filter(|it| *it == key || self.config.contains_key(*it))
            .collect::<Vec<_>>()
        {
            self.config.insert(key.into(), torch_name(precision).into());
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

/// The format in which a layout stores a scheme's weights, for a model of this precision.
pub fn stored_format(scheme: Scheme, layout: Layout, precision: Precision) -> Option<Rtn> {
    let (weights, ascend) = (scheme.weights()?, layout == Layout::Ascend);
    let code = match weights.format {
        // Kernels that multiply integers take them a byte each.
        Number::Int(bits) => {
            Code::int(bits.into(), weights.symmetric, !ascend && scheme.activations().is_none())
        }
        names::E4M3 => Code::Float(Minifloat::E4M3),
        names::E2M3 => Code::Float(Minifloat::E2M3),
        names::E2M1 => Code::Float(Minifloat::E2M1),
        Number::Normal(4) => Code::Level(Codebook::Nf4),
        Number::Table(4) => Code::Level(Codebook::Fp4),
        _ => return None,
    };
    let scaling = match weights.granularity {
        Granularity::Tensor => Scaling::Tensor,
        Granularity::Channel => Scaling::Row,
        Granularity::Group(len) => Scaling::Group(len),
        Granularity::Block(_) => Scaling::Block,
        Granularity::Microscale(_) => Scaling::Mx,
        Granularity::DualMicroscale(..) => Scaling::DualMx,
        Granularity::TensorGroup(_) => Scaling::Nvfp4,
    };
    let works_in_f32 = layout == Layout::BitsAndBytes || scaling == Scaling::DualMx;
    Some(Rtn {
        code,
        scaling,
        precision: if works_in_f32 { Precision::F32 } else { precision },
        rule: if ascend { Rule::MsModelSlim } else { Rule::LlmCompressor },
    })
}
