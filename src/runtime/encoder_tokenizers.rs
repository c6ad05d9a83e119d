//! WordPiece and Unigram, from the vocabulary in a GGUF file to the parts of a tokenizer.json.

use serde_json::{Map, Value, json};
use tokenizers::normalizers::Precompiled;

use crate::container::Problem;
use crate::error::catch_panic;
use crate::model::vocabulary::{SPACE, TokenType};

/// Gives the value of a key under `tokenizer.ggml`, or null.
type Keys<'a> = &'a dyn Fn(&str) -> Value;

/// BERT's WordPiece. GGUF marks the pieces that start a word, where tokenizer.json marks those that
/// continue one.
pub fn word_pieces(tokens: &[&str], get: Keys) -> Value {
    let kinds = get("token_type");
    let mut vocabulary = Map::new();
    for (id, &token) in tokens.iter().enumerate() {
        let is_piece = kinds[id].is_null() || kinds[id] == TokenType::Normal as u64;
        let spelling = match token.strip_prefix(SPACE) {
            Some(start) if is_piece => start.into(),
            None if is_piece && !token.starts_with('[') => format!("##{token}"),
            _ => token.into(),
        };
        vocabulary.insert(spelling, id.into());
    }
    let unknown = get("unknown_token_id").as_u64().unwrap_or(100) as usize;
    let lowercases = get("normalizer.lowercase") != false;
    json!({
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "lowercase": lowercases, "strip_accents": get("normalizer.strip_accents").as_bool(),
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "model": {
            "type": "WordPiece", "vocab": vocabulary, "unk_token": tokens.get(unknown),
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    })
}

/// SentencePiece's Unigram, which GGUF calls `t5`.
pub fn unigram(tokens: &[&str], get: Keys) -> Result<Value, Problem> {
    let scores = get("scores");
    let scored = |(id, token): (usize, &&str)| json!([token, scores[id].as_f64().unwrap_or(0.0)]);
    let mut steps = Vec::new();
    if get("remove_extra_whitespaces") == true {
        steps.push(json!({ "type": "WhitespaceSplit" }));
    }
    // Once the spaces are gone, only this prefix marks the start of a word.
    let has_prefix = get("add_space_prefix") == true || !steps.is_empty();
    let scheme = if has_prefix { "always" } else { "never" };
    steps.push(json!({ "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme }));
    Ok(json!({
        "normalizer": normalizer(get("precompiled_charsmap"))?,
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "model": {
            "type": "Unigram", "unk_id": get("unknown_token_id").as_u64().unwrap_or(2),
            "vocab": Vec::from_iter(tokens.iter().enumerate().map(scored)),
        },
    }))
}

fn normalizer(charsmap: Value) -> Result<Value, Problem> {
    // Some converters store the bytes as signed.
    let bytes = charsmap.as_array().into_iter().flatten().filter_map(Value::as_i64);
    let bytes: Vec<_> = bytes.map(|byte| byte as u8).collect();
    let Some(trie_len) = bytes.first_chunk().map(|&len| u32::from_le_bytes(len) as usize) else {
        return Ok(Value::Null);
    };
    // The parser allocates what the first word says.
    let parse = || Precompiled::from(&bytes).ok();
    let parsed = if trie_len < bytes.len() { catch_panic(parse).ok().flatten() } else { None };
    Ok(json!(parsed.ok_or("its tokenizer.ggml.precompiled_charsmap is damaged")?))
}
