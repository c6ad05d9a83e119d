//! Quantizes with statistics of the input of each linear module.
//!
//! While planning, an exporter asks a [`Calibration`] for the [`Input`] of each weight, and makes a
//! [`Step`] for each tensor that has to wait for statistics. From then on, inputs are known only by
//! their ids. The [`Schedule`] holds the steps by layer, and `layers` runs them, with statistics
//! from one of the three `sources`.

mod activations;
mod blocks;
mod calibration;
mod cost;
mod edit;
mod encoder;
mod input;
mod layers;
mod losses;
mod memory;
mod rates;
mod recorded;
mod resumed;
mod schedule;
mod sensitivity;
mod sources;
mod statistics;
mod step;
#[cfg(test)]
mod tests;
mod uncalibrated;

pub use calibration::{Calibration, CalibrationSource};
pub use cost::Cost;
pub use edit::{Edit, EditedTensor, Quantization, Rescaling, SmallTensorSlot};
pub use input::{Input, Needs, WeightName, warning_of_few_tokens};
pub use layers::run_layers;
pub use losses::{Contender, Measuring, measure_losses};
pub use memory::memory_need;
pub use rates::Rates;
pub use schedule::Schedule;
pub use step::{Deferred, ImatrixEntry, Step};
pub use uncalibrated::CalibratedTensors;
