//! The searches that choose scales. A format supplies their parameters and packs the result.
//!
//! They minimize Σw·(x − x̂)², where `x` holds the values, `w` the error weights and `q` the codes.

pub mod affine;
pub mod affine_block;
pub mod costs;
pub mod descent;
pub mod factors;
pub mod fast;
pub mod grid;
pub mod lattice;
pub mod levels;
pub mod line;
pub mod positive;
pub mod symmetric;
pub mod weights;

/// ggml's `GROUP_MAX_EPS`: a group with a smaller absmax is stored as zeros.
pub const NEGLIGIBLE: f32 = 1e-15;
