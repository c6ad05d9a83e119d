//! Runs a model over a text on either backend, and observes what its linear layers take in.

mod block;
mod built_in;
mod gpu_runner;
mod memory;
mod noise;
mod observer;
mod operations;
mod pass;
mod predictor;
mod rows;
mod self_test;
mod speed;
mod synthetic;
mod tandem;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tokens;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::backend::gpu::Gpu;
use crate::container::{Container, Fault};
use crate::error::terms::{CONTEXT, STATS};
use crate::error::{Error, Result};
use crate::model::source::{dequantize, fake_quants};
use crate::model::structure::RowLayout;
use crate::model::{Family, Modules, Role, Transformer, families, import, member_name};
pub use memory::EXPERTS_AT_ONCE;
pub use noise::Noise;
pub use observer::{Observation, Observed};
pub use pass::Pass;
pub use predictor::{Predictions, Predictor, score};
pub use speed::product_speed;
pub use synthetic::SyntheticModel;
pub use tandem::{Drift, Tandem};
use tokenizer::Tokenizer;
pub use tokens::{Sample, Tokens};

/// A text, and the model to run over it.
pub struct Text {
    pub path: PathBuf,
    pub model: Transformer,
    pub tokens: Tokens,
    /// By the name of each weight that is observed, and of each member of a stack.
    pub inputs: HashMap<String, Input>,
    pub warnings: Vec<String>,
}

pub struct Input {
    /// The name of the first weight that has this input.
    pub owner: String,
    pub columns: usize,
    /// None for a weight that is no member of a stack.
    pub member: Option<usize>,
    pub is_expert: bool,
    /// How many tokens it will see. For an expert that is the mean.
    pub tokens: usize,
}

impl Text {
    /// With no `path`, it is the built-in text.
    pub fn open(container: &Container, path: Option<&Path>, sample: Sample) -> Result<Self> {
        let (model, tokenizer) =
            (open_model(container)?, Tokenizer::open(container, sample.tokenizer)?);
        let mut warnings = Vec::new();
        let ids = |count| match path {
            Some(path) => tokens::start_of(path, count, &tokenizer),
            None => built_in::tokens(container, &tokenizer, &mut warnings),
        };
        let path = path.unwrap_or(built_in::NAME.as_ref());
        let tokens = Tokens::cut(path, ids, tokenizer.start, &model, sample)?;
        check_window(&model, Some(tokens.sequence_len))?;
        let inputs = inputs_of(
            &model,
            tokens.parts()[0].len(),
            matches!(container, Container::Checkpoint(_)),
        );
        Ok(Self { path: path.into(), model, tokens, inputs, warnings })
    }

    /// Roughly how long the CPU takes to run the layers once.
    pub fn seconds(&self, threads: usize) -> f64 {
        const MULTIPLY_ADDS_PER_SECOND: f64 = 5e10;
        let weights =
            self.model.layers.iter().flat_map(Modules::iter).map(|it| it.weights.weights());
        weights.sum::<usize>() as f64 * self.tokens.ids.len() as f64
            / MULTIPLY_ADDS_PER_SECOND
            / threads as f64
    }
}

/// Fails unless each operation of a model agrees on this GPU with the CPU's.
pub fn check_operations(gpu: &Gpu) -> Result<()> {
    self_test::tested_runner(gpu).map(drop)
}

/// Quantized weights are decoded as it runs.
pub fn open_model(container: &Container) -> Result<Transformer> {
    let blame = |fault: Fault| fault.in_file(container.path());
    let model = match container {
        Container::Gguf(gguf) => import::from_gguf(gguf),
        Container::Checkpoint(checkpoint) => {
            import::from_checkpoint(&dequantize(checkpoint, true).map_err(blame)?)
        }
        Container::Ggml(_) => {
            return Err(Error::Usage(
                "requant does not run a file from before GGUF; convert it to GGUF first".into(),
            ));
        }
        Container::Onnx(_) => {
            return Err(Error::Usage("requant does not run an ONNX model".into()));
        }
    };
    let decoder = |it: Transformer| {
        if it.family.is_decoder() {
            Ok(it)
        } else {
            Err(format!("the architecture '{}' is an encoder", it.family.model_type).into())
        }
    };
    let advice =
        format!("it runs {}, and {STATS} serves any other", families::list(Family::is_decoder));
    let refusal =
        |fault: Fault| fault.within(|what| format!("requant cannot run it: {what}; {advice}"));
    model.and_then(decoder).map_err(|fault| blame(refusal(fault)))
}

/// A quantized model as its loader runs it, which may quantize the activations too.
pub fn open_to_judge(container: &Container) -> Result<Transformer> {
    let mut model = open_model(container)?;
    if let Container::Checkpoint(checkpoint) = container {
        model.fake_quants =
            fake_quants(checkpoint).map_err(|problem| Error::input(container.path(), problem))?;
    }
    Ok(model)
}

/// llama.cpp ignores the window of Mistral, Qwen and Phi-3, and so would compute something else.
pub fn check_window(model: &Transformer, sequence_len: Option<usize>) -> Result<()> {
    match model
        .hyperparameters
        .ignored_window
        .filter(|&it| it < sequence_len.unwrap_or(tokens::SEQUENCE_LEN))
    {
        Some(window) => Err(Error::input(
            &model.path,
            format!("its sliding_window is shorter than a chunk; pass {CONTEXT} {window}"),
        )),
        None => Ok(()),
    }
}

fn inputs_of(model: &Transformer, tokens: usize, is_checkpoint: bool) -> HashMap<String, Input> {
    // What is measured for these is in llama.cpp's order, and fits no tensor of the checkpoint.
    let is_rearranged = |role| match role {
        Role::DeltaOutput => {
            is_checkpoint && model.family.has_row_layout(RowLayout::GroupedValueHeads)
        }
        role => is_checkpoint && matches!(role, Role::KeyB | Role::ValueB),
    };
    let mut inputs = HashMap::new();
    for group in model.groups().filter(|group| !is_rearranged(group[0].role)) {
        let (first, is_expert) = (&group[0], group[0].is_experts());
        let tokens = if is_expert {
            tokens * model.hyperparameters.experts_used / first.stacked.unwrap_or(1)
        } else {
            tokens
        };
        for member in first.stacked.map_or(vec![None], |count| (0..count).map(Some).collect()) {
            let name =
                |name: &String| member.map_or(name.clone(), |index| member_name(name, index));
            let input = || Input {
                owner: name(&first.name),
                columns: first.weights.columns,
                member,
                is_expert,
                tokens,
            };
            inputs.extend(group.iter().map(|module| (name(&module.name), input())));
        }
    }
    inputs
}
