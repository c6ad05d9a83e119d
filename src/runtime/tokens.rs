//! A text as sequences of tokens, cut as llama-imatrix cuts it into its "chunks".

use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::error::terms::{CHUNKS, CONTEXT, EFFORT, TOKENIZER};
use crate::error::{Error, Result};
use crate::model::{Role, Transformer};

const DEFAULT_SEQUENCE_LEN: usize = 512;

/// Enough tokens to keep many threads busy, and few enough that their activations stay small.
pub const BATCH_TOKENS: usize = 2048;

/// The default number of chunks. Each token costs a hidden state in memory, and more text than this
/// changes the result little.
const DEFAULT_SEQUENCES: usize = 128;
const MOST_HELD_OUT: usize = 4;
const FEWEST_TOKENS: usize = 16;
const LONGEST_SEQUENCE: usize = 1 << 17;

/// The options for tokenizing a text and cutting it into chunks. None means the default.
#[derive(Clone, Default, PartialEq)]
pub struct Sampling {
    pub tokenizer: Option<PathBuf>,
    /// The most chunks to take, from the start of the text.
    pub sequences: Option<usize>,
    pub sequence_len: Option<usize>,
    /// Whether control tokens written in the text are parsed: llama.cpp's `parse_special`.
    pub parses_special: bool,
    /// Whether the last few chunks are held out of the fit, to measure its error on.
    pub holds_out: bool,
}

impl Sampling {
    pub fn asked_len(&self) -> usize {
        self.sequence_len.unwrap_or(DEFAULT_SEQUENCE_LEN)
    }
}

#[derive(Hash)]
pub struct Tokens {
    /// The token ids, a whole number of sequences.
    pub ids: Vec<u32>,
    /// The tokens in each sequence. It is less than was asked for only if the text is short, or the
    /// model has few learned positions.
    pub sequence_len: usize,
    /// How many sequences at the end are held out.
    pub held_out: usize,
    /// The first position in each sequence whose prediction of the next token is scored.
    pub first_scored: usize,
}

impl Tokens {
    /// Holds out no sequence, and scores the second half of each, as llama-perplexity does.
    pub fn new(ids: Vec<u32>, sequence_len: usize) -> Self {
        Self { ids, sequence_len, held_out: 0, first_scored: sequence_len / 2 }
    }

    /// Cuts the text at `path` into sequences, and puts the BOS token `start` first in each.
    /// `read(n)` must return at least n tokens if the text has that many.
    pub fn cut(
        path: &Path,
        read: impl FnOnce(usize) -> Result<Vec<u32>>,
        start: Option<u32>,
        model: &Transformer,
        sampling: &Sampling,
    ) -> Result<Self> {
        let &Sampling { sequences, holds_out, .. } = sampling;
        let asked = sampling.asked_len();
        if !(FEWEST_TOKENS..=LONGEST_SEQUENCE).contains(&asked) {
            return Err(Error::Usage(format!(
                "{CONTEXT} must be from {FEWEST_TOKENS} to {LONGEST_SEQUENCE}"
            )));
        } else if sequences == Some(0) {
            return Err(Error::Usage(format!("{CHUNKS} must be at least 1")));
        }
        let positions = model.outer.get(Role::Positions).map(|table| table.weights.rows);
        let longest = asked.min(positions.unwrap_or(asked));
        let wanted = sequences.unwrap_or(DEFAULT_SEQUENCES).saturating_mul(longest);
        let mut ids = read(wanted)?;
        if ids.len() < FEWEST_TOKENS {
            let problem = format!(
                "it has {} tokens, and running a model takes at least {FEWEST_TOKENS}",
                ids.len()
            );
            return Err(Error::input(path, problem));
        }

        let sequence_len = longest.min(ids.len());
        ids.truncate(wanted.min(ids.len() / sequence_len * sequence_len));
        if let Some(start) = start {
            ids.iter_mut().step_by(sequence_len).for_each(|id| *id = start);
        }
        let known = model.embedding().weights.rows;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= known) {
            let problem = format!(
                "the tokenizer gives token {id}, but the model has only {known} tokens; pass the model's own tokenizer with {TOKENIZER}"
            );
            return Err(Error::input(&model.path, problem));
        }
        let count = ids.len() / sequence_len;
        if holds_out && count < 2 {
            let problem = format!(
                "it gives only one chunk, and {EFFORT} best needs another to hold out; pass a longer text, more {CHUNKS} or a shorter {CONTEXT}"
            );
            return Err(Error::input(path, problem));
        }
        let held_out = if holds_out { (count / 8).clamp(1, MOST_HELD_OUT) } else { 0 };
        Ok(Self { held_out, ..Self::new(ids, sequence_len) })
    }

    /// The tokens that weights are fitted to, which are all but the held-out sequences.
    pub fn fitted(&self) -> &[u32] {
        &self.ids[..self.ids.len() - self.held_out * self.sequence_len]
    }

    pub fn held_out(&self) -> &[u32] {
        &self.ids[self.fitted().len()..]
    }

    pub fn only_held_out(&self) -> Self {
        Self { ids: self.held_out().into(), held_out: 0, ..*self }
    }

    /// At most `count` of the fitted sequences, evenly spread, each cut to `longest` tokens.
    pub fn sample(&self, count: usize, longest: usize) -> Self {
        let available = self.sequences() - self.held_out;
        let count = count.min(available);
        let sequence_len = self.sequence_len.min(longest);
        let starts = (0..count).map(|index| index * available / count * self.sequence_len);
        let ids = starts.flat_map(|start| &self.ids[start..][..sequence_len]).copied().collect();
        Self::new(ids, sequence_len)
    }

    /// The number of tokens in a batch, which is a whole number of sequences.
    pub fn batch_len(&self) -> usize {
        (BATCH_TOKENS / self.sequence_len).max(1) * self.sequence_len
    }

    /// The positions in a sequence whose prediction of the next token is scored.
    pub fn scored(&self) -> Range<usize> {
        self.first_scored..self.sequence_len - 1
    }

    pub fn sequences(&self) -> usize {
        self.ids.len() / self.sequence_len
    }
}
