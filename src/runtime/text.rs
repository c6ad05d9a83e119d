//! A text, and the model to run over it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::open::{check_window, open_model};
use super::tokenizer::Tokenizer;
use super::tokens::{Sampling, Tokens};
use super::{built_in, judging, memory, text_file};
use crate::container::Container;
use crate::error::{Error, Result};
use crate::model::{Arrangement, Modules, Transformer};

/// The bytes that loading a tokenizer takes for each token of the vocabulary, merges included. The
/// allocator keeps most of that memory afterwards.
const TOKENIZER_BYTES_PER_TOKEN: u64 = 1 << 10;

/// A text with fewer distinct tokens than this is only a few words, repeated.
const FEWEST_DISTINCT_TOKENS: usize = 16;

pub struct Text {
    pub path: PathBuf,
    pub is_built_in: bool,
    pub model: Transformer,
    pub tokens: Tokens,
    /// The tokens of the built-in judging text, on which a calibrated output is checked. The error
    /// says why the model cannot read that text.
    pub for_judging: Result<Tokens, String>,
    pub warnings: Vec<String>,
}

impl Text {
    /// Opens the model, and tokenizes the text at `path`, or the built-in text if there is no path.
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
        let is_built_in = path.is_none();
        let path = path.unwrap_or(built_in::NAME.as_ref());
        let tokens = Tokens::cut(path, read, tokenizer.start, &model, sampling)?;
        check_window(&model.path, model.hyperparameters.ignored_window, tokens.sequence_len)?;
        let for_judging =
            judging::tokens(&model, &tokenizer, &tokens).map_err(|error| error.to_string());
        Ok(Self { path: path.into(), is_built_in, model, tokens, for_judging, warnings })
    }

    /// Refuses a text such as one repeated word, which would ruin a model that is fitted to it.
    pub fn check_is_varied(&self) -> Result<()> {
        let fitted = self.tokens.fitted();
        let distinct = HashSet::<&u32>::from_iter(fitted).len();
        // The limit is lower for a short text, and for a small vocabulary such as one for DNA.
        let vocabulary = self.model.embedding().weights.rows;
        let fewest = FEWEST_DISTINCT_TOKENS.min(fitted.len() / 4).min(vocabulary / 8);
        if self.is_built_in || distinct >= fewest {
            return Ok(());
        }
        let count = fitted.len();
        let kinds = if distinct == 1 {
            "are all the same".into()
        } else {
            format!("have only {distinct} distinct values")
        };
        let problem = format!(
            "its first {count} tokens {kinds}, and calibrating on them would make the model worse; pass a varied text"
        );
        Err(Error::input(&self.path, problem))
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
