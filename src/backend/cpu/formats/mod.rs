//! One kernel for each block format: the parameters of its search, and its bit layout. In ggml,
//! `quantize_row_*_ref` is the encoder without an imatrix and `quantize_row_*_impl` the one with.

pub mod fast;
pub mod fields;
mod fp4;
pub mod high_effort;
mod int8;
mod iq4;
pub mod lattice;
mod nbits;
mod q1_0;
mod q2_0;
mod q2_k;
mod q3_k;
mod q45;
mod q45_k;
mod q6_k;
mod q8_0;
pub mod rtn;
mod scale_search;
mod ternary;

use fearless_simd::prelude::*;

use super::block::{FloatBlock, Packed};
use crate::format::{Code, Format};

#[inline(always)]
pub fn encode<S: Simd>(format: Format, block: &FloatBlock<S>, packed: &mut Packed<S>) {
    match format {
        Format::Q4_0 => q45::encode_symmetric::<S, 4>(block, packed),
        Format::Q5_0 => q45::encode_symmetric::<S, 5>(block, packed),
        Format::Q4_1 => q45::encode_affine::<S, 4>(block, packed),
        Format::Q5_1 => q45::encode_affine::<S, 5>(block, packed),
        Format::Q8_0 => q8_0::encode(block, packed),
        Format::Q2_K => q2_k::encode(block, packed),
        Format::Q3_K => q3_k::encode(block, packed),
        Format::Q4_K => q45_k::encode::<S, 4>(block, packed),
        Format::Q5_K => q45_k::encode::<S, 5>(block, packed),
        Format::Q6_K => q6_k::encode(block, packed),
        Format::IQ4_NL | Format::IQ4_XS => iq4::encode(block, packed),
        Format::TQ1_0 => ternary::encode_tq1_0(block, packed),
        Format::TQ2_0 => ternary::encode_tq2_0(block, packed),
        Format::Q1_0 => q1_0::encode(block, packed),
        Format::Q2_0 => q2_0::encode(block, packed),
        Format::MXFP4 => fp4::encode_mxfp4(block, packed),
        Format::NVFP4 => fp4::encode_nvfp4(block, packed),
        Format::NBits(format) => nbits::encode(block, format, packed),
        Format::Rtn(format) if format.code == Code::LloydMax => {
            scale_search::encode(block, format, 0..=0, packed)
        }
        Format::Rtn(format) => rtn::encode(block, format, packed),
        Format::Int8 { low, high, .. } => int8::encode(block, low.into(), high.into(), packed),
        _ => {
            let lattice =
                format.lattice().expect("plans ask only for formats that have an encoder");
            lattice::encode(block, format, &lattice, packed);
        }
    }
}
