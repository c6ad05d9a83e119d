//! Gathers the entries of a text into [`Tokens`], until there are enough.

use std::mem;
use std::path::Path;

use super::entry::Entry;
use super::framing::{Framing, Sequence};
use crate::container::Problem;
use crate::error::terms::{CHUNKS, EFFORT};
use crate::error::{Error, Result};
use crate::model::{Purpose, Role, Transformer};
use crate::runtime::tokenizer::Tokenizer;
use crate::runtime::tokens::{
    Budget, MOST_HELD_OUT, Sampling, Tokens, check_are_known, check_is_enough,
};

/// Where a text has one document for each query, or no queries, a reranker gets this many
/// neighbouring documents as the candidates for one query.
const CANDIDATES: usize = 8;

/// A mean needs two values to have a standard error, and a ranking needs two documents.
const FEWEST_SEQUENCES: usize = 2;

#[derive(Clone)]
pub struct Passages<'a> {
    model: &'a Transformer,
    framing: Framing<'a>,
    budget: Budget,
    holds_out: bool,
    tokens: Tokens,
    /// For a reranker, the query whose documents are still being gathered.
    pending: Option<Entry>,
    is_full: bool,
}

impl<'a> Passages<'a> {
    pub fn new(
        model: &'a Transformer,
        tokenizer: &'a Tokenizer,
        sampling: &Sampling,
    ) -> Result<Self> {
        let budget = sampling.budget(model)?;
        let framing =
            Framing { tokenizer, longest: budget.longest, parses_special: sampling.parses_special };
        Ok(Self {
            model,
            framing,
            budget,
            holds_out: sampling.holds_out,
            tokens: Tokens::default(),
            pending: None,
            is_full: false,
        })
    }

    pub fn wanted_tokens(&self) -> usize {
        self.budget.tokens
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Takes the `entries` of a whole text, or as many as fit.
    pub fn extend(
        &mut self,
        entries: impl Iterator<Item = Result<Entry, Problem>>,
    ) -> Result<(), Problem> {
        for entry in entries {
            let mut entry = entry?;
            entry.documents.retain(|document| !document.trim().is_empty());
            match self.model.purpose() {
                Purpose::Reranking => self.push_candidates(entry)?,
                _ => self.push_passages(entry)?,
            }
            if self.is_full {
                return Ok(());
            }
        }
        self.flush()
    }

    /// Checks the tokens, which come from the text at `path`, and holds some out if that is asked
    /// for.
    pub fn finish(self, path: &Path) -> Result<Tokens> {
        let Self { model, budget, holds_out, mut tokens, .. } = self;
        check_is_enough(path, &tokens.ids)?;
        check_are_known(model, &tokens.ids)?;
        let fewest = if holds_out { 2 * FEWEST_SEQUENCES } else { FEWEST_SEQUENCES };
        if tokens.sequences() < fewest {
            let purpose = if holds_out { format!("{EFFORT} best") } else { "measuring".into() };
            let problem = format!(
                "{purpose} takes at least {fewest} passages, one on each line or in each record, and it gives {}; pass a longer text, or more {CHUNKS}",
                tokens.sequences()
            );
            return Err(Error::input(path, problem));
        }
        if holds_out {
            tokens.held_out = count_to_hold_out(&tokens, MOST_HELD_OUT * budget.longest);
        }
        let has_two_types = model.outer.get(Role::TokenTypes).is_some_and(|it| it.weights.rows > 1);
        if !has_two_types || !tokens.types.contains(&1) {
            tokens.types.clear();
        }
        Ok(tokens)
    }

    /// An embedder reads a query and each of its documents alone.
    fn push_passages(&mut self, Entry { query, documents }: Entry) -> Result<(), Problem> {
        for text in query.iter().chain(&documents) {
            for sequence in self.framing.passage(text.trim())? {
                self.push(sequence, None);
            }
        }
        Ok(())
    }

    fn push_candidates(&mut self, entry: Entry) -> Result<(), Problem> {
        if entry.documents.is_empty() {
            return Ok(());
        }
        if let Some(pending) = &mut self.pending {
            let has_room = pending.documents.len() < CANDIDATES;
            let belongs = match &entry.query {
                None => has_room,
                query if *query == pending.query => true,
                // A query with a single document has nothing to rank, so it borrows the next one.
                Some(_) => pending.documents.len() == 1 && entry.documents.len() == 1,
            };
            if belongs {
                pending.documents.extend(entry.documents);
                return Ok(());
            }
        }
        self.flush()?;
        self.pending = Some(entry);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Problem> {
        let Some(entry) = mem::take(&mut self.pending) else { return Ok(()) };
        let query = entry.query_or_opening();
        let number = self.tokens.queries.last().map_or(0, |last| last + 1);
        for document in &entry.documents {
            if self.is_full {
                break;
            }
            self.push(self.framing.pair(query.trim(), document.trim())?, Some(number));
        }
        Ok(())
    }

    fn push(&mut self, Sequence { ids, document_start }: Sequence, query: Option<usize>) {
        let tokens = &mut self.tokens;
        self.is_full |= tokens.ids.len() + ids.len() > self.budget.tokens;
        if self.is_full || ids.is_empty() {
            return;
        }
        tokens.types.extend((0..ids.len()).map(|at| u32::from(at >= document_start)));
        tokens.lengths.push(ids.len());
        tokens.sequence_len = tokens.sequence_len.max(ids.len());
        tokens.queries.extend(query);
        tokens.ids.extend(ids);
    }
}

/// Counts the last sequences that make an eighth of the tokens, or `most` tokens if that is fewer.
fn count_to_hold_out(tokens: &Tokens, most: usize) -> usize {
    let mut left = most.min(tokens.ids.len() / 8);
    let mut count = 0;
    for &len in tokens.lengths.iter().rev().take(tokens.sequences() / 2) {
        if count >= FEWEST_SEQUENCES && len > left {
            break;
        }
        left = left.saturating_sub(len);
        count += 1;
    }
    count
}
