//! A text as sequences of tokens. For a language model they are llama-imatrix's "chunks", and for
//! an embedder or a reranker they are passages.

use std::ops::Range;
use std::path::{Path, PathBuf};

use super::rows::Sequences;
use crate::error::terms::{CHUNKS, CONTEXT, EFFORT, TOKENIZER};
use crate::error::{Error, Result};
use crate::model::{Role, Transformer};

const DEFAULT_SEQUENCE_LEN: usize = 512;

/// Enough tokens to keep many threads busy, and few enough that their activations stay small.
pub const BATCH_TOKENS: usize = 2048;

/// The default number of chunks. Each token costs a hidden state in memory, and more text than this
/// changes the result little.
const DEFAULT_SEQUENCES: usize = 128;
pub const MOST_HELD_OUT: usize = 4;
const FEWEST_SAMPLED: usize = 8;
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

    /// Checks the options, and returns how much text they ask for with this `model`.
    pub fn budget(&self, model: &Transformer) -> Result<Budget> {
        let asked = self.asked_len();
        if !(FEWEST_TOKENS..=LONGEST_SEQUENCE).contains(&asked) {
            return Err(Error::Usage(format!(
                "{CONTEXT} must be from {FEWEST_TOKENS} to {LONGEST_SEQUENCE}"
            )));
        } else if self.sequences == Some(0) {
            return Err(Error::Usage(format!("{CHUNKS} must be at least 1")));
        }
        let positions = model.outer.get(Role::Positions).map(|table| table.weights.rows);
        let longest = asked.min(positions.unwrap_or(asked));
        let tokens = self.sequences.unwrap_or(DEFAULT_SEQUENCES).saturating_mul(longest);
        Ok(Budget { longest, tokens })
    }
}

/// The most tokens to take of a text.
#[derive(Clone, Copy)]
pub struct Budget {
    /// In one sequence.
    pub longest: usize,
    /// In all.
    pub tokens: usize,
}

#[derive(Clone, Default, Hash)]
pub struct Tokens {
    /// The token ids of one sequence after another.
    pub ids: Vec<u32>,
    /// BERT's token type for each id. It is empty if all are 0.
    pub types: Vec<u32>,
    /// The tokens in each sequence.
    pub lengths: Vec<usize>,
    /// The tokens in the longest sequence. Chunks all have this length, which is less than was
    /// asked for only if the text is short, or the model has few learned positions.
    pub sequence_len: usize,
    /// For a reranker, which query each sequence has. The sequences of one query are adjacent.
    pub queries: Vec<usize>,
    /// How many sequences at the end are held out.
    pub held_out: usize,
    /// The first position in each sequence whose prediction of the next token is scored.
    pub first_scored: usize,
}

/// Whole sequences that pass through the model together.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub ids: &'a [u32],
    pub types: &'a [u32],
    pub sequences: Sequences<'a>,
}

impl Tokens {
    /// Holds out no sequence, and scores the second half of each, as llama-perplexity does.
    pub fn new(ids: Vec<u32>, sequence_len: usize) -> Self {
        let lengths = vec![sequence_len; ids.len() / sequence_len];
        Self { ids, lengths, sequence_len, first_scored: sequence_len / 2, ..Self::default() }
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
        let holds_out = sampling.holds_out;
        let Budget { longest, tokens: wanted } = sampling.budget(model)?;
        let mut ids = read(wanted)?;
        check_is_enough(path, &ids)?;

        let sequence_len = longest.min(ids.len());
        ids.truncate(wanted.min(ids.len() / sequence_len * sequence_len));
        if let Some(start) = start {
            ids.iter_mut().step_by(sequence_len).for_each(|id| *id = start);
        }
        check_are_known(model, &ids)?;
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
        &self.ids[..self.lengths[..self.fitted_sequences()].iter().sum()]
    }

    pub fn fitted_sequences(&self) -> usize {
        self.sequences() - self.held_out
    }

    pub fn held_out(&self) -> &[u32] {
        &self.ids[self.fitted().len()..]
    }

    pub fn only_held_out(&self) -> Self {
        self.select(|sequence| sequence >= self.fitted_sequences())
    }

