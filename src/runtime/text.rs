//! A text, and the model to run over it.

use std::path::{Path, PathBuf};

use super::open::{check_window, open_model};
use super::tokenizer::Tokenizer;
use super::tokens::{Sampling, Tokens};
use super::{built_in, memory, text_file};
use crate::container::Container;
use crate::error::Result;
use crate::model::{Arrangement, Modules, Transformer};

/// What reading a tokenizer takes for each token, with its merges. The allocator keeps most of it.
const TOKENIZER_BYTES_PER_TOKEN: u64 = 1 << 10;

pub struct Text {
    pub path: PathBuf,
    pub model: Transformer,
    pub tokens: Tokens,
    pub warnings: Vec<String>,
}

impl Text {
    /// With no `path`, it is the built-in text.
    pub fn open(
        container: &Container,
        arrangement: Arrangement,
        path: Option<&Path>,
        sampling: &Sampling,
    ) -> Result<Self> {
        let model = open_model(container, arrangement)?;
        let tokenizer = Tokenizer::open(container, sampling.tokenizer.as_deref())?;
        let mut warnings = Vec::new();
        let read = |count| match path {
            Some(path) => {
                let parses_special = sampling.parses_special;
                text_file::tokens(path, count, container, &tokenizer, parses_special, &mut warnings)
            }
            None => built_in::tokens(container, &tokenizer, &mut warnings),
        };
        let path = path.unwrap_or(built_in::NAME.as_ref());
        let tokens = Tokens::cut(path, read, tokenizer.start, &model, sampling)?;
        check_window(&model.path, model.hyperparameters.ignored_window, tokens.sequence_len)?;
        Ok(Self { path: path.into(), model, tokens, warnings })
    }

    /// Roughly how long the CPU takes to run the layers once.
    pub fn seconds(&self, threads: usize) -> f64 {
        const MULTIPLY_ADDS_PER_SECOND: f64 = 5e10;
        let modules = self.model.layers.iter().flat_map(Modules::iter);
        let weights: usize = modules.map(|module| module.weights.weights()).sum();
        let multiply_adds = weights as f64 * self.tokens.ids.len() as f64;
        multiply_adds / MULTIPLY_ADDS_PER_SECOND / threads as f64
    }

    /// The host's memory for one pass.
    pub fn bytes(&self, threads: usize) -> u64 {
        memory::host_bytes(&self.model, &self.tokens, threads)
    }

    pub fn tokenizer_bytes(&self) -> u64 {
        self.model.embedding().weights.rows as u64 * TOKENIZER_BYTES_PER_TOKEN
    }
}
