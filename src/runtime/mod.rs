//! Runs a model over a text on either backend, and observes what its linear layers take in.

mod attention;
mod forward;
mod memory;
mod observer;
mod product;
mod tokenizer;
mod tokens;

use std::path::{Path, PathBuf};

use crate::container::{Container, Fault};
use crate::error::terms::STATS;
use crate::error::{Error, Result};
use crate::model::{Family, RopeScaling, Transformer};
pub use forward::Pass;
pub use observer::Observer;
use tokenizer::Tokenizer;
use tokens::{SEQUENCE_LEN, Tokens};

/// A text, and the model to run over it.
pub struct Text {
    pub path: PathBuf,
    pub model: Transformer,
    pub tokens: Tokens,
}

impl Text {
    /// Takes at most this many `sequences` from the start of the text at `path`.
    pub fn open(
        container: &Container,
        path: &Path,
        tokenizer: Option<&Path>,
        sequences: Option<usize>,
    ) -> Result<Self> {
        let model = match container {
            Container::Gguf(gguf) => Transformer::from_gguf(gguf),
            Container::Checkpoint(checkpoint) => match Family::of_checkpoint(checkpoint) {
                Ok(family) if !family.runs => {
                    Err(format!("the architecture '{}'", family.model_type).into())
                }
                _ => Transformer::from_checkpoint(checkpoint),
            },
            Container::Ggml(_) => {
                let problem =
                    "calibration does not run a file from before GGUF; convert it to GGUF first";
                return Err(Error::Usage(problem.into()));
            }
            Container::Onnx(_) => {
                return Err(Error::Usage("calibration does not run an ONNX model".into()));
            }
        };
        let model = model.map_err(refusal).and_then(|it| check_runs(&it).map(|()| it));
        let model = model.map_err(|fault| fault.in_file(container.path()))?;
        let tokens =
            Tokens::read(path, &Tokenizer::open(container, tokenizer)?, &model, sequences)?;
        Ok(Self { path: path.into(), model, tokens })
    }
}

pub fn check_runs(Transformer { family, hyperparameters, .. }: &Transformer) -> Result<(), Fault> {
    let what = match hyperparameters.rope.as_ref().map(|rope| &rope.scaling) {
        _ if !family.runs => format!("the architecture '{}'", family.model_type),
        _ if hyperparameters.sliding_window.is_some_and(|window| window < SEQUENCE_LEN) => {
            format!("a sliding_window of fewer than {SEQUENCE_LEN} tokens")
        }
        Some(RopeScaling::Yarn { .. }) => "the RoPE scaling 'yarn'".into(),
        Some(RopeScaling::LongRope { .. }) => "the RoPE scaling 'longrope'".into(),
        _ => return Ok(()),
    };
    Err(refusal(what.into()))
}

fn refusal(fault: Fault) -> Fault {
    let advice = format!("it runs {}, and {STATS} serves any other", Family::list(|it| it.runs));
    fault.within(|what| format!("calibration cannot run a model with {what}; {advice}"))
}
