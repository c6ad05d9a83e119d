//! LFM2's gated short convolution: C · conv(B · x), where B, C and x are projections of the input.

use super::layer::Layer;
use crate::error::Result;
use crate::model::Role;
use crate::runtime::rows::Rows;

/// Returns the input of the output projection.
pub fn run(layer: Layer, input: &Rows) -> Result<Rows> {
    let projected = layer.linear(Role::ShortConvInput, input)?;
    let third = |index: usize| projected.columns(index * input.width..(index + 1) * input.width);
    let gated = third(0).times(&third(2));
    Ok(layer.convolve(Role::ShortConvolution, &gated)?.times(&third(1)))
}
