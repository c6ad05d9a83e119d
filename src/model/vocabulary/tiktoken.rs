//! tiktoken's BPE, and its file, which Kimi has as tiktoken.model.
//!
//! It has no list of merges: of all neighbours, it joins those that make the token of the lowest rank.

use std::array;
use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::draft::{TokenizerModel, VocabularyDraft};
use super::folder::TokenizerFolder;
use super::{Token, TokenType};
use crate::container::{Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::read_text;

pub const TIKTOKEN_MODEL: &str = "tiktoken.model";

/// Kimi's file has under 3 MiB.
const LARGEST: usize = 16 << 20;
/// Finding a token's merges takes time in the square of its length.
const LONGEST_TOKEN: usize = 512;

/// The bytes of each token, by its rank.
#[derive(Default)]
pub struct RankedTokens(Vec<Vec<u8>>);

impl RankedTokens {
    /// Adds the token of the next rank.
    pub fn push(&mut self, base64: &str, rank: usize) -> Result<(), Problem> {
        let place = self.0.len();
        if rank != place {
            return Err(format!("it has the rank {rank} in the place of {place}"));
        }
        let bytes = STANDARD.decode(base64).ok();
        let bytes = bytes.filter(|bytes| (1..=LONGEST_TOKEN).contains(&bytes.len()));
        self.0.push(bytes.ok_or_else(|| {
            format!("its token of rank {rank} is not 1 to {LONGEST_TOKEN} bytes in base64")
        })?);
        Ok(())
    }

    /// The same tokenizer as byte-level BPE, with the `special` tokens before the ranked ones.
    pub fn to_draft(
        &self,
        special: Vec<String>,
        pre_tokenizer: Option<&'static str>,
    ) -> VocabularyDraft {
        let alphabet = byte_alphabet();
        let spell = |bytes: &[u8]| -> String {
            bytes.iter().map(|&byte| alphabet[usize::from(byte)]).collect()
        };
        let merges = merges(&self.0).map(|[left, right]| [spell(left), spell(right)].join(" "));
        let model = TokenizerModel::BytePairs {
            merges: merges.collect(),
            pre_tokenizer,
            // tiktoken takes a word whole if that is a token.
            ignores_merges: true,
        };
        let special = special.into_iter().map(|text| Token::new(text, TokenType::Control));
        let normal = self.0.iter().map(|bytes| Token::new(spell(bytes), TokenType::Normal));
        VocabularyDraft::new(special.chain(normal).enumerate(), model)
    }
}

/// The file has a line for each token: its bytes in base64, and its rank. The special tokens are in
/// tokenizer_config.json.
pub fn read(path: &Path, folder: &TokenizerFolder) -> Result<VocabularyDraft> {
    let blame = |problem: Problem| Error::input(path, problem);
    let text = read_text(path, LARGEST)?;
    if let Some(problem) = explain_non_model(text.as_bytes()) {
        return Err(blame(problem.into()));
    }
    let mut ranked = RankedTokens::default();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.is_empty()) {
        let fields = line.split_once(' ');
        let fields = fields.and_then(|(token, rank)| Some((token, rank.parse().ok()?)));
        let (token, rank) =
            fields.ok_or_else(|| blame(format!("its line {number} is not a token and a rank")))?;
        ranked.push(token, rank).map_err(blame)?;
    }
    // The regex that cuts a text into words is only in the model's Python code.
    let is_kimi = folder.config("model_type").as_str() == Some("kimi_k2");
    Ok(ranked.to_draft(Vec::new(), is_kimi.then_some("kimi-k2")))
}

/// The merges that do what tiktoken does: every way to split each token into two, in the order of
/// the tokens' ranks, and then of the left part's.
fn merges(tokens: &[Vec<u8>]) -> impl Iterator<Item = [&[u8]; 2]> {
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    tokens.iter().flat_map(move |token| {
        let mut splits: Vec<[&[u8]; 2]> =
            (1..token.len()).map(|at| token.split_at(at).into()).collect();
        splits.retain(|parts| parts.iter().all(|part| ranks.contains_key(part)));
        splits.sort_by_key(|[left, _]| ranks[left]);
        splits
    })
}

/// The letter for each byte in GPT-2's spelling. A byte that Latin-1 prints stands for itself, and
/// the others take the letters from U+0100 on.
fn byte_alphabet() -> [char; 256] {
    let mut spare_letters = '\u{100}'..;
    array::from_fn(|byte| match byte as u8 {
        printed @ (b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff) => printed.into(),
        _ => spare_letters.next().expect("Unicode has more than 256 letters after U+0100"),
    })
}
