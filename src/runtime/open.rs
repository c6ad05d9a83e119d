//! Opens a container as a model that can be run.

use std::path::Path;

use crate::container::{Container, Fault};
use crate::error::terms::{CONTEXT, STATS};
use crate::error::{Error, Result};
use crate::model::source::{dequantize, fake_quants};
use crate::model::{Arrangement, Family, Transformer, families, import};

/// Opens a decoder to be run. The `arrangement` applies only to a checkpoint. Quantized weights are
/// decoded as the model runs.
pub fn open_model(container: &Container, arrangement: Arrangement) -> Result<Transformer> {
    let blame = |fault: Fault| fault.in_file(container.path());
    let imported = match container {
        Container::Gguf(gguf) => import::from_gguf(gguf),
        Container::Checkpoint(checkpoint) => {
            let readout = import::Readout::of(checkpoint, None)?;
            import::from_checkpoint(
                &dequantize(checkpoint, true).map_err(blame)?,
                &readout,
                arrangement,
            )
        }
        Container::Ggml(_) => {
            let problem = "requant does not run a file from before GGUF; convert it to GGUF first";
            return Err(Error::Usage(problem.into()));
        }
        Container::Onnx(_) => {
            return Err(Error::Usage("requant does not run an ONNX model".into()));
        }
    };
    let obstacle = match imported {
        Ok(model) if model.is_causal() => return Ok(model),
        Ok(model) if model.family.is_decoder() => "its attention is not causal".into(),
        Ok(model) => format!("the architecture '{}' is an encoder", model.family.model_type).into(),
        Err(fault) => fault,
    };
    let advice = if has_known_family(container) {
        format!("{STATS} serves a model that requant cannot run")
    } else {
        format!("it runs {}, and {STATS} serves any other", families::list(Family::is_decoder))
    };
    Err(blame(obstacle.within(|what| format!("requant cannot run it: {what}; {advice}"))))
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
pub fn open_to_judge(container: &Container) -> Result<Transformer> {
    let mut model = open_model(container, Arrangement::Checkpoint)?;
    if let Container::Checkpoint(checkpoint) = container {
        model.fake_quants =
            fake_quants(checkpoint).map_err(|problem| Error::input(container.path(), problem))?;
    }
    Ok(model)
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
