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
            Container::Checkpoint(checkpoint) => Transformer::from_checkpoint(checkpoint),
            Container::Onnx(_) => {
                return Err(Error::Usage("calibration does not run an ONNX model".into()));
            }
        };
        let refusal = |what| {
            let families = Family::list(|it| it.runs);
            format!(
                "calibration cannot run a model with {what}; it runs {families}, and {STATS} serves any other"
            )
        };
        let model =
            model.and_then(runnable).map_err(|it| it.within(refusal).in_file(container.path()))?;
        let tokens =
            Tokens::read(path, &Tokenizer::open(container, tokenizer)?, &model, sequences)?;
        Ok(Self { path: path.into(), model, tokens })
    }
}

fn runnable(model: Transformer) -> Result<Transformer, Fault> {
    let hyperparameters = &model.hyperparameters;
    if !model.family.runs {
        return Err(format!("the architecture '{}'", model.family.model_type).into());
    }
    if hyperparameters.sliding_window.is_some_and(|window| window < SEQUENCE_LEN) {
        return Err(format!("a sliding_window of fewer than {SEQUENCE_LEN} tokens").into());
    }
    match hyperparameters.rope.as_ref().map(|rope| &rope.scaling) {
        Some(RopeScaling::Yarn { .. }) => Err("the RoPE scaling 'yarn'".into()),
        Some(RopeScaling::LongRope { .. }) => Err("the RoPE scaling 'longrope'".into()),
        _ => Ok(model),
    }
}
