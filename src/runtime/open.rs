//! Opens a container as a model that can be run.

use std::path::Path;

use crate::container::gguf::Value;
use crate::container::{Container, Fault};
use crate::error::terms::CONTEXT;
use crate::error::{Error, Result};
use crate::model::import::{self, Readout, prompts};
use crate::model::source::{dequantize, fake_quants};
use crate::model::structure::Classifier;
use crate::model::vocabulary::{self, VocabularyTarget};
use crate::model::{Arrangement, Pooling, Purpose, Transformer, families};

/// Opens a model to be run. The `arrangement` applies only to a checkpoint. Quantized weights are
/// decoded as the model runs.
pub fn open_model(container: &Container, arrangement: Arrangement) -> Result<Transformer> {
    open_with(container, &readout_of(container, None)?, arrangement)
}

/// Finds what follows the layers of a checkpoint. A GGUF file says that itself.
pub fn readout_of(container: &Container, chosen: Option<Pooling>) -> Result<Readout> {
    match container {
        Container::Checkpoint(checkpoint) => Readout::of(checkpoint, chosen),
        _ => Ok(Readout::default()),
    }
}

pub fn open_with(
    container: &Container,
    readout: &Readout,
    arrangement: Arrangement,
) -> Result<Transformer> {
    let blame = |fault: Fault| fault.in_file(container.path());
    let imported = match container {
        Container::Gguf(gguf) => import::from_gguf(gguf),
        Container::Checkpoint(checkpoint) => import::from_checkpoint(
            &dequantize(checkpoint, true).map_err(blame)?,
            readout,
            arrangement,
        ),
        Container::Ggml(_) => {
            let problem = "requant does not run a file from before GGUF; convert it to GGUF first";
            return Err(Error::Usage(problem.into()));
        }
        Container::Onnx(_) => {
            return Err(Error::Usage("requant does not run an ONNX model".into()));
        }
    };
    let obstacle = match imported {
        Ok(model) => return Ok(model),
        Err(fault) => fault,
    };
    let known = if has_known_family(container) {
        String::new()
    } else {
        format!("; it runs {}", families::list(|_| true))
    };
    Err(blame(obstacle.within(|what| format!("requant cannot run it: {what}{known}"))))
}

fn has_known_family(container: &Container) -> bool {
    match container {
        Container::Gguf(gguf) => {
            !families::with_architecture(&gguf.metadata.architecture()).is_empty()
        }
        Container::Checkpoint(checkpoint) => families::of_checkpoint(checkpoint).is_ok(),
        Container::Ggml(_) | Container::Onnx(_) => false,
    }
}

/// Opens a quantized model to be run as its loader would run it, which may include quantizing the
/// activations.
pub fn open_to_judge(container: &Container, readout: &Readout) -> Result<Transformer> {
    let mut model = open_with(container, readout, Arrangement::Checkpoint)?;
    if let Container::Checkpoint(checkpoint) = container {
        model.fake_quants =
            fake_quants(checkpoint).map_err(|problem| Error::input(container.path(), problem))?;
    }
    Ok(model)
}

/// Returns the prompt in which a reranker reads a query and a document, if it has one.
pub fn rerank_prompt(
    container: &Container,
    model: &Transformer,
    readout: &Readout,
) -> Result<Option<String>> {
    if model.purpose() != Purpose::Reranking {
        return Ok(None);
    }
    match container {
        Container::Gguf(gguf) => {
            let prompt = gguf.metadata.get(&format!("tokenizer.chat_template.{}", prompts::RERANK));
            Ok(prompt.and_then(Value::to_text).map(|text| String::from_utf8_lossy(text).into()))
        }
        Container::Checkpoint(checkpoint)
            if model.family.classifier == Classifier::SoftmaxOfLast =>
        {
            let target = VocabularyTarget {
                len: model.embedding().weights.rows,
                architecture: model.family.architecture,
                pre_tokenizer: None,
                generates: false,
            };
            let vocabulary = vocabulary::from_checkpoint(checkpoint, target, &mut Vec::new())?;
            prompts::rerank_prompt(&vocabulary, readout)
                .map_err(|problem| Error::input(&checkpoint.path, problem))
        }
        _ => Ok(None),
    }
}

/// Refuses a chunk that is longer than a sliding window which requant ignores. Like llama.cpp,
/// requant ignores the window of Mistral, Qwen and Phi-3, and that matches transformers only if a
/// chunk fits in it.
pub fn check_window(model: &Path, ignored_window: Option<usize>, chunk_len: usize) -> Result<()> {
    match ignored_window {
        Some(window) if window < chunk_len => {
            let problem =
                format!("its sliding_window is shorter than a chunk; pass {CONTEXT} {window}");
            Err(Error::input(model, problem))
        }
        _ => Ok(()),
    }
}
