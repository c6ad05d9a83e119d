//! Lays an output out: its files, the place of each tensor, and what its loader needs to be told.

pub mod checkpoint;
pub mod gguf;
pub mod imatrix;
pub mod onnx;
pub mod paths;
mod step;
mod stored;
mod summary;

use crate::engine::Work;
pub use step::{Step, layer_key};
pub use summary::{LeftAlone, Nodes, Output, PlannedTensor};

/// All that it takes to write one output.
pub struct Export {
    pub work: Work,
    pub steps: Vec<Step>,
    pub output: Output,
    pub warnings: Vec<String>,
}
