//! What a model is run for, which decides how it reads a text and how it is judged.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A language model gives logits for each token.
    Generating,
    /// An embedder gives a vector for each passage.
    Embedding,
    /// A reranker gives a score for each pair of a query and a document.
    Reranking,
}
