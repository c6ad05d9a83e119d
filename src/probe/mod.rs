//! Finds out what a machine can do, with nothing but generated data.

mod bench;
mod devices;

pub use bench::{Benchmark, Measurement, bench};
pub use devices::{Device, devices};
