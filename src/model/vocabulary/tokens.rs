//! Gives each row of the embedding its token.

use std::collections::{BTreeMap, HashSet};
use std::mem;

use super::draft::{AddedToken, VocabularyDraft};
use super::folder::TokenizerFolder;
use super::{SPACE, Token, TokenType};
use crate::container::Problem;
use crate::error::some_of;

/// Moves the tokens out of `draft`, into a list with one for each row of the embedding.
pub fn by_id(
    draft: &mut VocabularyDraft,
    folder: &TokenizerFolder,
    len: usize,
    warnings: &mut Vec<String>,
) -> Result<Vec<Token>, Problem> {
    if !draft.trained.iter().any(|(_, token)| token.kind == TokenType::Normal) {
        return Err(
            "it has no tokens but special ones; put the model's own tokenizer in its place".into(),
        );
    }
    let mut table = TokenTable { rows: vec![None; len], beyond: BTreeMap::new() };
    for (id, token) in mem::take(&mut draft.trained) {
        if table.get(id).is_some() {
            return Err(two_tokens(id));
        }
        table.set(id, token);
    }
    match draft.added.take() {
        Some(own) => table.add_from_both(own, folder.added_tokens())?,
        // Fine-tunes rename spare tokens in the settings, and leave the trained file as it is.
        None => folder.added_tokens().for_each(|token| table.add(token)),
    }
    table.finish(warnings)
}

/// Refuses a token that occurs twice, on which llama.cpp aborts. It compares tokens only up to a
/// NUL, as llama.cpp does.
pub fn check_distinct(tokens: &[Token]) -> Result<(), Problem> {
    let mut seen = HashSet::with_capacity(tokens.len());
    match tokens.iter().find(|token| !seen.insert(token.text.split('\0').next())) {
        Some(Token { text, .. }) => Err(format!("it has the token '{text}' twice")),
        None => Ok(()),
    }
}

struct TokenTable {
    rows: Vec<Option<Token>>,
    /// The tokens whose ids are past the embedding's last row.
    beyond: BTreeMap<usize, Token>,
}

impl TokenTable {
    fn get(&self, id: usize) -> Option<&Token> {
        self.rows.get(id).map_or_else(|| self.beyond.get(&id), Option::as_ref)
    }

    fn set(&mut self, id: usize, token: Token) {
        match self.rows.get_mut(id) {
            Some(row) => *row = Some(token),
            None => _ = self.beyond.insert(id, token),
        }
    }

    fn has_another(&self, token: &AddedToken) -> bool {
        self.get(token.id).is_some_and(|known| known.text != token.content)
    }

    /// Adds the added tokens of tokenizer.json, and then any further ones from
    /// tokenizer_config.json, which never replace them.
    fn add_from_both(
        &mut self,
        own: Vec<AddedToken>,
        listed: impl Iterator<Item = AddedToken>,
    ) -> Result<(), Problem> {
        let known: HashSet<_> = own.iter().map(|token| token.content.clone()).collect();
        for token in own {
            if self.has_another(&token) {
                return Err(two_tokens(token.id));
            }
            self.add(token);
        }
        for token in listed.filter(|token| !known.contains(&token.content)) {
            if !self.has_another(&token) {
                self.add(token);
            }
        }
        Ok(())
    }

    fn add(&mut self, AddedToken { id, content, special }: AddedToken) {
        let before = self.get(id).filter(|known| known.text == content).map(|known| known.kind);
        let kind = match before {
            Some(kind @ (TokenType::Unknown | TokenType::Control | TokenType::Byte)) => kind,
            _ if special || looks_special(&content) => TokenType::Control,
            // Gemma lists its runs of spaces as added tokens, but merges produce them, so they stay
            // normal tokens.
            Some(TokenType::Normal) if content.contains(SPACE) => TokenType::Normal,
            _ => TokenType::UserDefined,
        };
        self.set(id, Token::new(content, kind));
    }

    fn finish(self, warnings: &mut Vec<String>) -> Result<Vec<Token>, Problem> {
        let len = self.rows.len();
        if let Some((last, _)) = self.beyond.last_key_value() {
            let is_added = |kind| matches!(kind, TokenType::Control | TokenType::UserDefined);
            if !self.beyond.values().all(|token| is_added(token.kind)) {
                let count = last.saturating_add(1);
                return Err(format!(
                    "it has {count} tokens, but the model's embedding has only {len} rows; it belongs to another model"
                ));
            }
            let names: Vec<_> =
                self.beyond.values().map(|token| format!("'{}'", token.text)).collect();
            warnings.push(format!(
                "added tokens beyond the embedding's {len} rows are left out: {}",
                some_of(&names)
            ));
        }
        let unused = |id| Token::new(format!("[PAD{id}]"), TokenType::Unused);
        let rows = self.rows.into_iter().enumerate();
        Ok(rows.map(|(id, token)| token.unwrap_or_else(|| unused(id))).collect())
    }
}

fn two_tokens(id: usize) -> Problem {
    format!("it has two tokens with the id {id}")
}

/// Whether a token is spelt like a control token. Many models do not mark all of theirs as special.
fn looks_special(token: &str) -> bool {
    let is_between = |(start, end)| token.starts_with(start) && token.ends_with(end);
    [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].into_iter().any(is_between)
        || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&token)
}
