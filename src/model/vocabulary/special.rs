//! Finds the BOS, the EOS and the other special tokens, which several files of a folder may name.

use std::collections::HashSet;
use std::slice;

use super::draft::{TextFrame, TokenizerModel, VocabularyDraft};
use super::folder::{TokenizerFolder, text_of};
use super::{SpecialTokens, Token, TokenType};
use crate::container::checkpoint::json::Json;
use crate::container::checkpoint::setting::Setting;
use crate::error::some_of;
use crate::error::terms::OVERRIDE_KV;

const ROLES: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];

/// The tokens at which llama.cpp stops generating because of their text alone, so that they need no
/// GGUF key.
const KNOWN_STOPS: [&str; 12] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

/// Marks each token that the settings name as a control token. transformers treats those as special
/// even if they are not listed as added.
pub fn mark_as_control(tokens: &mut [Token], draft: &VocabularyDraft, folder: &TokenizerFolder) {
    let lists = ["additional_special_tokens", "extra_special_tokens"];
    let listed = lists.into_iter().filter_map(|key| folder.settings[key].as_array()).flatten();
    let named = ROLES.into_iter().filter_map(|role| setting(folder, role).or(default(draft, role)));
    let special: HashSet<_> = listed.filter_map(text_of).chain(named).collect();
    for Token { text, kind } in tokens {
        if matches!(kind, TokenType::Normal | TokenType::UserDefined) && special.contains(&**text) {
            *kind = TokenType::Control;
        }
    }
}

pub fn find(
    tokens: &[Token],
    draft: &VocabularyDraft,
    folder: &TokenizerFolder,
    may_generate: bool,
    warnings: &mut Vec<String>,
) -> SpecialTokens {
    let id_of = |text: &str| tokens.iter().position(|token| token.text == text);
    let named = |role: &str| {
        let by_id = || ids_in(folder.config(&format!("{role}_token_id")), tokens).next();
        let by_default = || default(draft, role).and_then(id_of);
        setting(folder, role).and_then(id_of).or_else(by_id).or_else(by_default)
    };
    let frame = draft.frame.as_ref();
    warnings.extend(frame.and_then(too_long));
    // The tokens that the post-processor really puts around a text take precedence over the BOS and
    // EOS that the settings name.
    let first = frame.and_then(|frame| id_of(frame.before.first()?));
    let last = frame.and_then(|frame| id_of(frame.after.last()?));

    let is_word_piece = matches!(draft.model, TokenizerModel::WordPiece { .. });
    let generates = may_generate && !is_word_piece && !folder.is_of_embedder();
    let (bos, eos, separator) = if is_word_piece {
        let separator = last.or_else(|| named("sep"));
        (first.or_else(|| named("cls")), separator, separator)
    } else if generates {
        (first.or_else(|| named("bos")), named("eos").or(last), named("sep"))
    } else {
        (first.or_else(|| named("bos")), last.or_else(|| named("eos")), named("sep"))
    };
    // RoBERTa has two tokens between the texts of a pair, and llama.cpp takes the first for the EOS.
    let second_between = frame.and_then(|frame| id_of(frame.between.get(1)?));
    let stops: Vec<_> = named("eos").into_iter().chain(ids_in(folder.stop_ids(), tokens)).collect();
    warnings.extend(unusable_stops(folder.stop_ids(), tokens));
    let eos = eos.or(stops.first().copied());
    let [eot, eom] = further_stops(&stops, eos, tokens, warnings);

    let adds = |key: &str, framed: Option<usize>, usually| match frame {
        Some(_) => framed.is_some(),
        None => folder.settings[key].as_bool().unwrap_or(usually),
    };
    let usually_starts =
        matches!(draft.model, TokenizerModel::ScoredPieces { .. } | TokenizerModel::Unigram { .. });
    let appends_eos = eos.is_some() && adds("add_eos_token", last, false);
    // Fine-tunes often leave `add_eos_token` on. llama.cpp's programs then abort, or end each prompt
    // before its answer.
    if appends_eos && generates {
        warnings.push(format!(
            "the tokenizer ends every text with an EOS, which llama.cpp cannot generate from, so the file does not; for an embedding model, pass {OVERRIDE_KV} tokenizer.ggml.add_eos_token=bool:true"
        ));
    }
    SpecialTokens {
        bos,
        eos,
        eot,
        eom,
        unknown: named("unk"),
        separator: second_between.or(separator),
        padding: named("pad"),
        mask: named("mask"),
        adds_bos: bos.is_some() && adds("add_bos_token", first, usually_starts),
        adds_eos: appends_eos && !generates,
        adds_separator: second_between.is_some(),
        marks_second_text: frame.map_or(is_word_piece, |frame| frame.marks_second_text),
    }
}

