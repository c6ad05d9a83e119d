//! A model's tokens, and the rule that turns a text into them.

mod pre_tokenizer;

pub use pre_tokenizer::PreTokenizer;

pub const TOKENIZER: &str = "tokenizer.json";
pub const LARGEST_TOKENIZER: usize = 256 << 20;

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenType {
    /// Cut out of a text before anything else is done to it.
    UserDefined = 4,
}
