//! A model's tokens, and the rule that turns a text into them.

mod pre_tokenizer;
mod special;
mod tokenizer_json;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use pre_tokenizer::PreTokenizer;

pub const TOKENIZER_JSON: &str = "tokenizer.json";
pub const LARGEST_TOKENIZER: usize = 256 << 20;

pub struct Vocabulary {
    /// By id, and as many as the embedding has rows.
    pub tokens: Vec<(String, TokenType)>,
    pub algorithm: Algorithm,
    pub special: SpecialTokens,
    /// By name. The usual one is `default`.
    pub chat_templates: BTreeMap<String, String>,
    /// The files that it was read from.
    pub files: Vec<PathBuf>,
}

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenType {
    Normal = 1,
    Unknown = 2,
    /// Such as the end of a turn. It is not shown.
    Control = 3,
    /// Cut out of a text before anything else is done to it.
    UserDefined = 4,
    /// A row of the embedding that has no token.
    Unused = 5,
    /// `<0xNN>`, for a character that has no token.
    Byte = 6,
}

pub enum Algorithm {
    /// Byte-level BPE, as in GPT-2. A merge is two tokens with a space between them.
    BytePairs { pre_tokenizer: PreTokenizer, merges: Vec<String> },
    /// SentencePiece's BPE, which joins the neighbours that make the token with the best score.
    SentencePiece { scores: Vec<f32>, adds_space: bool },
}

#[derive(Default)]
pub struct SpecialTokens {
    pub bos: Option<usize>,
    pub eos: Option<usize>,
    pub unknown: Option<usize>,
    pub padding: Option<usize>,
    pub adds_bos: bool,
    pub adds_eos: bool,
}
