//! Reads a tokenizer.model, whose schema is SentencePiece's `sentencepiece_model.proto`.

use std::ops::Range;
use std::path::Path;

use super::draft::{TokenizerModel, VocabularyDraft};
use super::{SPACE, Token, TokenType};
use crate::container::protobuf::WireValue::{Bytes, Fixed32, Varint};
use crate::container::protobuf::{Wire, WireValue};
use crate::container::{Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::Source;

pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<VocabularyDraft> {
    let file = Source::open(path)?;
    let draft = match explain_non_model(&file) {
        Some(problem) => Err(problem.into()),
        // The first line of such a file is "!" in base64, and its rank.
        None if file.starts_with(b"IQ== 0") => Err(
            "it is a tiktoken file, not SentencePiece's; put the model's tokenizer.json beside it"
                .into(),
        ),
        None => parse(&file, warnings),
    };
    file.check().and(draft.map_err(|problem| Error::input(path, problem)))
}

fn parse(file: &[u8], warnings: &mut Vec<String>) -> Result<VocabularyDraft, Problem> {
    let (mut tokens, mut scores) = (Vec::new(), Vec::new());
    let (mut trainer, mut normalizer) = (None, None);
    for field in ProtoFields::read(file, 0..file.len())?.fields {
        match field {
            (1, Bytes(range)) => {
                let (token, score) = piece(&ProtoFields::read(file, range)?)?;
                tokens.push(token);
                scores.push(score);
            }
            (2, Bytes(range)) => trainer = Some(ProtoFields::read(file, range)?),
            (3, Bytes(range)) => normalizer = Some(ProtoFields::read(file, range)?),
            _ => {}
        }
    }
    // These come last, so a file that is cut between two fields lacks them.
    let (trainer, normalizer) =
        trainer.zip(normalizer).ok_or("the file is truncated, or is no SentencePiece model")?;
    check_algorithm(&trainer, &normalizer)?;
    warn_of_normalizer(&normalizer, warnings);

    let add_dummy_prefix = normalizer.flag(3, true);
    let model = TokenizerModel::ScoredPieces { scores, adds_space: add_dummy_prefix };
    let roles =
        [("unk", 45, "<unk>"), ("bos", 46, "<s>"), ("eos", 47, "</s>"), ("pad", 48, "<pad>")];
    let defaults =
        roles.map(|(role, number, usual)| (role, trainer.text(number).unwrap_or(usual).into()));
    Ok(VocabularyDraft {
        defaults: defaults.into(),
        ..VocabularyDraft::new(tokens.into_iter().enumerate(), model)
    })
}

fn piece(message: &ProtoFields) -> Result<(Token, f32), Problem> {
    let text = message.text(1).ok_or("the file is damaged: a piece has no UTF-8 text")?;
    let score =
        if let Some(Fixed32(bytes)) = message.get(2) { f32::from_le_bytes(*bytes) } else { 0.0 };
    let kind = match message.integer(3).unwrap_or(1) {
        1 => TokenType::Normal,
        2 => TokenType::Unknown,
        3 => TokenType::Control,
        // llama.cpp spells every space with this piece.
        4 if text == SPACE => TokenType::Normal,
        4 => TokenType::UserDefined,
        5 => TokenType::Unused,
        6 => TokenType::Byte,
        other => {
            return Err(format!("the file is damaged: the piece '{text}' has the type {other}"));
        }
    };
    Ok(((text.into(), kind), score))
}

fn check_algorithm(trainer: &ProtoFields, normalizer: &ProtoFields) -> Result<(), Problem> {
    let (model_type, byte_fallback) = (trainer.integer(3).unwrap_or(1), trainer.flag(35, false));
    let (treat_whitespace_as_suffix, escape_whitespaces) =
        (trainer.flag(24, false), normalizer.flag(5, true));
    let problem = match model_type {
        2 if !byte_fallback => "it has no byte_fallback, which llama.cpp's SentencePiece needs",
        2 if treat_whitespace_as_suffix || !escape_whitespaces => {
            "requant knows no tokenizer of llama.cpp that has its treatment of spaces"
        }
        2 => return Ok(()),
        1 => "it is a Unigram tokenizer, and requant converts only BPE and WordPiece",
        _ => "it takes whole words or characters, and requant converts only BPE and WordPiece",
    };
    Err(problem.into())
}

fn warn_of_normalizer(normalizer: &ProtoFields, warnings: &mut Vec<String>) {
    let has_charsmap = normalizer.bytes(2).is_some_and(|map| !map.is_empty());
    let remove_extra_whitespaces = normalizer.flag(4, true);
    let steps =
        [(has_charsmap, "normalizes Unicode"), (remove_extra_whitespaces, "removes extra spaces")];
    let steps: Vec<_> =
        steps.into_iter().filter_map(|(is_on, step)| is_on.then_some(step)).collect();
    if !steps.is_empty() {
        warnings.push(format!(
            "the tokenizer {}, but llama.cpp does not, so some texts get other tokens than in SentencePiece",
            steps.join(" and ")
        ));
    }
}

/// The fields of a protobuf message, by number.
struct ProtoFields<'a> {
    file: &'a [u8],
    fields: Vec<(u64, WireValue)>,
}

impl<'a> ProtoFields<'a> {
    fn read(file: &'a [u8], range: Range<usize>) -> Result<Self, Problem> {
        let (mut wire, mut fields) = (Wire::new(file, range), Vec::new());
        while let Some(field) = wire.field()? {
            fields.push((field.number, field.value));
        }
        Ok(Self { file, fields })
    }

    fn get(&self, number: u64) -> Option<&WireValue> {
        self.fields.iter().rfind(|(own, _)| *own == number).map(|(_, value)| value)
    }

    fn integer(&self, number: u64) -> Option<i64> {
        if let Varint(value) = self.get(number)? { Some(*value) } else { None }
    }

    fn flag(&self, number: u64, default: bool) -> bool {
        self.integer(number).map_or(default, |value| value != 0)
    }

    fn bytes(&self, number: u64) -> Option<&'a [u8]> {
        if let Bytes(range) = self.get(number)? { Some(&self.file[range.clone()]) } else { None }
    }

    fn text(&self, number: u64) -> Option<&'a str> {
        str::from_utf8(self.bytes(number)?).ok()
    }
}
