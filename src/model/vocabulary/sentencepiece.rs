//! Reads a tokenizer.model, whose schema is SentencePiece's `sentencepiece_model.proto`.

use std::ops::Range;
use std::path::Path;

use super::draft::{TokenizerModel, VocabularyDraft};
use super::{PieceNormalizer, SPACE, Token, TokenType};
use crate::container::protobuf::WireValue::{Bytes, Fixed32, Varint};
use crate::container::protobuf::{Wire, WireValue};
use crate::container::{Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::Source;

// The numbers of the protobuf fields. These first ones are of the message `ModelProto`.
const PIECES: u64 = 1;
const TRAINER_SPEC: u64 = 2;
const NORMALIZER_SPEC: u64 = 3;
// The fields of the message `SentencePiece`.
const PIECE: u64 = 1;
const SCORE: u64 = 2;
const TYPE: u64 = 3;
// The fields of the message `TrainerSpec`.
const MODEL_TYPE: u64 = 3;
const TREAT_WHITESPACE_AS_SUFFIX: u64 = 24;
const BYTE_FALLBACK: u64 = 35;
const UNK_PIECE: u64 = 45;
const BOS_PIECE: u64 = 46;
const EOS_PIECE: u64 = 47;
const PAD_PIECE: u64 = 48;
// The fields of the message `NormalizerSpec`.
const PRECOMPILED_CHARSMAP: u64 = 2;
const ADD_DUMMY_PREFIX: u64 = 3;
const REMOVE_EXTRA_WHITESPACES: u64 = 4;
const ESCAPE_WHITESPACES: u64 = 5;

/// Values of `model_type`.
const UNIGRAM: i64 = 1;
const BPE: i64 = 2;

pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<VocabularyDraft> {
    let file = Source::open(path)?;
    let draft = match explain_non_model(&file) {
        Some(problem) => Err(problem.into()),
        // A tiktoken file may be called tokenizer.model too. Its first line is "!" in base64, and
        // that token's rank.
        None if file.starts_with(b"IQ== 0") => Err(
            "it is a tiktoken file, not SentencePiece's; put the model's tokenizer.json beside it"
                .into(),
        ),
        None => parse(&file, warnings),
    };
    file.check()?;
    draft.map_err(|problem| Error::input(path, problem))
}

fn parse(file: &[u8], warnings: &mut Vec<String>) -> Result<VocabularyDraft, Problem> {
    let mut tokens = Vec::new();
    let mut scores = Vec::new();
    let mut trainer = None;
    let mut normalizer = None;
    for field in ProtoFields::read(file, 0..file.len())?.fields {
        match field {
            (PIECES, Bytes(range)) => {
                let (token, score) = piece(&ProtoFields::read(file, range)?)?;
                tokens.push(token);
                scores.push(score);
            }
            (TRAINER_SPEC, Bytes(range)) => trainer = Some(ProtoFields::read(file, range)?),
            (NORMALIZER_SPEC, Bytes(range)) => normalizer = Some(ProtoFields::read(file, range)?),
            _ => {}
        }
    }
    // These two fields come last, so they are missing from a file that was truncated between two
    // fields.
    let (trainer, normalizer) =
        trainer.zip(normalizer).ok_or("the file is truncated, or is no SentencePiece model")?;
    let model_type = trainer.integer(MODEL_TYPE).unwrap_or(UNIGRAM);
    check_algorithm(model_type, &trainer, &normalizer)?;

    let normalizer = PieceNormalizer {
        charsmap: normalizer.bytes(PRECOMPILED_CHARSMAP).unwrap_or_default().into(),
        adds_space: normalizer.flag(ADD_DUMMY_PREFIX, true),
        removes_extra_spaces: normalizer.flag(REMOVE_EXTRA_WHITESPACES, true),
    };
    let model = if model_type == UNIGRAM {
        TokenizerModel::Unigram { scores, normalizer }
    } else {
        warn_of_normalizer(&normalizer, warnings);
        TokenizerModel::ScoredPieces { scores, adds_space: normalizer.adds_space }
    };
    let text_at = |field, usual| trainer.text(field).unwrap_or(usual).to_owned();
    let defaults = [
        ("unk", text_at(UNK_PIECE, "<unk>")),
        ("bos", text_at(BOS_PIECE, "<s>")),
        ("eos", text_at(EOS_PIECE, "</s>")),
        ("pad", text_at(PAD_PIECE, "<pad>")),
    ];
    Ok(VocabularyDraft {
        defaults: defaults.into(),
        ..VocabularyDraft::new(tokens.into_iter().enumerate(), model)
    })
}

fn piece(message: &ProtoFields) -> Result<(Token, f32), Problem> {
    let text = message.text(PIECE).ok_or("the file is damaged: a piece has no UTF-8 text")?;
    let score = if let Some(Fixed32(bytes)) = message.get(SCORE) {
        f32::from_le_bytes(*bytes)
    } else {
        0.0
    };
    let kind = match message.integer(TYPE).unwrap_or(1) {
        1 => TokenType::Normal,
        2 => TokenType::Unknown,
        3 => TokenType::Control,
        // llama.cpp spells every space with this piece, so it has to be a normal token even if the
        // file calls it user-defined.
        4 if text == SPACE => TokenType::Normal,
        4 => TokenType::UserDefined,
        5 => TokenType::Unused,
        6 => TokenType::Byte,
        other => {
            return Err(format!("the file is damaged: the piece '{text}' has the type {other}"));
        }
    };
    Ok((Token::new(text, kind), score))
}

fn check_algorithm(
    model_type: i64,
    trainer: &ProtoFields,
    normalizer: &ProtoFields,
) -> Result<(), Problem> {
    let byte_fallback = trainer.flag(BYTE_FALLBACK, false);
    let treat_whitespace_as_suffix = trainer.flag(TREAT_WHITESPACE_AS_SUFFIX, false);
    let escape_whitespaces = normalizer.flag(ESCAPE_WHITESPACES, true);
    let problem = match model_type {
        BPE if !byte_fallback => "it has no byte_fallback, which llama.cpp's SentencePiece needs",
        UNIGRAM if byte_fallback => "it has byte_fallback, which llama.cpp's Unigram lacks",
        BPE | UNIGRAM if treat_whitespace_as_suffix || !escape_whitespaces => {
            "requant knows no tokenizer of llama.cpp that has its treatment of spaces"
        }
        BPE | UNIGRAM => return Ok(()),
        _ => {
            "it takes whole words or characters, and requant converts only BPE, WordPiece and Unigram"
        }
    };
    Err(problem.into())
}

/// llama.cpp has a normalizer only for Unigram.
fn warn_of_normalizer(normalizer: &PieceNormalizer, warnings: &mut Vec<String>) {
    let mut steps = Vec::new();
    if !normalizer.charsmap.is_empty() {
        steps.push("normalizes Unicode");
    }
    if normalizer.removes_extra_spaces {
        steps.push("removes extra spaces");
    }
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
        let mut wire = Wire::new(file, range);
        let mut fields = Vec::new();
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
