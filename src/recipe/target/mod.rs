//! What a size target does in any container: it finds the formats with the least loss that fit.

mod budget;
mod knapsack;
mod sensitivity;

pub use budget::{Budget, warning_of_unused};
pub use knapsack::Item;
pub use sensitivity::sensitivity_of_kind;
