//! A vocabulary from the tokenizer.json of a checkpoint.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::pre_tokenizer::steps_of;
use super::{
    Algorithm, LARGEST_TOKENIZER, PreTokenizer, SpecialTokens, TOKENIZER_JSON, TokenType,
    Vocabulary,
};
use crate::container::checkpoint::Checkpoint;
use crate::container::{Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::read_text;

/// SentencePiece's sign for a space.
const SPACE: &str = "▁";

#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(borrow)]
    model: Bpe<'a>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
struct Bpe<'a> {
    /// The oldest files have none.
    r#type: Option<String>,
    /// Other algorithms give this another shape.
    #[serde(borrow)]
    vocab: &'a RawValue,
    merges: Option<Vec<Merge>>,
    unk_token: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Spaced(String),
    Pair(String, String),
}

impl Vocabulary {
    /// `len` is the number of rows of the embedding.
    pub fn from_checkpoint(model: &Checkpoint, len: usize) -> Result<Self> {
        let folder = model.folder.as_deref().unwrap_or(Path::new(""));
        let path = folder.join(TOKENIZER_JSON);
        if path.symlink_metadata().is_err() {
            let problem = format!(
                "it has no {TOKENIZER_JSON}, and a GGUF file holds its vocabulary; put the model's own in its folder"
            );
            return Err(Error::input(&model.path, problem));
        }
        let text = read_text(&path, LARGEST_TOKENIZER)?;
        let blame = |problem| {
            Error::input(&path, explain_non_model(text.as_bytes()).map_or(problem, Into::into))
        };
        let mut file: File = serde_json::from_str(&text).map_err(damaged).map_err(blame)?;
        let tokens = file.tokens(len).map_err(blame)?;
        let algorithm = file.algorithm(&tokens).map_err(blame)?;
        let (special, chat_templates) = (SpecialTokens::default(), BTreeMap::new());
        let mut vocabulary = Self { tokens, algorithm, special, chat_templates, files: vec![path] };
        vocabulary.read_settings(folder, &model.config, &file.post_processor)?;
        Ok(vocabulary)
    }
}

fn damaged(error: serde_json::Error) -> Problem {
    format!("it holds no sound tokenizer ({error})")
}

impl File<'_> {
    fn tokens(&self, len: usize) -> Result<Vec<(String, TokenType)>, Problem> {
        let Bpe { r#type, vocab, unk_token, byte_fallback, .. } = &self.model;
        if let Some(other) = r#type.as_ref().filter(|it| *it != "BPE") {
            return Err(format!("it is a {other} tokenizer, and requant converts only BPE"));
        }
        let is_unknown = |text: &String| *byte_fallback && Some(text) == unk_token.as_ref();
        let base: HashMap<String, usize> = serde_json::from_str(vocab.get()).map_err(damaged)?;
        let base = base.into_iter().map(|(text, id)| {
            let is_byte = *byte_fallback && text.len() == 6 && text.starts_with("<0x");
            (id, text, if is_byte { TokenType::Byte } else { TokenType::Normal })
        });
        let added = self.added_tokens.iter().map(|AddedToken { id, content, special }| {
            let is_control = *special || looks_special(content);
            let kind = if is_control { TokenType::Control } else { TokenType::UserDefined };
            (*id, content.clone(), kind)
        });

        let (mut tokens, mut count) = (vec![None; len], 0);
        for (id, text, kind) in base.chain(added) {
            count = count.max(id.saturating_add(1));
            let Some(token) = tokens.get_mut(id) else { continue };
            if token.as_ref().is_some_and(|(other, _)| *other != text) {
                return Err(format!("it has two tokens with the id {id}"));
            }
            let kind = if is_unknown(&text) { TokenType::Unknown } else { kind };
            *token = Some((text, kind));
        }
        if count > len {
            return Err(format!(
                "it has {count} tokens, but the model's embedding has only {len} rows; it belongs to another model"
            ));
        }
        let unused = |id| (format!("[PAD{id}]"), TokenType::Unused);
        let tokens: Vec<_> =
            tokens.into_iter().zip(0..).map(|(it, id)| it.unwrap_or_else(|| unused(id))).collect();
        // llama.cpp aborts on such a vocabulary.
        let mut seen = HashSet::new();
        match tokens.iter().find(|(text, _)| !seen.insert(text)) {
            Some((text, _)) => Err(format!("it has the token '{text}' twice")),
            None => Ok(tokens),
        }
    }

    fn algorithm(&mut self, tokens: &[(String, TokenType)]) -> Result<Algorithm, Problem> {
        let merges =
            self.model.merges.take().ok_or("it has no merges, and requant converts only BPE")?;
        let unknown =
            |stage| format!("requant knows no tokenizer of llama.cpp that has its {stage}");
        if self.model.byte_fallback {
            let adds_space = self.adds_space().ok_or_else(|| unknown("treatment of spaces"))?;
            return Ok(Algorithm::SentencePiece { scores: scores(tokens, &merges), adds_space });
        }
        // llama.cpp leaves out NFC, which changes nothing in text as it is usually typed.
        if steps_of(&self.normalizer).iter().any(|step| step["type"] != "NFC") {
            return Err(unknown("normalizer"));
        }
        let pre_tokenizer = PreTokenizer::recognize(&self.pre_tokenizer, self.model.ignore_merges);
        let spaced = |merge| match merge {
            Merge::Spaced(text) => text,
            // The byte-level alphabet has U+0120 for a space.
            Merge::Pair(left, right) => [left, right].map(|it| it.replace(' ', "Ġ")).join(" "),
        };
        Ok(Algorithm::BytePairs {
            pre_tokenizer: pre_tokenizer.ok_or_else(|| unknown("pre_tokenizer"))?,
            merges: merges.into_iter().map(spaced).collect(),
        })
    }

    /// Whether a text gets a space in front. None if anything is done to it but that, and writing
    /// its spaces as SentencePiece does.
    fn adds_space(&self) -> Option<bool> {
        let (mut adds, mut replaces) = (false, false);
        for step in [&self.normalizer, &self.pre_tokenizer].into_iter().flat_map(steps_of) {
            match step["type"].as_str()? {
                "Prepend" if step["prepend"] == SPACE => adds = true,
                "Replace" if step["pattern"]["String"] == " " && step["content"] == SPACE => {
                    replaces = true;
                }
                "Metaspace" if step["replacement"] == SPACE && step["split"] == false => {
                    (adds, replaces) = (step["prepend_scheme"] != "never", true);
                }
                _ => return None,
            }
        }
        replaces.then_some(adds)
    }
}

/// The earlier the first merge that makes a token, the higher its score. llama.cpp's converter gives
/// all the same score here, and so loses the order of the merges.
fn scores(tokens: &[(String, TokenType)], merges: &[Merge]) -> Vec<f32> {
    let joined = |merge: &Merge| match merge {
        Merge::Spaced(text) => text.replacen(' ', "", 1),
        Merge::Pair(left, right) => format!("{left}{right}"),
    };
    let ranks: HashMap<_, _> =
        merges.iter().map(joined).enumerate().map(|(rank, it)| (it, rank)).rev().collect();
    tokens.iter().map(|(text, _)| -(*ranks.get(text).unwrap_or(&merges.len()) as f32)).collect()
}

/// Many models do not mark all their control tokens as special.
fn looks_special(token: &str) -> bool {
    let is_between = |(start, end)| token.starts_with(start) && token.ends_with(end);
    [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")].into_iter().any(is_between)
        || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&token)
}
