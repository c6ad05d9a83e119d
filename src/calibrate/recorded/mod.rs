//! Statistics that were measured earlier and saved: a statistics file, or an imatrix.

mod entry;
mod file;
mod names;

pub use file::Recorded;
