//! Turns a scheme, which says what numbers a layer computes with, into the storage format of its
//! codes and scales.

use crate::format::scheme::{self, Granularity, Number, Weights};
use crate::format::{Code, Minifloat, Scaling};

/// Returns the code of integer or small-float weights. Integers take a byte each unless they are
/// `packed`.
pub fn code_of(weights: Weights, packed: bool) -> Option<Code> {
    match weights.format {
        Number::Int(bits) => {
            Some(Code::Int { bits: bits.into(), symmetric: weights.symmetric, packed })
        }
        scheme::E4M3 => Some(Code::Float(Minifloat::E4M3)),
        scheme::E2M3 => Some(Code::Float(Minifloat::E2M3)),
        scheme::E2M1 => Some(Code::Float(Minifloat::E2M1)),
        _ => None,
    }
}

pub fn scaling_of(weights: Weights) -> Scaling {
    match weights.granularity {
        Granularity::Tensor => Scaling::Tensor,
        Granularity::Channel => Scaling::Row,
        Granularity::Group(len) => Scaling::Group(len),
        Granularity::Block(_) => Scaling::Block,
        Granularity::Microscale(_) => Scaling::Mx,
        Granularity::DualMicroscale(..) => Scaling::DualMx,
        Granularity::TensorGroup(_) => Scaling::Nvfp4,
    }
}
