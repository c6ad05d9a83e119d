//! Chooses the format of each tensor of a GGUF file.

mod acestep;
mod base;
mod choice;
mod copied;
mod generic;
mod importance;
mod kept;
mod llama_cpp;
mod mtp;
mod prune;
mod recipe;
mod target;
pub mod typical;

pub use base::sort_key;
pub use choice::{Entry, GgufChoice, names_of};
pub use copied::{CopiedMix, is_gguf};
pub use importance::{Awaited, Importance};
pub use mtp::mtp_layers;
pub use prune::Pruning;
pub use recipe::Recipe;
pub use target::{Offer, Target, candidates, usual_sensitivities};
