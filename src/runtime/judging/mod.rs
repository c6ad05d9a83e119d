//! The text on which models are judged. A language model wrote it. It shares no passage
//! with the built-in calibration text, and no weights are fitted to it.
//!
//! Its passages are short and rotate through eight kinds of text, so even a few chunks cover
//! several kinds.

use super::passages::{Entry, Passages, in_all_sizes};
use super::tokenizer::Tokenizer;
use super::tokens::{Sampling, Tokens};
use crate::error::{Error, Result};
use crate::model::{Purpose, Transformer};

pub const NAME: &str = "the built-in judging text";
const TEXT: &str = include_str!("text.txt");

/// Short chunks give more kinds of text for the same work.
const CHUNK_LEN: usize = 96;

/// One token is judged for this many calibration tokens, which keeps the check to about a tenth of
/// the job.
const CALIBRATED_PER_JUDGED: usize = 24;

/// The fewest tokens to run. Only half are scored, and with fewer, noise would hide a real loss.
const FEWEST_TOKENS: usize = 4 * CHUNK_LEN;
const MOST_TOKENS: usize = 20 * CHUNK_LEN;

/// A passage gives one measurement where a chunk gives dozens, and it costs no logits. So an
/// embedder or a reranker reads this many times as much.
const MORE_FOR_PASSAGES: usize = 3;

/// Tokenizes the start of the judging text. How much is taken depends on the length of the
/// `calibration` text.
pub fn tokens(model: &Transformer, tokenizer: &Tokenizer, calibration: &Tokens) -> Result<Tokens> {
    // No chunk is longer than the calibration's, a length that the model is known to support.
    let chunk_len = CHUNK_LEN.min(calibration.sequence_len);
    let count = (calibration.ids.len() / CALIBRATED_PER_JUDGED).clamp(FEWEST_TOKENS, MOST_TOKENS);
    let sampling = Sampling {
        sequences: Some(count / chunk_len),
        sequence_len: Some(chunk_len),
        ..Sampling::default()
    };
    let path = NAME.as_ref();
    if model.purpose() != Purpose::Generating {
        let longest = calibration.sequence_len.max(CHUNK_LEN);
        let sequences = Some((MORE_FOR_PASSAGES * count).div_ceil(longest));
        let sampling = Sampling { sequences, sequence_len: Some(longest), ..Sampling::default() };
        let mut passages = Passages::new(model, tokenizer, &sampling)?;
        passages.extend(entries().map(Ok)).map_err(|problem| Error::input(path, problem))?;
        return passages.finish(path);
    }
    Tokens::cut(path, |_| all_tokens(tokenizer), tokenizer.start, model, &sampling)
}

pub fn all_tokens(tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let ids = tokenizer.encode_piece(TEXT, false);
    let ids = ids.map_err(|problem| Error::input(NAME.as_ref(), problem))?;
    Ok(tokenizer.start.into_iter().chain(ids).collect())
}

/// The text for an embedder or a reranker.
pub fn entries() -> impl Iterator<Item = Entry> {
    in_all_sizes(TEXT.split("\n\n"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fs;

    use super::*;

    #[test]
    fn it_shares_no_run_of_eight_words_with_the_calibration_text() {
        let own: Vec<_> = TEXT.split_whitespace().collect();
        let own: HashSet<_> = own.windows(8).collect();
        for entry in fs::read_dir("src/runtime/built_in").unwrap() {
            let other = fs::read_to_string(entry.unwrap().path()).unwrap();
            let words: Vec<_> = other.split_whitespace().collect();
            assert_eq!(words.windows(8).find(|run| own.contains(run)), None);
        }
    }
}
