//! A model's tokens, and the rule that turns a text into them.
//!
//! Each kind of tokenizer file has a reader, which gives a [`draft::VocabularyDraft`]. `import`
//! completes it from the other files of the folder, into the form that llama.cpp needs.

mod algorithm;
mod chat_template;
mod draft;
mod folder;
mod ggml;
pub mod gguf_keys;
mod import;
mod pre_tokenizer;
mod pre_tokenizer_names;
mod sentencepiece;
mod special;
mod tekken;
mod tiktoken;
mod tokenizer_json;
mod tokens;
mod unigram;
mod vocab_files;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use chat_template::ChatTemplate;
pub use ggml::from_ggml;
pub use import::{VocabularyTarget, from_checkpoint, from_path, ids_of, is_tokenizer_json};
pub use pre_tokenizer::PreTokenizer;

pub const TOKENIZER_JSON: &str = "tokenizer.json";
pub const LARGEST_TOKENIZER: usize = 256 << 20;

/// SentencePiece's sign for a space.
pub const SPACE: &str = "▁";

pub struct Vocabulary {
    /// The tokens by id, with one for each row of the embedding.
    pub tokens: Vec<Token>,
    pub algorithm: Algorithm,
    pub special: SpecialTokens,
    /// The ids of the tokens that are never to be generated.
    pub suppressed: Vec<usize>,
    /// BERT's `type_vocab_size`: the number of segment types in an input.
    pub segments: Option<usize>,
    /// The chat templates by name, with `_` for any character that a GGUF key may not have. The
    /// usual template is called `default`.
    pub chat_templates: BTreeMap<String, String>,
    /// The files that the vocabulary was read from.
    pub files: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct Token {
    pub text: String,
    pub kind: TokenType,
}

impl Token {
    pub fn new(text: impl Into<String>, kind: TokenType) -> Self {
        Self { text: text.into(), kind }
    }
}

/// The values of `tokenizer.ggml.token_type`, which are also SentencePiece's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenType {
    Normal = 1,
    Unknown = 2,
    /// A token such as the end of a turn, which llama.cpp does not print.
    Control = 3,
    /// Matched literally in a text, before the rest of it is tokenized.
    UserDefined = 4,
    /// A row of the embedding that has no token.
    Unused = 5,
    /// `<0xNN>`, for a character that has no token.
    Byte = 6,
}

/// llama.cpp's tokenizers, which `tokenizer.ggml.model` names. A merge is two tokens with a space
/// between them.
pub enum Algorithm {
    /// Byte-level BPE, as in GPT-2. `pre_tokenizer` is llama.cpp's name for a [`PreTokenizer`].
    BytePairs { pre_tokenizer: String, merges: Vec<String> },
    /// SentencePiece's BPE, which joins the neighbours that make the token with the best score.
    SentencePiece { scores: Vec<f32>, adds_space: bool },
    /// SentencePiece's tokens, joined in the order of a list of merges.
    Gemma4 { merges: Vec<String> },
    /// SentencePiece's Unigram (Kudo, 2018), which cuts a text into the pieces whose scores have
    /// the highest sum.
    Unigram { scores: Vec<f32>, normalizer: PieceNormalizer },
    /// BERT's longest match. A token that starts a word has [`SPACE`] in front.
    WordPiece { lowercases: bool, strips_accents: bool },
}

/// What Unigram does to a text before it cuts it: SentencePiece's `NormalizerSpec`.
#[derive(Default)]
pub struct PieceNormalizer {
    /// `precompiled_charsmap`, a trie of replacements such as those of NFKC. It may be empty.
    pub charsmap: Vec<u8>,
    pub adds_space: bool,
    /// Whether a run of spaces becomes one, and those at either end are dropped.
    pub removes_extra_spaces: bool,
}

pub struct SpecialTokens {
    pub bos: Option<usize>,
    pub eos: Option<usize>,
    /// `eot` and `eom` are the end of a turn and of a message. Generation stops at them as it does
    /// at `eos`.
    pub eot: Option<usize>,
    pub eom: Option<usize>,
    pub unknown: Option<usize>,
    pub separator: Option<usize>,
    pub padding: Option<usize>,
    pub mask: Option<usize>,
    pub adds_bos: bool,
    pub adds_eos: bool,
    /// llama.cpp writes a pair as BOS query EOS SEP document EOS, with those of the three that are
    /// added. A single text gets no SEP.
    pub adds_separator: bool,
    /// Whether the second text of a pair has the token type 1.
    pub marks_second_text: bool,
}
