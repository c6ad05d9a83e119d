//! Activations, and the operations on them. Each operation runs where its operands are: in the
//! host's memory, or on a GPU.

mod activations;
mod attention;
mod multiplier;
mod product;
mod recurrence;
mod rope;
mod scan;
mod sequences;

pub use activations::{CPU, Rows};
pub use attention::{Attention, Window, most_scores};
pub use multiplier::{Multiplier, Operand};
pub use product::{Gram, WEIGHT_TILE, band_height, multiply};
pub use recurrence::{DeltaRule, convolve};
pub use rope::Angles;
pub use scan::SelectiveScan;
pub use sequences::Sequences;
