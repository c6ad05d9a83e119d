//! Turns a passage, or a query and a document, into a sequence with its special tokens.

use crate::container::Problem;
use crate::error::terms::CONTEXT;
use crate::model::import::prompts::{DOCUMENT, QUERY};
use crate::runtime::tokenizer::{Frame, Tokenizer};

pub struct Sequence {
    pub ids: Vec<u32>,
    /// Where the document of a pair starts, from which on BERT's token type is 1.
    pub document_start: usize,
}

#[derive(Clone, Copy)]
pub struct Framing<'a> {
    pub tokenizer: &'a Tokenizer,
    /// The most tokens in a sequence, special ones included.
    pub longest: usize,
    pub parses_special: bool,
}

impl Framing<'_> {
    /// Returns one sequence, or several if the `text` is too long for one.
    pub fn passage(self, text: &str) -> Result<Vec<Sequence>, Problem> {
        let Frame { before, after, .. } = &self.tokenizer.frame;
        let room = self.room_beside(before.len() + after.len())?;
        let sequence_of = |piece: &[u32]| {
            let ids = [before, piece, after].concat();
            Sequence { document_start: ids.len(), ids }
        };
        Ok(self.encode(text)?.chunks(room).map(sequence_of).collect())
    }

    /// A pair that is too long loses the end of its longer part, as in sentence-transformers.
    pub fn pair(self, query: &str, document: &str) -> Result<Sequence, Problem> {
        if let Some(template) = &self.tokenizer.frame.prompt {
            return self.prompt(template, query, document);
        }
        let Frame { before, between, after, .. } = &self.tokenizer.frame;
        let room = self.room_beside(before.len() + between.len() + after.len())?;
        let mut query = self.encode(query)?;
        let mut document = self.encode(document)?;
        query.truncate(room.saturating_sub(document.len()).max(room / 2));
        document.truncate(room - query.len());
        Ok(Sequence {
            document_start: before.len() + query.len() + between.len(),
            ids: [&before[..], &query, between, &document, after].concat(),
        })
    }

    /// Fills the `template` in. The prompt is tokenized as a whole, since a token may span the
    /// template's space and the word after it.
    fn prompt(self, template: &str, query: &str, document: &str) -> Result<Sequence, Problem> {
        let mut parts = [query, document].map(str::to_owned);
        if !self.parses_special {
            parts.iter_mut().for_each(|part| self.tokenizer.escape_controls(part));
        }
        loop {
            let [query, document] = &mut parts;
            let around_document = template.split(DOCUMENT);
            let pieces = around_document.map(|piece| piece.replace(QUERY, query));
            let ids = self.tokenizer.encode_escaped(&Vec::from_iter(pieces).join(document))?;
            if ids.len() <= self.longest {
                return Ok(Sequence { document_start: ids.len(), ids });
            }
            let longer = if query.len() > document.len() { query } else { document };
            if longer.is_empty() {
                return Err(no_room(ids.len()));
            }
            longer.truncate(longer.floor_char_boundary(longer.len() * 3 / 4));
        }
    }

    fn encode(self, text: &str) -> Result<Vec<u32>, Problem> {
        self.tokenizer.encode_piece(text, self.parses_special)
    }

    fn room_beside(self, special_tokens: usize) -> Result<usize, Problem> {
        let room = self.longest.saturating_sub(special_tokens);
        if room == 0 { Err(no_room(special_tokens)) } else { Ok(room) }
    }
}

fn no_room(own_tokens: usize) -> Problem {
    format!(
        "the model puts {own_tokens} tokens of its own around each input, which leaves no room for the text; pass a longer {CONTEXT}"
    )
}
