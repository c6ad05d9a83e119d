//! Reads a tekken.json, the file of Mistral's tokenizer since Mistral NeMo.
//!
//! Tekken is [tiktoken's BPE](super::tiktoken). The special tokens take the first ids, and the ranks
//! follow.

use std::path::Path;

use serde::Deserialize;

use super::PreTokenizer;
use super::draft::{TextFrame, VocabularyDraft};
use super::tiktoken::RankedTokens;
use crate::container::{Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::read_text;

pub const TEKKEN_JSON: &str = "tekken.json";

/// Mistral's own file has under 20 MiB.
const LARGEST: usize = 64 << 20;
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
        let rule = PreTokenizer::named("tekken");
        let rule = rule.filter(|rule| rule.patterns == [self.config.pattern.as_str()]);
        let mut draft = self.ranked_tokens()?.to_draft(special, rule.map(|rule| rule.names[0]));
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

    fn ranked_tokens(&self) -> Result<RankedTokens, Problem> {
        let TekkenConfig { default_vocab_size, default_num_special_tokens, .. } = self.config;
        let count = default_vocab_size.checked_sub(default_num_special_tokens);
        let used = count.and_then(|count| self.vocab.get(..count)).ok_or_else(|| {
            format!("its default_vocab_size ({default_vocab_size}) does not fit its tokens")
        })?;
        let mut ranked = RankedTokens::default();
        for token in used {
            ranked.push(&token.token_bytes, token.rank)?;
        }
        Ok(ranked)
    }
}
