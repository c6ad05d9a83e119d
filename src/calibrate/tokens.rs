//! A text as chunks of tokens, cut as llama-imatrix cuts it.

use std::path::Path;

use super::Network;
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::source::read_text;

pub const CHUNK_LEN: usize = 512;

/// Memory holds a vector for each token, and more text than this changes little.
const DEFAULT_CHUNKS: usize = 128;
const FEWEST_TOKENS: usize = 16;
const LARGEST_TEXT: usize = 1 << 30;

#[derive(Hash)]
pub struct Tokens {
    /// Whole chunks.
    pub ids: Vec<u32>,
    /// Less than usual only for a short text, or a model with few positions.
    pub chunk_len: usize,
}

impl Tokens {
    pub fn read(
        path: &Path,
        vocabulary: &Vocabulary,
        network: &Network,
        chunks: Option<usize>,
    ) -> Result<Self> {
        let text = read_text(path, LARGEST_TEXT)?.replace("\r\n", "\n");
        let text = text.strip_suffix('\n').unwrap_or(&text);
        let longest =
            network.positions.as_ref().map_or(CHUNK_LEN, |it| it.weights.rows.min(CHUNK_LEN));
        let wanted = chunks.unwrap_or(DEFAULT_CHUNKS).saturating_mul(longest);
        let mut ids =
            start_of(text, wanted, vocabulary).map_err(|problem| Error::input(path, problem))?;
        if ids.len() < FEWEST_TOKENS {
            let problem = format!(
                "it has {} tokens, and calibration needs at least {FEWEST_TOKENS}",
                ids.len()
            );
            return Err(Error::input(path, problem));
        }

        let chunk_len = longest.min(ids.len());
        ids.truncate(wanted.min(ids.len() / chunk_len * chunk_len));
        if let Some(start) = vocabulary.start {
            ids.iter_mut().step_by(chunk_len).for_each(|id| *id = start);
        }
        let known = network.embedding.weights.rows;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= known) {
            let problem = format!(
                "the tokenizer gives token {id}, but the model has only {known}; pass its own with --tokenizer"
            );
            return Err(Error::input(network.embedding.weights.source.path(), problem));
        }
        Ok(Self { ids, chunk_len })
    }

    pub fn chunks(&self) -> usize {
        self.ids.len() / self.chunk_len
    }
}

/// At least `count` tokens if the text has them, without the time that all of a long one takes.
fn start_of(text: &str, count: usize, vocabulary: &Vocabulary) -> Result<Vec<u32>, String> {
    // The last few tokens of a part may not be those of the whole.
    let enough = count.saturating_add(64);
    let mut len = enough.saturating_mul(5);
    loop {
        let ids = vocabulary.encode(&text[..text.floor_char_boundary(len)])?;
        if ids.len() >= enough || len >= text.len() {
            return Ok(ids);
        }
        len *= 2;
    }
}
