//! Unigram vocabularies, as XLM-RoBERTa and the multilingual embedders have them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::draft::{TokenizerModel, VocabularyDraft};
use super::pre_tokenizer::steps_of;
use super::{PieceNormalizer, SPACE, Token, TokenType};
use crate::container::Problem;

/// The regex by which transformers' conversion of a SentencePiece model finds extra spaces.
const EXTRA_SPACES: &str = " {2,}";

/// Finds the settings of SentencePiece that do what the normalizer and the pre-tokenizer of a
/// tokenizer.json do.
pub fn normalizer_of(
    normalizer: &Value,
    pre_tokenizer: &Value,
    warnings: &mut Vec<String>,
) -> Result<PieceNormalizer, Problem> {
    let mut found = PieceNormalizer::default();
    let mut marks_spaces = false;
    let mut splits_at_white_space = false;
    for step in [normalizer, pre_tokenizer].into_iter().flat_map(steps_of) {
        let gives_one_space = step["content"] == " " || step["content"] == SPACE;
        match step["type"].as_str().unwrap_or_default() {
            "Precompiled" if found.charsmap.is_empty() => {
                let text = step["precompiled_charsmap"].as_str().unwrap_or_default();
                found.charsmap = BASE64_STANDARD.decode(text).map_err(|_| damaged_charsmap())?;
            }
            "Replace" if step["pattern"]["Regex"] == EXTRA_SPACES && gives_one_space => {
                found.removes_extra_spaces = true;
            }
            "Strip" => found.removes_extra_spaces = true,
            "WhitespaceSplit" => {
                found.removes_extra_spaces = true;
                splits_at_white_space = true;
            }
            "Metaspace" if step["replacement"] == SPACE => {
                marks_spaces = true;
                found.adds_space =
                    step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
            }
            other => return Err(format!("llama.cpp's Unigram has no step like its '{other}'")),
        }
    }
    if !marks_spaces {
        return Err("llama.cpp's Unigram needs a Metaspace, which marks the spaces".into());
    }
    // A charsmap turns other white space into spaces.
    if splits_at_white_space && found.charsmap.is_empty() {
        warnings.push("the tokenizer takes tabs and line breaks for spaces, and llama.cpp does not without a Precompiled normalizer".into());
    }
    Ok(found)
}

/// Refuses a normalizer that llama.cpp would not load, or would apply differently.
pub fn check(normalizer: &PieceNormalizer) -> Result<(), Problem> {
    if normalizer.removes_extra_spaces && !normalizer.adds_space {
        return Err(
            "it removes extra spaces but puts none before a text, and llama.cpp's Unigram would"
                .into(),
        );
    }
    if normalizer.charsmap.is_empty() {
        return Ok(());
    }
    // A charsmap is the size of its trie, the trie, and then the replacements, which end in NULs.
    match normalizer.charsmap.split_first_chunk() {
        Some((&size, rest @ [.., 0])) if (u32::from_le_bytes(size) as usize) < rest.len() => Ok(()),
        _ => Err(damaged_charsmap()),
    }
}

fn damaged_charsmap() -> Problem {
    "its precompiled_charsmap is damaged".into()
}

/// XLM-RoBERTa has fairseq's ids, and not those of its SentencePiece model: `<s> <pad> </s> <unk>`
/// take the place of the model's first three pieces, and `<mask>` follows its last.
pub fn with_fairseq_ids(draft: VocabularyDraft) -> Result<VocabularyDraft, Problem> {
    const REPLACED: usize = 3;
    let TokenizerModel::Unigram { scores, normalizer } = draft.model else {
        return Err("it is not a Unigram model, as XLM-RoBERTa's is".into());
    };
    let control = |text: &str| (Token::new(text, TokenType::Control), 0.0);
    let unknown = (Token::new("<unk>", TokenType::Unknown), 0.0);
    let own = draft.trained.into_iter().map(|(_, token)| token).zip(scores).skip(REPLACED);

    let mut pieces = vec![control("<s>"), control("<pad>"), control("</s>"), unknown];
    pieces.extend(own);
    pieces.push(control("<mask>"));
    let (tokens, scores): (Vec<_>, _) = pieces.into_iter().unzip();
    let model = TokenizerModel::Unigram { scores, normalizer };
    Ok(VocabularyDraft::new(tokens.into_iter().enumerate(), model).with_roberta_defaults())
}
