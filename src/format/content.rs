//! What fills one tensor of an output.

use super::Format;
use super::planes::{Field, Order, Packing, Plane};

pub enum Content {
    /// The source's bytes.
    Copy,
    /// The source's values in a float format. Even a cast to their own format finds any NaN.
    Cast(Format),
    /// The codes, the scales or the zero points of a quantized weight.
    Plane(Plane),
    /// Known while planning, and so written with the header.
    Bytes(Box<[u8]>),
    /// The one scale of the whole weight, in a float format.
    TensorScale(Format),
    /// One over that, as F32. The kernel has NVFP4's global scale as a divisor.
    InverseTensorScale,
    /// Scales that the engine measures, as F32: one for each row, or one that all rows share.
    RowScales { shared: bool },
    /// Zeros, unless calibration fills it.
    Blank,
}

impl Content {
    /// A plane in row-major order, with no padding.
    pub fn rows_of(field: Field) -> Self {
        Self::Plane(Plane { field, packing: Packing::Flat(Order::RowMajor) })
    }
}
