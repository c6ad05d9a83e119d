//! Statistics that something else has measured: a statistics file, or an imatrix.

mod entry;
mod file;
mod names;

pub use file::Recorded;
