//! A tokenizer: put together from the vocabulary that a GGUF file has or would get, or read from a
//! tokenizer.json.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::encoder_tokenizers::{unigram, word_pieces};
use crate::container::checkpoint::Overlay;
use crate::container::gguf::Metadata;
use crate::container::{Container, Problem};
use crate::error::terms::TOKENIZER;
use crate::error::{Error, Result, catch_panic};
use crate::io::read_text;
use crate::model::vocabulary::{
    self, ChatTemplate, LARGEST_TOKENIZER, PreTokenizer, SPACE, TOKENIZER_JSON, TokenType,
    Vocabulary, VocabularyTarget,
};
use crate::model::{Purpose, Transformer};

/// The mark that breaks up a control token in a user's text. It is a noncharacter, which Unicode
/// reserves for a program's own use.
const ESCAPE: char = '\u{fdd0}';

pub struct Tokenizer {
    /// The tokenizer that treats a control token in the text as plain text.
    inner: tokenizers::Tokenizer,
    /// A copy of `inner` that parses control tokens, made on first use.
    with_controls: OnceCell<tokenizers::Tokenizer>,
    /// The text of each control token, by its id.
    controls: HashMap<u32, String>,
    /// The BOS token, if the model starts every text with one.
    pub start: Option<u32>,
    pub frame: Frame,
    /// The chat template that the conversion of a checkpoint would write, with its BOS and EOS.
    converted_template: Option<ChatTemplate>,
}

/// The special tokens around the input of an embedder or a reranker, such as `[CLS]` and `[SEP]`.
pub struct Frame {
    pub before: Vec<u32>,
    /// Between a query and its document.
    pub between: Vec<u32>,
    pub after: Vec<u32>,
    /// What a reranker that is a decoder reads instead, with `{query}` and `{document}` in it.
    pub prompt: Option<String>,
}

impl Tokenizer {
    /// Opens the tokenizer at the `given` path, or else the one in the model's `container`.
    ///
    /// A folder gives the tokens that its GGUF file would, so that an imatrix or a comparison is the
    /// same from either. If its tokenizer.json does not convert, that is run as it is.
    pub fn open(container: &Container, model: &Transformer, given: Option<&Path>) -> Result<Self> {
        let remedy = format!("pass the model's tokenizer.json with {TOKENIZER}");
        let target = VocabularyTarget {
            len: model.embedding().weights.rows,
            architecture: model.family.architecture,
            pre_tokenizer: None,
            generates: model.purpose() == Purpose::Generating,
        };
        // The warnings are about llama.cpp, and are for a conversion to give.
        let warnings = &mut Vec::new();
        let (vocabulary, tokenizer_json) = match (given, container) {
            (Some(path), _) if !path.is_dir() && vocabulary::is_tokenizer_json(path) => {
                return from_file(path);
            }
            (Some(path), _) => (
                vocabulary::from_path(path, &Overlay::default(), target, warnings),
                Some(path.join(TOKENIZER_JSON)),
            ),
            (None, Container::Checkpoint(checkpoint)) => (
                vocabulary::from_checkpoint(checkpoint, target, warnings),
                checkpoint.side_file(TOKENIZER_JSON),
            ),
            (None, Container::Gguf(gguf)) => {
                let blame = |problem| Error::input(&gguf.path, format!("{problem}; {remedy}"));
                return from_gguf(&gguf.metadata).map_err(blame);
            }
            (None, _) => return Err(Error::input(container.path(), remedy)),
        };
        let path = given.unwrap_or(container.path());
        let converted = vocabulary.and_then(|vocabulary| from_vocabulary(&vocabulary, path));
        match (converted, tokenizer_json.filter(|path| path.exists())) {
            // The chat template stays the model's, whichever tokenizer is given.
            (Ok(tokenizer), _) if given.is_some() => {
                Ok(Self { converted_template: None, ..tokenizer })
            }
            (Ok(tokenizer), _) => Ok(tokenizer),
            (Err(_), Some(path)) => from_file(&path),
            (Err(Error::Input { path, problem, .. }), None) => {
                // The advice after the cause is for a conversion, whose options do not apply.
                let cause = problem.split_once("; ").map_or(&*problem, |(cause, _)| cause);
                Err(Error::input(&path, format!("{cause}; {remedy}")))
            }
            (Err(error), None) => Err(error),
        }
    }

