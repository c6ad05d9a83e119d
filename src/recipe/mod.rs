//! Chooses the format of each tensor, from the type, its mix, the user's overrides and rules, or a
//! size target.

pub mod catalog;
pub mod checkpoint;
mod file;
pub mod gguf;
pub mod onnx;
mod options;
mod pattern;
mod reason;
mod selection;
pub mod target;

use std::path::Path;

use crate::error::Result;
use crate::io::read_typed_text;
pub use catalog::listing::{TypeInfo, is_type, types};
pub use file::RECIPE;
pub use options::{
    CalibrationData, CheckpointOptions, ConversionOptions, GgufOptions, ImatrixFilter,
    MmprojChoice, Mtp, OnnxOptions, Override, Patterns, RoomToRun, Sharding, SizeLimit,
};
pub use reason::Reason;

/// Reads a text file that a user has written by hand.
fn read_typed(path: &Path) -> Result<String> {
    read_typed_text(path, 16 << 20)
}
