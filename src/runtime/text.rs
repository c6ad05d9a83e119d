//! A text, and the model to run over it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::open::{check_window, open_with, readout_of, rerank_prompt};
use super::passages::Passages;
use super::tokenizer::Tokenizer;
use super::tokens::{Sampling, Tokens};
use super::{built_in, judging, memory, text_file};
use crate::container::Container;
use crate::error::{Error, Result};
use crate::model::import::Readout;
use crate::model::{Arrangement, Modules, Purpose, Transformer};

/// The bytes that loading a tokenizer takes for each token of the vocabulary, merges included. The
/// allocator keeps most of that memory afterwards.
const TOKENIZER_BYTES_PER_TOKEN: u64 = 1 << 10;

/// A text with fewer distinct tokens than this is only a few words, repeated.
const FEWEST_DISTINCT_TOKENS: usize = 16;

#[derive(Clone, Copy)]
pub enum TextSource<'a> {
    File(&'a Path),
    /// The built-in text that weights are fitted to.
    ForCalibration,
    /// The built-in text that no weights are fitted to.
    ForJudging,
}

impl<'a> TextSource<'a> {
    fn name(self) -> &'a Path {
        match self {
            Self::File(path) => path,
            Self::ForCalibration => built_in::NAME.as_ref(),
            Self::ForJudging => judging::NAME.as_ref(),
        }
    }
}

pub struct Text {
    pub path: PathBuf,
    pub is_built_in: bool,
    pub model: Transformer,
    /// What follows the layers, if the model is a checkpoint. An output of it has the same.
    pub readout: Readout,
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
        let source = path.map_or(TextSource::ForCalibration, TextSource::File);
        Self::with_readout(container, readout_of(container, None)?, arrangement, source, sampling)
    }

    /// Like [`Self::open`], for a checkpoint that may be run otherwise than its folder says.
    pub fn with_readout(
        container: &Container,
        readout: Readout,
        arrangement: Arrangement,
        source: TextSource,
        sampling: &Sampling,
    ) -> Result<Self> {
        let model = open_with(container, &readout, arrangement)?;
        let mut tokenizer = Tokenizer::open(container, &model, sampling.tokenizer.as_deref())?;
        tokenizer.frame.prompt = rerank_prompt(container, &model, &readout)?;
        let mut warnings = Vec::new();
        for problem in readout.unsupported() {
            let folder = model.path.display();
            warnings.push(format!("{folder}: {problem}; requant runs the model without that step"));
        }
        let tokens = if model.purpose() == Purpose::Generating {
            chunks(container, &model, &tokenizer, source, sampling, &mut warnings)?
        } else {
            passages(&model, &tokenizer, source, sampling, &mut warnings)?
        };
        let is_built_in = !matches!(source, TextSource::File(_));
        let path = source.name();
        check_window(&model.path, model.hyperparameters.ignored_window, tokens.sequence_len)?;
        let for_judging =
            judging::tokens(&model, &tokenizer, &tokens).map_err(|error| error.to_string());
        let mut text =
            Self { path: path.into(), is_built_in, model, readout, tokens, for_judging, warnings };
        if arrangement == Arrangement::Gguf || matches!(container, Container::Gguf(_)) {
            text.use_one_token_type();
        }
        Ok(text)
    }

    /// Gives every token BERT's type 0, as llama.cpp does even for the document of a pair.
    pub fn use_one_token_type(&mut self) {
        for tokens in self.for_judging.iter_mut().chain([&mut self.tokens]) {
            tokens.types.clear();
        }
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

/// Reads the text as a language model does: as one run of tokens, cut into equal chunks.
fn chunks(
    container: &Container,
    model: &Transformer,
    tokenizer: &Tokenizer,
    source: TextSource,
    sampling: &Sampling,
    warnings: &mut Vec<String>,
) -> Result<Tokens> {
    let read = |count| match source {
        TextSource::File(path) => {
            text_file::tokens(path, count, container, tokenizer, sampling.parses_special, warnings)
        }
        TextSource::ForCalibration => built_in::tokens(container, tokenizer, warnings),
        TextSource::ForJudging => judging::all_tokens(tokenizer),
    };
    Tokens::cut(source.name(), read, tokenizer.start, model, sampling)
}

fn passages(
    model: &Transformer,
    tokenizer: &Tokenizer,
    source: TextSource,
    sampling: &Sampling,
    warnings: &mut Vec<String>,
) -> Result<Tokens> {
    let mut passages = Passages::new(model, tokenizer, sampling)?;
    let blame = |problem| Error::input(&model.path, problem);
    match source {
        TextSource::File(path) => passages = text_file::passages(path, passages, warnings)?,
        TextSource::ForCalibration => {
            passages.extend(built_in::entries().map(Ok)).map_err(blame)?
        }
        TextSource::ForJudging => passages.extend(judging::entries().map(Ok)).map_err(blame)?,
    }
    passages.finish(source.name())
}