    /// The model's chat template, or None if it has none.
    pub fn chat_template(&self, model: &Container) -> Result<Option<ChatTemplate>> {
        match &self.converted_template {
            Some(template) => Ok(Some(template.clone())),
            None => ChatTemplate::of(model),
        }
    }

    /// Encodes one of requant's own texts, parsing its control tokens. BOS comes first if the model
    /// uses it.
    pub fn encode_with_controls(&self, text: &str) -> Result<Vec<u32>, Problem> {
        Ok(self.start.into_iter().chain(self.encode_piece(text, true)?).collect())
    }

    /// Encodes `text` with no BOS in front.
    pub fn encode_piece(&self, text: &str, parses_special: bool) -> Result<Vec<u32>, Problem> {
        if !parses_special {
            return encode(&self.inner, text, false);
        }
        let with_controls = self.with_controls.get_or_init(|| {
            let mut tokenizer = self.inner.clone();
            tokenizer.set_encode_special_tokens(false);
            tokenizer
        });
        encode(with_controls, text, false)
    }

    /// Puts [`ESCAPE`] inside each control token in `text`. [`Self::encode_escaped`] then reads
    /// those as plain text, and parses only the control tokens that a chat template adds.
    pub fn escape_controls(&self, text: &mut String) {
        for control in self.controls.values() {
            if text.contains(control) {
                let (first, rest) = control.split_at(control.ceil_char_boundary(1));
                *text = text.replace(control, &format!("{first}{ESCAPE}{rest}"));
            }
        }
    }

    /// Encodes a rendered chat. Escaped control tokens become plain text, and all others are
    /// parsed.
    pub fn encode_escaped(&self, text: &str) -> Result<Vec<u32>, Problem> {
        let with_escapes = self.encode_piece(text, true)?;
        if !text.contains(ESCAPE) {
            return Ok(with_escapes);
        }
        // The first encoding locates the real control tokens. The text between them is encoded
        // again without the escapes.
        let as_text = |piece: &str| self.encode_piece(&piece.replace(ESCAPE, ""), false);
        let mut ids = Vec::new();
        let mut rest = text;
        for id in with_escapes {
            if let Some(control) = self.controls.get(&id)
                && let Some((before, after)) = rest.split_once(control)
            {
                ids.extend(as_text(before)?);
                ids.push(id);
                rest = after;
            }
        }
        ids.extend(as_text(rest)?);
        Ok(ids)
    }
}

/// Encodes `text`, and turns a panic into an error. The `tokenizers` crate panics on some damaged
/// files, both when it loads them and when it encodes.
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
        .map(|encoding| encoding.get_ids().into())
        .map_err(|problem| format!("the tokenizer fails: {problem}"))
}

fn from_file(path: &Path) -> Result<Tokenizer> {
    from_json(&read_text(path, LARGEST_TOKENIZER)?).map_err(|problem| Error::input(path, problem))
}

/// The tokenizer of the GGUF file that gets this vocabulary. `path` is where that was read from.
fn from_vocabulary(vocabulary: &Vocabulary, path: &Path) -> Result<Tokenizer> {
    let mut metadata = Metadata::default();
    vocabulary::gguf_keys::add_to(&mut metadata, vocabulary);
    let tokenizer = from_gguf(&metadata).map_err(|problem| Error::input(path, problem))?;
    Ok(Tokenizer { converted_template: ChatTemplate::of_gguf(&metadata), ..tokenizer })
}