    /// Copies the sequences whose index `is_chosen`. The copy holds none out.
    pub fn select(&self, mut is_chosen: impl FnMut(usize) -> bool) -> Self {
        let mut chosen = Self { first_scored: self.first_scored, ..Self::default() };
        for (index, range) in Sequences(&self.lengths).ranges().enumerate() {
            if is_chosen(index) {
                chosen.lengths.push(range.len());
                chosen.ids.extend(&self.ids[range.clone()]);
                chosen.types.extend(self.types.get(range).unwrap_or_default());
                chosen.queries.extend(self.queries.get(index));
            }
        }
        chosen.sequence_len = Sequences(&chosen.lengths).longest();
        chosen
    }

    /// Gathers the sequences into batches of at most `batch_len` tokens. No batch has both fitted
    /// sequences and held-out ones.
    pub fn parts(&self, batch_len: usize) -> Vec<Part<'_>> {
        let mut parts = Vec::new();
        let mut start = 0;
        let (fitted, held_out) = self.lengths.split_at(self.fitted_sequences());
        for mut rest in [fitted, held_out] {
            while !rest.is_empty() {
                let fitting = Sequences(rest).ranges().take_while(|rows| rows.end <= batch_len);
                let (lengths, later) = rest.split_at(fitting.count().max(1));
                let end = start + lengths.iter().sum::<usize>();
                parts.push(Part {
                    ids: &self.ids[start..end],
                    types: self.types.get(start..end).unwrap_or_default(),
                    sequences: Sequences(lengths),
                });
                start = end;
                rest = later;
            }
        }
        parts
    }

    /// At most `count` of the fitted chunks, evenly spread, each cut to `longest` tokens.
    pub fn sample(&self, count: usize, longest: usize) -> Self {
        let available = self.fitted_sequences();
        let count = count.min(available);
        let sequence_len = self.sequence_len.min(longest);
        let starts = (0..count).map(|index| index * available / count * self.sequence_len);
        let ids = starts.flat_map(|start| &self.ids[start..][..sequence_len]).copied().collect();
        Self::new(ids, sequence_len)
    }

    /// Whole fitted passages from all over the text, with about `count` tokens in all. Those of up
    /// to `longest` tokens are preferred, since many short ones say more than a few long ones.
    pub fn sample_of_passages(&self, count: usize, longest: usize) -> Self {
        let fitted = &self.lengths[..self.fitted_sequences()];
        let mut sorted = fitted.to_vec();
        sorted.sort_unstable();
        let longest = longest.max(sorted[sorted.len() / 2]);
        let available: usize = fitted.iter().filter(|&&len| len <= longest).sum();
        // A reranker's scores have a correlation only if there are several.
        let eligible = fitted.iter().filter(|&&len| len <= longest).count();
        let step = (available / count).min(eligible / FEWEST_SAMPLED).max(1);
        let mut seen = 0;
        self.select(|index| {
            let is_eligible = fitted.get(index).is_some_and(|&len| len <= longest);
            seen += usize::from(is_eligible);
            is_eligible && (seen - 1) % step == 0
        })
    }

    /// The most tokens in a batch, which is a whole number of the longest sequences.
    pub fn batch_len(&self) -> usize {
        (BATCH_TOKENS / self.sequence_len).max(1) * self.sequence_len
    }

    /// The positions in a sequence whose prediction of the next token is scored.
    pub fn scored(&self) -> Range<usize> {
        self.first_scored..self.sequence_len - 1
    }

    /// How many sequences of the longest length would hold all the tokens.
    pub fn chunks(&self) -> usize {
        self.ids.len().div_ceil(self.sequence_len)
    }

    pub fn sequences(&self) -> usize {
        self.lengths.len()
    }
}

pub fn check_is_enough(path: &Path, ids: &[u32]) -> Result<()> {
    let count = ids.len();
    if count >= FEWEST_TOKENS {
        return Ok(());
    }
    let problem =
        format!("it has {count} tokens, and running a model takes at least {FEWEST_TOKENS}");
    Err(Error::input(path, problem))
}

pub fn check_are_known(model: &Transformer, ids: &[u32]) -> Result<()> {
    let known = model.embedding().weights.rows;
    let Some(id) = ids.iter().find(|&&id| id as usize >= known) else { return Ok(()) };
    let problem = format!(
        "the tokenizer gives token {id}, but the model has only {known} tokens; pass the model's own tokenizer with {TOKENIZER}"
    );
    Err(Error::input(&model.path, problem))
}
