//! The vocabulary of a file from before GGUF, which has tokens but no merges and no special ones.

use std::collections::BTreeMap;
use std::path::Path;

use super::import::{VocabularyTarget, from_path};
use super::{Algorithm, SPACE, SpecialTokens, Token, TokenType, Vocabulary, tokens};
use crate::container::Problem;
use crate::container::checkpoint::Overlay;
use crate::container::ggml::{Dialect, Ggml};
use crate::error::terms::{PRE_TOKENIZER, TOKENIZER};
use crate::error::{Error, Result};

/// What SentencePiece prints for its unknown piece.
const UNKNOWN: &str = " \u{2047} ";
/// The score that Llama's converter gave to the tokens from added_tokens.json, which come last.
const ADDED_SCORE: f32 = -1000.0;
const BOS: usize = 1;
const EOS: usize = 2;

/// Takes the vocabulary from `tokenizer`, which has to agree with the file's tokens. Only Llama's
/// can be rebuilt from the file alone.
pub fn from_ggml(
    file: &Ggml,
    tokenizer: Option<&Path>,
    pre_tokenizer: Option<&str>,
    warnings: &mut Vec<String>,
) -> Result<Vocabulary> {
    let Some(path) = tokenizer else {
        let remedy = format!("pass the model's tokenizer.json or its folder with {TOKENIZER}");
        let own = from_pieces(file, warnings)
            .map_err(|problem| Error::input(file.path(), format!("{problem}; {remedy}")))?;
        if pre_tokenizer.is_some() {
            let problem = format!("{PRE_TOKENIZER} applies only to a vocabulary of byte-level BPE");
            return Err(Error::Usage(problem));
        }
        return Ok(own);
    };
    let target = VocabularyTarget {
        len: file.tokens.len(),
        architecture: file.dialect.name(),
        pre_tokenizer,
        generates: true,
    };
    let vocabulary = from_path(path, &Overlay::default(), target, warnings)?;
    check_agrees(&vocabulary.tokens, file).map_err(|problem| Error::input(path, problem))?;
    if vocabulary.special.eos.is_none() {
        warnings.push(format!(
            "the tokenizer names no EOS token, so llama.cpp may not stop; give {TOKENIZER} a folder that also has tokenizer_config.json"
        ));
    }
    Ok(vocabulary)
}

/// Checks that a tokenizer has the file's tokens, by comparing only ASCII letters and digits.
/// Converters differ in how they spell spaces, bytes and special tokens.
fn check_agrees(tokens: &[Token], file: &Ggml) -> Result<(), Problem> {
    fn letters(text: &[u8]) -> impl Iterator<Item = &u8> {
        text.iter().filter(|byte| byte.is_ascii_alphanumeric())
    }
    for (id, (Token { text, kind }, own)) in tokens.iter().zip(&file.tokens).enumerate() {
        let is_comparable = *kind == TokenType::Normal && letters(own).next().is_some();
        if is_comparable && !letters(text.as_bytes()).eq(letters(own)) {
            let own = String::from_utf8_lossy(own);
            return Err(format!(
                "its token {id} is '{text}', but the model's is '{own}'; it belongs to another model"
            ));
        }
    }
    Ok(())
}

/// Rebuilds Llama's vocabulary from the file. Its converter wrote each piece as SentencePiece
/// prints it: with plain spaces, a byte as itself, and a control token as nothing.
fn from_pieces(file: &Ggml, warnings: &mut Vec<String>) -> Result<Vocabulary, Problem> {
    if file.dialect != Dialect::Llama {
        return Err(format!("a {} file has no merges, and GGUF needs them", file.dialect.name()));
    }
    let is_all_bytes =
        |run: &[Vec<u8>]| run.iter().zip(0..=255).all(|(token, byte)| *token == [byte]);
    let first_byte = file.tokens.windows(256).position(is_all_bytes);
    let first_byte =
        first_byte.ok_or("its tokens are not SentencePiece's, with one for each byte")?;
    let added = file.scores.iter().rev().take_while(|&&score| score == ADDED_SCORE).count();
    let token = |(id, bytes): (usize, &Vec<u8>)| {
        if (first_byte..first_byte + 256).contains(&id) {
            return Ok(Token::new(format!("<0x{:02X}>", id - first_byte), TokenType::Byte));
        }
        let text = str::from_utf8(bytes).map_err(|_| format!("its token {id} is not UTF-8"))?;
        Ok(match (id, text) {
            (_, UNKNOWN) | (0, "<unk>") => Token::new("<unk>", TokenType::Unknown),
            (BOS, "" | "<s>") => Token::new("<s>", TokenType::Control),
            (EOS, "" | "</s>") => Token::new("</s>", TokenType::Control),
            (_, "") => Token::new(format!("<control{id}>"), TokenType::Control),
            _ if id + added >= file.tokens.len() => Token::new(text, TokenType::UserDefined),
            _ => Token::new(text.replace(' ', SPACE), TokenType::Normal),
        })
    };
    let tokens = file.tokens.iter().enumerate().map(token).collect::<Result<Vec<_>, Problem>>()?;
    tokens::check_distinct(&tokens)?;
    if [BOS, EOS].iter().any(|&id| tokens[id].kind != TokenType::Control) {
        return Err(format!("its tokens {BOS} and {EOS} are not Llama's BOS and EOS"));
    }

    let mut scores = file.scores.clone();
    if scores.is_empty() {
        warnings.push(format!(
            "the file has no scores for its tokens, so they merge in the order of their ids, and runs of spaces may get other tokens than in training; {TOKENIZER} supplies the scores"
        ));
        scores.extend((0..tokens.len()).map(|id| -(id as f32)));
    }
    let special = SpecialTokens {
        bos: Some(BOS),
        eos: Some(EOS),
        eot: None,
        eom: None,
        unknown: tokens.iter().position(|token| token.kind == TokenType::Unknown),
        separator: None,
        padding: None,
        mask: None,
        adds_bos: true,
        adds_eos: false,
        adds_separator: false,
        marks_second_text: false,
    };
    Ok(Vocabulary {
        suppressed: Vec::new(),
        tokens,
        algorithm: Algorithm::SentencePiece { scores, adds_space: true },
        special,
        segments: None,
        chat_templates: BTreeMap::new(),
        files: Vec::new(),
    })
}