fn from_json(json: &str) -> Result<Tokenizer, Problem> {
    let read = || {
        let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
        tokenizer.with_padding(None).with_truncation(None)?;
        tokenizer.set_encode_special_tokens(true);
        Ok::<_, tokenizers::Error>(tokenizer)
    };
    let tokenizer = catch_panic(|| read().map_err(|error| error.to_string())).flatten();
    let tokenizer =
        tokenizer.map_err(|problem| format!("it is not a valid tokenizer ({problem})"))?;
    // There is a BOS if the post-processor puts a token in front of a text.
    let plain = encode(&tokenizer, "a", false)?;
    let framed = encode(&tokenizer, "a", true)?;
    let start = framed.first().filter(|&first| Some(first) != plain.first()).copied();
    let added = tokenizer.get_added_tokens_decoder().into_iter();
    let controls = added.filter(|(_, token)| token.special && !token.content.is_empty());
    let controls = controls.map(|(id, token)| (id, token.content)).collect();
    let frame = frame_of(&tokenizer, &plain, &framed);
    Ok(Tokenizer {
        inner: tokenizer,
        with_controls: OnceCell::new(),
        controls,
        start,
        frame,
        converted_template: None,
    })
}

/// Finds what the post-processor adds, from the tokens of "a" without it and with it.
fn frame_of(tokenizer: &tokenizers::Tokenizer, plain: &[u32], framed: &[u32]) -> Frame {
    let start = (0..framed.len()).find(|&start| framed[start..].starts_with(plain)).unwrap_or(0);
    let before = framed[..start].to_vec();
    let after = framed.get(start + plain.len()..).unwrap_or_default().to_vec();
    // A tokenizer that fails on a pair still serves any model but a reranker.
    let pair = catch_panic(|| tokenizer.encode_fast(("a", "a"), true).ok()).ok().flatten();
    let pair = pair.as_ref().map_or(&[][..], |pair| pair.get_ids());
    let end = pair.len().saturating_sub(plain.len() + after.len());
    let between = pair.get(start + plain.len()..end).unwrap_or_default().to_vec();
    Frame { before, between, after, prompt: None }
}

fn from_gguf(metadata: &Metadata) -> Result<Tokenizer, Problem> {
    let get = |key: &str| {
        let value = metadata.get(&format!("tokenizer.ggml.{key}"));
        value.map_or(Value::Null, |value| value.to_json(usize::MAX))
    };
    let tokens = get("tokens");
    let tokens = tokens.as_array().ok_or("it has no vocabulary")?;
    let tokens: Vec<_> = tokens.iter().map(|token| token.as_str().unwrap_or_default()).collect();

    let mut adds_bos_by_default = true;
    let algorithm = get("model");
    let mut json = match algorithm.as_str().unwrap_or_default() {
        "gpt2" => {
            let rule = pre_tokenizer(get("pre").as_str().unwrap_or("default"))?;
            adds_bos_by_default = rule.adds_bos;
            byte_pairs(&rule, get("merges"))
        }
        "llama" => sentence_pieces(&tokens, &get("scores"), get("add_space_prefix") != false),
        "gemma4" => gemma4(get("merges")),
        "bert" => word_pieces(&tokens, &get),
        "t5" => {
            adds_bos_by_default = false;
            unigram(&tokens, &get)?
        }
        other => return Err(format!("requant does not know its tokenizer '{other}'")),
    };
    if json["model"]["type"] == "BPE" {
        let ids = tokens.iter().enumerate().map(|(id, token)| (token.to_string(), json!(id)));
        json["model"]["vocab"] = Map::from_iter(ids).into();
    }
    json["added_tokens"] = added_tokens(&tokens, &get("token_type"));

    let adds_bos = get("add_bos_token").as_bool().unwrap_or(adds_bos_by_default);
    let start = adds_bos.then(|| get("bos_token_id").as_u64().unwrap_or(1) as u32);
    Ok(Tokenizer { start, frame: frame_in_gguf(start, &get), ..from_json(&json.to_string())? })
}

