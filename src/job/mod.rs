//! The public API: a model is opened, a plan is made from it, and the plan is run.

mod adapters;
mod benchmark;
mod chosen_name;
mod companions;
mod judge;
mod lora;
mod model;
mod options;
mod outcome;
mod plan;
mod probing;
mod request;
mod resolve;
mod slice;
#[cfg(test)]
mod tests;
mod timetable;
mod warnings;
mod written;

pub use adapters::{Device, devices, missing_drivers};
pub use benchmark::{Benchmark, Measurement, ModelMeasurement, ModelSpeed, bench};
pub use model::Model;
pub use options::Options;
pub use outcome::{Checks, Outcome};
pub use plan::Plan;
pub use slice::encode;
