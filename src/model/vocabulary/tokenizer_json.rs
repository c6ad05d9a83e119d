//! Reads a tokenizer.json, the file of Hugging Face's `tokenizers`.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::draft::{AddedToken, TextFrame, TokenizerModel, VocabularyDraft};
use super::pre_tokenizer::steps_of;
use super::{LARGEST_TOKENIZER, PreTokenizer, SPACE, Token, TokenType, unigram};
use crate::container::{Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::read_text;

#[derive(Deserialize)]
struct TokenizerJson<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(borrow)]
    model: StoredModel<'a>,
}

#[derive(Deserialize)]
struct StoredModel<'a> {
    r#type: Option<String>,
    /// Left unparsed, because it is a mapping in BPE and a list in Unigram.
    #[serde(borrow)]
    vocab: &'a RawValue,
    merges: Option<Vec<BpeMerge>>,
    unk_token: Option<String>,
    /// Unigram's, in place of `unk_token`.
    unk_id: Option<usize>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<VocabularyDraft> {
    let text = read_text(path, LARGEST_TOKENIZER)?;
    let file = serde_json::from_str::<TokenizerJson>(&text).map_err(damaged);
    file.and_then(|file| file.into_draft(warnings)).map_err(|problem| {
        Error::input(path, explain_non_model(text.as_bytes()).map_or(problem, Into::into))
    })
}

fn damaged(error: serde_json::Error) -> Problem {
    format!("it is not a valid tokenizer ({error})")
}

fn unknown(part: &str) -> Problem {
    format!("requant knows no tokenizer of llama.cpp that has its {part}")
}

impl TokenizerJson<'_> {
    fn into_draft(mut self, warnings: &mut Vec<String>) -> Result<VocabularyDraft, Problem> {
        let draft = match self.model.algorithm() {
            "BPE" => {
                let model = self.bpe()?;
                self.with_tokens(model)?
            }
            "WordPiece" => self.with_tokens(self.word_piece()?)?,
            "Unigram" => self.unigram(warnings)?,
            other => {
                return Err(format!(
                    "it is a {other} tokenizer, and requant converts only BPE, WordPiece and Unigram"
                ));
            }
        };
        let frame = steps_of(&self.post_processor).into_iter().find_map(frame);
        Ok(VocabularyDraft { added: Some(self.added_tokens), frame, ..draft })
    }

    /// Reads the tokens of BPE or WordPiece, which are a mapping to their ids.
    fn with_tokens(&self, model: TokenizerModel) -> Result<VocabularyDraft, Problem> {
        let has_pieces = matches!(model, TokenizerModel::MergedPieces { .. });
        let StoredModel { vocab, unk_token, .. } = &self.model;
        let ids: HashMap<String, usize> = serde_json::from_str(vocab.get()).map_err(damaged)?;
        let trained = ids.into_iter().map(|(text, id)| {
            let kind = if has_pieces && unk_token.as_ref() == Some(&text) {
                TokenType::Unknown
            } else if has_pieces && text.len() == 6 && text.starts_with("<0x") {
                TokenType::Byte
            } else {
                TokenType::Normal
            };
            (id, Token { text, kind })
        });
        let mut draft = VocabularyDraft::new(trained, model);
        draft.defaults.splice(..0, unk_token.clone().map(|text| ("unk", text)));
        Ok(draft)
    }

    fn unigram(&self, warnings: &mut Vec<String>) -> Result<VocabularyDraft, Problem> {
        let StoredModel { vocab, unk_id, byte_fallback, .. } = self.model;
        if byte_fallback {
            return Err("it has byte_fallback, which llama.cpp's Unigram lacks".into());
        }
        let normalizer = unigram::normalizer_of(&self.normalizer, &self.pre_tokenizer, warnings)?;
        let pieces: Vec<(String, f32)> = serde_json::from_str(vocab.get()).map_err(damaged)?;
        let (texts, scores): (Vec<_>, _) = pieces.into_iter().unzip();
        let unknown = unk_id.and_then(|id| texts.get(id)).cloned();
        let trained = texts.into_iter().enumerate().map(|(id, text)| {
            let kind = if Some(id) == unk_id { TokenType::Unknown } else { TokenType::Normal };
            (id, Token { text, kind })
        });
        let mut draft =
            VocabularyDraft::new(trained, TokenizerModel::Unigram { scores, normalizer });
        draft.defaults.extend(unknown.map(|text| ("unk", text)));
        Ok(draft)
    }

    fn bpe(&mut self) -> Result<TokenizerModel, Problem> {
        let merges = self.model.merges.take().ok_or("it has no merges, which BPE needs")?;
        let merges = merges.into_iter().map(|merge| merge.0).collect();
        let marks = [&self.model.continuing_subword_prefix, &self.model.end_of_word_suffix];
        if marks.into_iter().flatten().any(|mark| !mark.is_empty()) {
            return Err(unknown("marks for the parts of a word"));
        }
        if steps_of(&self.pre_tokenizer).iter().any(|step| step["type"] == "ByteLevel") {
            // llama.cpp applies no normalizer. NFC is accepted anyway, since it changes nothing in
            // text as it is usually typed.
            if steps_of(&self.normalizer).iter().any(|step| step["type"] != "NFC") {
                return Err(unknown("normalizer"));
            }
            let ignores_merges = self.model.ignore_merges;
            let rule = PreTokenizer::recognize(&self.pre_tokenizer, ignores_merges);
            let pre_tokenizer = rule.map(|rule| rule.names[0]);
            Ok(TokenizerModel::BytePairs { merges, pre_tokenizer, ignores_merges })
        } else if self.model.byte_fallback {
            let adds_space = self.adds_space().ok_or_else(|| unknown("treatment of spaces"))?;
            Ok(TokenizerModel::MergedPieces { merges, adds_space })
        } else {
            Err("its BPE is not byte-level and has no byte_fallback, and llama.cpp needs one of the two".into())
        }
    }

    /// Whether the tokenizer puts a space before a text. None if its normalizer and pre-tokenizer
    /// do anything besides the two things that SentencePiece does: adding that space, and writing
    /// each space as `▁`.
    fn adds_space(&self) -> Option<bool> {
        let mut adds = false;
        let mut replaces = false;
        for step in [&self.normalizer, &self.pre_tokenizer].into_iter().flat_map(steps_of) {
            let is_on_spaces = step["pattern"]["String"] == " ";
            match step["type"].as_str()? {
                "Prepend" if step["prepend"] == SPACE => adds = true,
                "Replace" if is_on_spaces && step["content"] == SPACE => replaces = true,
                "Metaspace" if step["replacement"] == SPACE && step["split"] == false => {
                    adds |= step["prepend_scheme"] != "never";
                    replaces = true;
                }
                // Gemma splits at spaces after it has replaced them all, so this step does nothing.
                "Split" if is_on_spaces && replaces && step["invert"] != true => {}
                _ => return None,
            }
        }
        replaces.then_some(adds)
    }

    fn word_piece(&self) -> Result<TokenizerModel, Problem> {
        let only = |stage, kind: &str| match steps_of(stage)[..] {
            [step] if step["type"] == kind => Some(step),
            _ => None,
        };
        only(&self.pre_tokenizer, "BertPreTokenizer").ok_or_else(|| unknown("pre_tokenizer"))?;
        let normalizer = only(&self.normalizer, "BertNormalizer")
            .filter(|normalizer| normalizer["handle_chinese_chars"] != false)
            .ok_or_else(|| unknown("normalizer"))?;
        Ok(TokenizerModel::WordPiece {
            prefix: self.model.continuing_subword_prefix.clone().unwrap_or("##".into()),
            lowercases: normalizer["lowercase"] != false,
            strips_accents: normalizer["strip_accents"].as_bool(),
        })
    }
}

