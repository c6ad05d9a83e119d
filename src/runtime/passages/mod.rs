//! A text as an embedder or a reranker reads it: sentences and passages, each of its own length and
//! between its own special tokens.

mod collector;
mod entry;
mod framing;
mod sentences;

pub use collector::Passages;
pub use entry::Entry;
pub use sentences::in_all_sizes;
