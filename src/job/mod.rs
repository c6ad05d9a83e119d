//! The public API: a model is opened, a plan is made from it, and the plan is run.

mod adapters;
mod benchmark;
mod chosen_name;
mod layers;
mod lora;
mod model;
mod outcome;
mod plan;
mod request;
mod schedule;
mod sequence;
mod slice;
#[cfg(test)]
mod tests;

pub use adapters::{Device, devices, missing_drivers};
pub use benchmark::{Benchmark, Measurement, ModelMeasurement, ModelSpeed, bench};
pub use model::Model;
pub use outcome::Outcome;
pub use plan::Plan;
pub use slice::encode;