impl StoredModel<'_> {
    /// The type of the tokenizer's model, such as BPE. The oldest files do not state it, and it is
    /// then inferred.
    fn algorithm(&self) -> &str {
        match &self.r#type {
            Some(name) => name,
            None if self.merges.is_some() => "BPE",
            None if self.continuing_subword_prefix.is_some() => "WordPiece",
            None if self.vocab.get().starts_with('[') => "Unigram",
            None => "WordLevel",
        }
    }
}

/// What a step of the post-processor puts around a text, and between the two of a pair.
fn frame(step: &Value) -> Option<TextFrame> {
    if let (Some(cls), Some(sep)) = (step["cls"][0].as_str(), step["sep"][0].as_str()) {
        let is_roberta = step["type"] == "RobertaProcessing";
        return Some(TextFrame {
            before: vec![cls.into()],
            after: vec![sep.into()],
            between: vec![sep.into(); if is_roberta { 2 } else { 1 }],
            marks_second_text: !is_roberta,
        });
    }
    let template = step["single"].as_array()?;
    let is_text = |item: &Value| item["Sequence"].is_object();
    let (before, after) = template.split_at(template.iter().position(is_text)?);
    let pair = step["pair"].as_array().map_or(&[][..], Vec::as_slice);
    let between = pair.split(is_text).nth(1).unwrap_or_default();
    let texts = |items: &[Value]| {
        let names = items.iter().filter_map(|item| item["SpecialToken"]["id"].as_str());
        let tokens = names.filter_map(|name| step["special_tokens"][name]["tokens"].as_array());
        tokens.flatten().filter_map(Value::as_str).map(Into::into).collect()
    };
    Some(TextFrame {
        before: texts(before),
        after: texts(after),
        between: texts(between),
        marks_second_text: pair.iter().any(|item| item["Sequence"]["type_id"] == 1),
    })
}

/// Two tokens with a space between them. A file has either such a string, or a list of the two.
struct BpeMerge(String);

/// This is written by hand because `serde(untagged)` would buffer each of some 300,000 merges, and
/// format an error for each pair.
impl<'de> Deserialize<'de> for BpeMerge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = BpeMerge;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a merge of two tokens")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<BpeMerge, E> {
        Ok(BpeMerge(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<BpeMerge, A::Error> {
        let mut next = |index| {
            let token: String =
                pair.next_element()?.ok_or_else(|| de::Error::invalid_length(index, &self))?;
            // A space within a token would look like the separator, so it becomes U+0120, which is
            // the byte-level alphabet's space.
            Ok::<_, A::Error>(if token.contains(' ') { token.replace(' ', "Ġ") } else { token })
        };
        Ok(BpeMerge([next(0)?, next(1)?].join(" ")))
    }
}
