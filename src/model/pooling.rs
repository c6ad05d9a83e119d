//! What a model gives for a whole text.

/// How the final states of a text's tokens become one embedding, or a score: llama.cpp's
/// `pooling_type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Each token keeps its own output, as in a language model.
    #[default]
    None,
    /// The embedding is the mean over the tokens.
    Mean,
    /// The embedding is that of the first token.
    Cls,
    /// The embedding is that of the last token.
    Last,
    /// A classifier gives scores for a query and a document, as in a reranker.
    Rank,
}
