//! Lays an output out: its files, the place of each tensor, and what its loader needs to be told.

pub mod checkpoint;
pub mod gguf;
pub mod imatrix;
pub mod onnx;
pub mod paths;
mod planned;
mod stored;
mod summary;

pub use planned::Export;
pub use summary::{LeftAlone, Nodes, Output, PlannedTensor, Task};
