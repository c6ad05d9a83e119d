//! Reads a tekken.json, the file of Mistral's tokenizer since Mistral NeMo.
//!
//! Tekken is tiktoken's BPE. It has no list of merges: of all neighbours, it joins those that make
//! the token of the lowest rank. The special tokens take the first ids, and the ranks follow.

use std::array;
use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use super::draft::{TextFrame, TokenizerModel, VocabularyDraft};
use super::{PreTokenizer, Token, TokenType};
use crate::container::{Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::read_text;

pub const TEKKEN_JSON: &str = "tekken.json";

/// Mistral's own file has under 20 MiB.
const LARGEST: usize = 64 << 20;
/// Finding a token's merges takes time in the square of its length.
const LONGEST_TOKEN: usize = 256;
const MOST_SPECIAL_TOKENS: usize = 1 << 16;

/// The special tokens of the files up to version 7, which do not list them.
const EARLY_SPECIAL_TOKENS: [&str; 20] = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "[IMG]",
    "<pad>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "[PREFIX]",
    "[MIDDLE]",
    "[SUFFIX]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
];

#[derive(Deserialize)]
struct TekkenJson {
    config: TekkenConfig,
    /// It goes on past the model's vocabulary.
    vocab: Vec<RankedToken>,
    special_tokens: Option<Vec<SpecialToken>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    /// The regex that cuts a text into words.
    pattern: String,
    /// With the special tokens.
    default_vocab_size: usize,
    default_num_special_tokens: usize,
}

#[derive(Deserialize)]
struct RankedToken {
    rank: usize,
    /// In base64.
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: usize,
    token_str: String,
}

pub fn read(path: &Path) -> Result<VocabularyDraft> {
    let text = read_text(path, LARGEST)?;
    let draft = match explain_non_model(text.as_bytes()) {
        Some(problem) => Err(problem.into()),
        None => serde_json::from_str(&text)
            .map_err(|error| format!("it is not a valid Tekken tokenizer ({error})"))
            .and_then(|file: TekkenJson| file.to_draft()),
    };
    draft.map_err(|problem| Error::input(path, problem))
}

impl TekkenJson {
    fn to_draft(&self) -> Result<VocabularyDraft, Problem> {
        let special = self.special_tokens()?;
        let ranked = self.ranked_tokens()?;
        let alphabet = byte_alphabet();
        let spell = |bytes: &[u8]| -> String {
            bytes.iter().map(|&byte| alphabet[usize::from(byte)]).collect()
        };
        let merges = merges(&ranked).map(|[left, right]| [spell(left), spell(right)].join(" "));
        let rule = PreTokenizer::named("tekken");
        let rule = rule.filter(|rule| rule.patterns == [self.config.pattern.as_str()]);
        let model = TokenizerModel::BytePairs {
            merges: merges.collect(),
            pre_tokenizer: rule.map(|rule| rule.names[0]),
            // tiktoken takes a word whole if that is a token.
            ignores_merges: true,
        };
        let special = special.into_iter().map(|text| Token::new(text, TokenType::Control));
        let normal = ranked.iter().map(|bytes| Token::new(spell(bytes), TokenType::Normal));
        let mut draft = VocabularyDraft::new(special.chain(normal).enumerate(), model);
        draft.frame = Some(TextFrame { before: vec!["<s>".into()], ..TextFrame::default() });
        draft.defaults = [("unk", "<unk>"), ("bos", "<s>"), ("eos", "</s>"), ("pad", "<pad>")]
            .map(|(role, text)| (role, text.into()))
            .into();
        Ok(draft)
    }

    /// By id. A spare one is called `<SPECIAL_id>`.
    fn special_tokens(&self) -> Result<Vec<String>, Problem> {
        let count = self.config.default_num_special_tokens;
        if count > MOST_SPECIAL_TOKENS {
            return Err(format!(
                "it has {count} special tokens, and the limit is {MOST_SPECIAL_TOKENS}"
            ));
        }
        let named: Vec<(usize, &str)> = match &self.special_tokens {
            Some(listed) => listed.iter().map(|token| (token.rank, &*token.token_str)).collect(),
            None => EARLY_SPECIAL_TOKENS.into_iter().enumerate().collect(),
        };
        let mut tokens: Vec<_> = (0..count).map(|id| format!("<SPECIAL_{id}>")).collect();
        for (id, text) in named {
            let beyond =
                || format!("its special token '{text}' is not among the first {count} ids");
            *tokens.get_mut(id).ok_or_else(beyond)? = text.into();
        }
        Ok(tokens)
    }

    /// The bytes of the other tokens, by rank.
    fn ranked_tokens(&self) -> Result<Vec<Vec<u8>>, Problem> {
        let TekkenConfig { default_vocab_size, default_num_special_tokens, .. } = self.config;
        let count = default_vocab_size.checked_sub(default_num_special_tokens);
        let used = count.and_then(|count| self.vocab.get(..count)).ok_or_else(|| {
            format!("its default_vocab_size ({default_vocab_size}) does not fit its tokens")
        })?;
        let decode = |(place, token): (usize, &RankedToken)| {
            if token.rank != place {
                return Err(format!("it has the rank {} in the place of {place}", token.rank));
            }
            let bytes = STANDARD.decode(&token.token_bytes).ok();
            bytes.filter(|bytes| (1..=LONGEST_TOKEN).contains(&bytes.len())).ok_or_else(|| {
                format!("its token of rank {place} is not 1 to {LONGEST_TOKEN} bytes in base64")
            })
        };
        used.iter().enumerate().map(decode).collect()
    }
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
