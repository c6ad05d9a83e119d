//! A tokenizer: from a tokenizer.json, or put together from the vocabulary in a GGUF file.

use std::collections::HashSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::container::gguf::Metadata;
use crate::container::{Container, Problem};
use crate::error::terms::TOKENIZER;
use crate::error::{Error, Result, catch_panic};
use crate::io::read_text;
use crate::model::vocabulary::{LARGEST_TOKENIZER, PreTokenizer, SPACE, TOKENIZER_JSON, TokenType};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The token that starts every text, if the model has one.
    pub start: Option<u32>,
}

impl Tokenizer {
    /// The one at the `given` path, or else the model's own.
    pub fn open(model: &Container, given: Option<&Path>) -> Result<Self> {
        let remedy = format!("pass the model's tokenizer.json with {TOKENIZER}");
        let (path, own) = match model {
            Container::Gguf(model) if given.is_none() => {
                let blame = |problem| Error::input(&model.path, format!("{problem}; {remedy}"));
                return from_gguf(&model.metadata).map_err(blame);
            }
            Container::Checkpoint(model) => (&*model.path, model.side_file(TOKENIZER_JSON)),
            _ => (Path::new(""), None),
        };
        let given =
            given.map(|path| if path.is_dir() { path.join(TOKENIZER_JSON) } else { path.into() });
        let missing = || Error::input(path, format!("it has no {TOKENIZER_JSON}; {remedy}"));
        let path = given.or(own.filter(|it| it.exists())).ok_or_else(missing)?;
        from_json(&read_text(&path, LARGEST_TOKENIZER)?)
            .map_err(|problem| Error::input(&path, problem))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Problem> {
        Ok(self.start.into_iter().chain(encode(&self.inner, text, false)?).collect())
    }

    /// For a text of requant's own, in which control tokens are meant as such.
    pub fn encode_with_controls(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let mut inner = self.inner.clone();
        inner.set_encode_special_tokens(false);
        Self { inner, ..*self }.encode(text)
    }
}

/// The crate panics on some damaged tokenizers, here and as it reads one.
fn encode(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    with_specials: bool,
) -> Result<Vec<u32>, Problem> {
    let encoding = catch_panic(|| {
        tokenizer.encode_fast(text, with_specials).map_err(|error| error.to_string())
    });
    encoding
        .flatten()
        .map(|it| it.get_ids().into())
        .map_err(|problem| format!("the tokenizer fails: {problem}"))
}

fn from_json(json: &str) -> Result<Tokenizer, Problem> {
    let read = || {
        let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
        tokenizer.with_padding(None).with_truncation(None)?;
        // What looks like a control token in a text is text.
        tokenizer.set_encode_special_tokens(true);
        Ok::<_, tokenizers::Error>(tokenizer)
    };
    let tokenizer = catch_panic(|| read().map_err(|error| error.to_string())).flatten();
    let tokenizer =
        tokenizer.map_err(|problem| format!("it holds no sound tokenizer ({problem})"))?;
    let [plain, framed] = [false, true].map(|with_specials| encode(&tokenizer, "a", with_specials));
    let (plain, framed) = (plain?, framed?);
    let start = framed.first().filter(|&first| Some(first) != plain.first()).copied();
    Ok(Tokenizer { inner: tokenizer, start })
}

fn from_gguf(metadata: &Metadata) -> Result<Tokenizer, Problem> {
    let get = |key: &str| {
        metadata
            .get(&format!("tokenizer.ggml.{key}"))
            .map_or(Value::Null, |it| it.to_json(usize::MAX))
    };
    let (tokens, kinds) = (get("tokens"), get("token_type"));
    let tokens: Vec<_> = tokens
        .as_array()
        .ok_or("it has no vocabulary")?
        .iter()
        .map(|it| it.as_str().unwrap_or_default())
        .collect();
    let (mut json, usually_starts) = match get("model").as_str().unwrap_or_default() {
        "gpt2" => byte_pairs(get("pre").as_str().unwrap_or("default"), get("merges"))?,
        "llama" => {
            (sentence_pieces(&tokens, &get("scores"), get("add_space_prefix") != false), true)
        }
        "gemma4" => (gemma4(get("merges")), true),
        other => return Err(format!("requant does not know its tokenizer '{other}'")),
    };
    json["model"]["vocab"] = tokens
        .iter()
        .zip(0..)
        .map(|(token, id)| (token.to_string(), json!(id)))
        .collect::<Map<_, _>>()
        .into();
    let is_control = |id: usize| kinds[id] == TokenType::Control as u64;
    let added = tokens
        .iter()
        .enumerate()
        .filter(|&(id, _)| is_control(id) || kinds[id] == TokenType::UserDefined as u64)
        .map(|(id, token)| {
            json!({ "id": id, "content": token, "special": is_control(id), "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false })
        });
    json["added_tokens"] = added.collect();

    let starts = get("add_bos_token").as_bool().unwrap_or(usually_starts);
    let start = starts.then(|| get("bos_token_id").as_u64().unwrap_or(1) as u32);
    Ok(Tokenizer { start, ..from_json(&json.to_string())? })
}

/// A GGUF file names the rule that cuts text into words, and llama.cpp knows it by that name.
fn byte_pairs(name: &str, merges: Value) -> Result<(Value, bool), Problem> {
    let unknown = || format!("requant does not know its pre-tokenizer '{name}'");
    let rule = PreTokenizer::named(name).ok_or_else(unknown)?;
    let split = |pattern| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let steps: Vec<_> = rule.patterns.iter().map(split).chain([bytes]).collect();
    let json = json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "model": { "type": "BPE", "merges": merges, "ignore_merges": rule.ignores_merges },
    });
    Ok((json, rule.adds_bos))
}

/// Merges of characters over the whole text, with SentencePiece's sign for a space.
fn gemma4(merges: Value) -> Value {
    json!({
        "normalizer": { "type": "Replace", "pattern": { "String": " " }, "content": SPACE },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true },
    })
}

/// SentencePiece joins the two neighbours that make the piece with the best score. As merges,
/// that is every way to cut each piece in two, in the order of the scores.
fn sentence_pieces(tokens: &[&str], scores: &Value, adds_space: bool) -> Value {
    let known: HashSet<_> = tokens.iter().copied().collect();
    let mut ranked: Vec<_> = tokens
        .iter()
        .enumerate()
        .map(|(id, token)| (scores[id].as_f64().unwrap_or(0.0), token))
        .collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let cuts = ranked
        .iter()
        .flat_map(|(_, token)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges: Vec<_> =
        cuts.filter(|(left, right)| known.contains(left) && known.contains(right)).collect();
    let space = adds_space.then(|| json!({ "type": "Prepend", "prepend": SPACE }));
    let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": SPACE });
    json!({
        "normalizer": { "type": "Sequence", "normalizers": space.into_iter().chain([replace]).collect::<Vec<_>>() },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true },
    })
}