/// The frame that llama-embedding makes. `get` gives the value of a key under `tokenizer.ggml`.
fn frame_in_gguf(start: Option<u32>, get: &dyn Fn(&str) -> Value) -> Frame {
    let id = |key: &str| get(key).as_u64().map(|id| id as u32);
    let adds = |key: &str, by_default_in: &str| {
        get(key).as_bool().unwrap_or(get("model") == by_default_in)
    };
    let eos = id("eos_token_id").filter(|_| adds("add_eos_token", "t5"));
    // The misspelling is llama.cpp's own.
    let separator = id("seperator_token_id");
    let between =
        eos.into_iter().chain(separator.filter(|_| adds("add_sep_token", "bert"))).collect();
    if get("model") == "bert" {
        // WordPiece has [CLS] and [SEP] whatever the file says, and by default at BERT's own ids.
        let cls = id("bos_token_id").or(id("cls_token_id")).unwrap_or(101);
        return Frame {
            before: vec![cls],
            between,
            after: vec![separator.unwrap_or(102)],
            prompt: None,
        };
    }
    Frame { before: Vec::from_iter(start), between, after: Vec::from_iter(eos), prompt: None }
}

/// The control and user-defined tokens, as tokenizer.json lists them.
fn added_tokens(tokens: &[&str], kinds: &Value) -> Value {
    let mut added = Vec::new();
    for (id, token) in tokens.iter().enumerate() {
        // llama.cpp parses the unknown token whenever it parses control tokens.
        let is_control =
            kinds[id] == TokenType::Control as u64 || kinds[id] == TokenType::Unknown as u64;
        if is_control || kinds[id] == TokenType::UserDefined as u64 {
            added.push(json!({
                "id": id, "content": token, "special": is_control,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
            }));
        }
    }
    added.into()
}

/// Looks up a pre-tokenizer by the name in `tokenizer.ggml.pre`, which is all that GGUF stores of
/// it.
fn pre_tokenizer(name: &str) -> Result<PreTokenizer, Problem> {
    PreTokenizer::named(name)
        .ok_or_else(|| format!("requant does not know its pre-tokenizer '{name}'"))
}

/// Byte-level BPE, as in GPT-2.
fn byte_pairs(rule: &PreTokenizer, merges: Value) -> Value {
    let mut steps = Vec::new();
    for regex in &rule.patterns {
        steps.push(json!({
            "type": "Split", "pattern": { "Regex": regex }, "behavior": "Isolated", "invert": false,
        }));
    }
    steps.push(json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    }));
    json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "model": { "type": "BPE", "merges": merges, "ignore_merges": rule.ignores_merges },
    })
}

/// Gemma 4's BPE, which merges characters with no pre-tokenizer and writes a space as `▁`.
fn gemma4(merges: Value) -> Value {
    json!({
        "normalizer": { "type": "Replace", "pattern": { "String": " " }, "content": SPACE },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true },
    })
}

/// Expresses a SentencePiece vocabulary as BPE. SentencePiece merges the pair of neighbours whose
/// result has the best score, so the merges are all the ways to split a token into two tokens,
/// ordered by score.
fn sentence_pieces(tokens: &[&str], scores: &Value, adds_space: bool) -> Value {
    let known: HashSet<_> = tokens.iter().copied().collect();
    let score_of = |id: usize| scores[id].as_f64().unwrap_or(0.0);
    let mut ranked: Vec<_> =
        tokens.iter().enumerate().map(|(id, token)| (score_of(id), token)).collect();
    ranked.sort_by(|(first, _), (second, _)| second.total_cmp(first));
    let cuts = ranked
        .iter()
        .flat_map(|(_, token)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges: Vec<_> =
        cuts.filter(|(left, right)| known.contains(left) && known.contains(right)).collect();
    let mut normalizers = Vec::new();
    if adds_space {
        normalizers.push(json!({ "type": "Prepend", "prepend": SPACE }));
    }
    normalizers.push(json!({ "type": "Replace", "pattern": { "String": " " }, "content": SPACE }));
    json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true },
    })
}
