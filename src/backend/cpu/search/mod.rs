//! The few procedures that choose scales. A format supplies their parameters and packs the result.
//!
//! Throughout, `x` holds the values, `w` what an error in each one costs, and `q` a code.

pub mod affine;
pub mod affine_block;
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

/// A group whose values are all smaller than this is stored as zeros.
pub const NEGLIGIBLE: f32 = 1e-15;
