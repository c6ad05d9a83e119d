//! The numerical methods that do more than round, and the statistics that they work from.

mod calibration;
pub mod gptq;
mod recorded;
mod statistics;

pub use calibration::Calibration;
pub use recorded::Recorded;
pub use statistics::{Inputs, Known, Statistics, statistics_of};
