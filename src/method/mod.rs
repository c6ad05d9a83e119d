//! The numerical methods that do more than round, and the statistics that they work from.

mod calibration;
mod difference;
pub mod folds;
pub mod gptq;
pub mod low_rank;
mod order;
mod outer_scale;
mod recorded;
pub mod rescale;
pub mod sensitivity;
mod sequential;
mod statistics;
mod trial;

pub use calibration::Calibration;
pub use difference::{Difference, Sums};
pub use outer_scale::{absmax, has_tensor_scale, tensor_scale};
pub use recorded::Recorded;
pub use sequential::{Fit, Subject};
pub use statistics::{
    FEW_TOKENS, Inputs, Known, Statistics, overflow, pool_experts, statistics_of,
};
pub use trial::{Trial, sample_rows};
