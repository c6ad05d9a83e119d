//! The quantization methods that go beyond round-to-nearest, such as GPTQ and AWQ.

mod cholesky;
mod difference;
pub mod gptq;
pub mod low_rank;
mod moments;
mod order;
mod outer_scale;
pub mod rescale;
mod sequential;
mod trial;

pub use difference::{Difference, Sums};
pub use moments::{FormatErrors, Moments};
pub use outer_scale::{absmax, has_tensor_scale, tensor_scale};
pub use sequential::{Fit, Subject};
pub use trial::{Trial, sample_rows};
