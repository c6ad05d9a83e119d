//! Reads the files from before tokenizer.json: GPT-2's vocab.json and merges.txt, and BERT's vocab.txt.

use std::collections::HashMap;
use std::path::Path;

use super::draft::{TokenizerModel, VocabularyDraft};
use super::folder::TokenizerFolder;
use super::{LARGEST_TOKENIZER, Token, TokenType};
use crate::container::explain_non_model;
use crate::error::{Error, Result};
use crate::io::read_text;

pub fn read_byte_pairs(
    path: &Path,
    folder: &mut TokenizerFolder,
    architecture: &str,
) -> Result<VocabularyDraft> {
    let ids: HashMap<String, usize> = serde_json::from_str(&read(path)?)
        .map_err(|error| Error::input(path, format!("it is not a valid vocabulary ({error})")))?;
    let missing = || Error::input(path, "its folder has no merges.txt, which BPE needs");
    let merges = read_merges(&folder.find("merges.txt")?.ok_or_else(missing)?, &ids)?;
    let is_roberta = folder.has_class("RobertaTokenizer", "roberta");
    // RoBERTa cuts words as GPT-2 does.
    let pre_tokenizer = pre_tokenizer(folder, if is_roberta { "gpt2" } else { architecture });
    let model = TokenizerModel::BytePairs { merges, pre_tokenizer, ignores_merges: false };
    let trained = ids.into_iter().map(|(text, id)| (id, Token::new(text, TokenType::Normal)));
    let draft = VocabularyDraft::new(trained, model);
    if is_roberta {
        return Ok(draft.with_roberta_defaults());
    }
    let defaults = ["bos", "eos", "unk"].map(|role| (role, "<|endoftext|>".into()));
    Ok(VocabularyDraft { defaults: defaults.into(), ..draft })
}

pub fn read_word_pieces(path: &Path) -> Result<VocabularyDraft> {
    let model =
        TokenizerModel::WordPiece { prefix: "##".into(), lowercases: true, strips_accents: None };
    let text = read(path)?;
    Ok(VocabularyDraft::new(
        text.lines().map(|line| Token::new(line, TokenType::Normal)).enumerate(),
        model,
    ))
}

/// Reads a text file, and refuses a Git LFS pointer, which would otherwise pass for a short list of
/// tokens.
fn read(path: &Path) -> Result<String> {
    let text = read_text(path, LARGEST_TOKENIZER)?;
    match explain_non_model(text.as_bytes()) {
        Some(problem) => Err(Error::input(path, problem)),
        None => Ok(text),
    }
}

fn read_merges(path: &Path, ids: &HashMap<String, usize>) -> Result<Vec<String>> {
    let makes_token = |(left, right)| ids.contains_key(&format!("{left}{right}"));
    let text = read(path)?;
    let lines = text.lines().zip(1usize..);
    let merges = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with("#version"));
    let checked = merges.map(|(line, number)| {
        if line.split_once(' ').is_some_and(makes_token) {
            Ok(line.into())
        } else {
            Err(Error::input(
                path,
                format!("line {number} is not a pair that merges into a token of vocab.json"),
            ))
        }
    });
    checked.collect()
}

/// Chooses the pre-tokenizer, which these files do not name. As in transformers, it follows from
/// the tokenizer's class, or else from the model's family.
fn pre_tokenizer(folder: &TokenizerFolder, architecture: &str) -> Option<&'static str> {
    if folder.settings["add_prefix_space"] == true {
        return None;
    }
    match (folder.tokenizer_class(), architecture) {
        (
            Some("GPT2Tokenizer" | "GPTNeoXTokenizer" | "CodeGenTokenizer" | "RobertaTokenizer"),
            _,
        )
        | (None, "gpt2" | "gptneox" | "starcoder") => Some("gpt-2"),
        (Some("Qwen3_5Tokenizer"), _) | (None | Some("Qwen2Tokenizer"), "qwen35" | "qwen35moe") => {
            Some("qwen35")
        }
        (Some("Qwen2Tokenizer"), _) => Some("qwen2"),
        (None, _) if architecture.starts_with("qwen") => Some("qwen2"),
        _ => None,
    }
}