fn setting<'a>(folder: &'a TokenizerFolder, role: &str) -> Option<&'a str> {
    text_of(&folder.settings[format!("{role}_token").as_str()])
}

fn default<'a>(draft: &'a VocabularyDraft, role: &str) -> Option<&'a str> {
    draft.defaults.iter().find(|(own, _)| *own == role).map(|(_, text)| text.as_str())
}

/// Returns the valid token ids in a config's value. That is one id or a list, and often has an id
/// such as -1 for none.
fn ids_in(value: &Json, tokens: &[Token]) -> impl Iterator<Item = usize> {
    listed(value).iter().filter_map(usize::from_json).filter(|&id| id < tokens.len())
}

fn listed(value: &Json) -> &[Json] {
    value.as_array().map_or(slice::from_ref(value), Vec::as_slice)
}

/// A warning if `eos_token_id` has ids beyond the vocabulary.
fn unusable_stops(ids: &Json, tokens: &[Token]) -> Option<String> {
    let means_none = |id: &Json| id.is_null() || id.as_f64().is_some_and(|id| id < 0.0);
    let is_lost = |id: &&Json| !means_none(id) && ids_in(id, tokens).next().is_none();
    let lost: Vec<_> = listed(ids).iter().filter(is_lost).map(Json::to_string).collect();
    (!lost.is_empty()).then(|| {
        format!("eos_token_id has {}, which is no id of a token, and is left out", some_of(&lost))
    })
}

/// A warning if the post-processor adds several tokens at one end.
fn too_long(TextFrame { before, after, .. }: &TextFrame) -> Option<String> {
    let lost = before.iter().skip(1).chain(after.iter().rev().skip(1));
    let lost: Vec<_> = lost.map(|text| format!("'{text}'")).collect();
    (!lost.is_empty()).then(|| {
        format!(
            "llama.cpp adds only one token at each end of a text, and so not {}",
            some_of(&lost)
        )
    })
}

/// The tokens that must never be generated, such as Gemma 4's placeholders for images and audio.
pub fn suppressed(
    tokens: &[Token],
    folder: &TokenizerFolder,
    warnings: &mut Vec<String>,
) -> Vec<usize> {
    let ids: Vec<_> = ids_in(folder.suppressed_ids(), tokens).collect();
    if !ids.is_empty() {
        let biases: Vec<_> = ids.iter().map(|id| format!("-l {id}-inf")).collect();
        warnings.push(format!(
            "the model's suppress_tokens take a llama.cpp after build 9222; give an older one {}",
            biases.join(" ")
        ));
    }
    ids
}

/// Chooses the EOT and the EOM token, which are the only stop tokens besides the EOS that a GGUF
/// file has keys for.
fn further_stops(
    stops: &[usize],
    eos: Option<usize>,
    tokens: &[Token],
    warnings: &mut Vec<String>,
) -> [Option<usize>; 2] {
    let mut seen: HashSet<_> = eos.into_iter().collect();
    let needs_key = |&id: &usize| seen.insert(id) && !KNOWN_STOPS.contains(&&*tokens[id].text);
    let mut further = stops.iter().copied().filter(needs_key);
    let kept = [further.next(), further.next()];
    let lost: Vec<_> = further.map(|id| format!("'{}'", tokens[id].text)).collect();
    if !lost.is_empty() {
        let lost = some_of(&lost);
        warnings.push(format!(
            "a GGUF file names at most three tokens that end generation, so llama.cpp may not stop at {lost}"
        ));
    }
    kept
}
