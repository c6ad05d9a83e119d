//! A text as sequences of tokens, cut as llama-imatrix cuts it into its "chunks".

use std::path::{Path, PathBuf};

use super::tokenizer::Tokenizer;
use crate::error::terms::{CHUNKS, CONTEXT, EFFORT, TOKENIZER};
use crate::error::{Error, Result};
use crate::io::read_text_start;
use crate::model::{Role, Transformer};

const DEFAULT_SEQUENCE_LEN: usize = 512;

/// Enough tokens to keep many threads busy, and few enough that their activations stay small.
pub const BATCH_TOKENS: usize = 2048;

/// Memory holds a vector for each token, and more text than this changes little.
const DEFAULT_SEQUENCES: usize = 128;
const MOST_HELD_OUT: usize = 4;
const FEWEST_TOKENS: usize = 16;
const LONGEST_SEQUENCE: usize = 1 << 17;
const LARGEST_TEXT: usize = 1 << 30;

/// How to cut a text, where that is not as usual.
#[derive(Clone, Default, PartialEq)]
pub struct Sampling {
    pub tokenizer: Option<PathBuf>,
    /// The most that are taken, from the start.
    pub sequences: Option<usize>,
    pub sequence_len: Option<usize>,
    /// Some of them are kept from the fit, to judge it by.
    pub holds_out: bool,
}

impl Sampling {
    pub fn asked_len(&self) -> usize {
        self.sequence_len.unwrap_or(DEFAULT_SEQUENCE_LEN)
    }
}

#[derive(Hash)]
pub struct Tokens {
    /// Whole sequences.
    pub ids: Vec<u32>,
    /// Less than usual only for a short text, or a model with few positions.
    pub sequence_len: usize,
    /// How many sequences at the end are held out.
    pub held_out: usize,
}

impl Tokens {
    /// `read` gives at least as many tokens as it is asked for, if the text at `path` has them.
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
                "{CONTEXT} is from {FEWEST_TOKENS} to {LONGEST_SEQUENCE}"
            )));
        } else if sequences == Some(0) {
            return Err(Error::Usage(format!("{CHUNKS} is at least 1")));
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
                "the tokenizer gives token {id}, but the model has only {known}; pass its own with {TOKENIZER}"
            );
            return Err(Error::input(&model.path, problem));
        }
        let count = ids.len() / sequence_len;
        if holds_out && count < 2 {
            let problem = format!(
                "it gives one chunk, and {EFFORT} best needs another to hold out; pass a longer text, more {CHUNKS} or a shorter {CONTEXT}"
            );
            return Err(Error::input(path, problem));
        }
        let held_out = if holds_out { (count / 8).clamp(1, MOST_HELD_OUT) } else { 0 };
        Ok(Self { ids, sequence_len, held_out })
    }

    /// Those that are not held out.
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
        Self { ids, sequence_len, held_out: 0 }
    }

    /// In whole sequences.
    pub fn batch_len(&self) -> usize {
        (BATCH_TOKENS / self.sequence_len).max(1) * self.sequence_len
    }

    pub fn sequences(&self) -> usize {
        self.ids.len() / self.sequence_len
    }
}

/// At least `count` tokens if the text has them. Of a long text, only the start is read.
pub fn start_of(path: &Path, count: usize, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    // The last few tokens of a part may not be those of the whole.
    let enough = count.saturating_add(64);
    let mut len = enough.saturating_mul(5);
    loop {
        if len > LARGEST_TEXT && path.metadata().is_ok_and(|it| it.len() > LARGEST_TEXT as u64) {
            let problem = format!("requant reads at most 1 GiB of a text; pass fewer {CHUNKS}");
            return Err(Error::input(path, problem));
        }
        let (text, is_whole) = read_text_start(path, len.min(LARGEST_TEXT))?;
        let text = text.replace("\r\n", "\n");
        let ids = tokenizer.encode(text.strip_suffix('\n').unwrap_or(&text));
        let ids = ids.map_err(|problem| Error::input(path, problem))?;
        if ids.len() >= enough || is_whole {
            return Ok(ids);
        }
        len = len.saturating_mul(2);
    }
}
