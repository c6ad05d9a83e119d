//! Dequantization, in the order of operations of ggml's `dequantize_row_*`.
//!
//! A decoder returns weight `i` of one block, or a run of its weights. The layouts are described beside the encoders.

mod block;
mod k;
mod lattice;
mod plain;
mod rtn;

use std::sync::LazyLock;

use fearless_simd::Simd;
use fearless_simd_macros::simd;

use crate::format::Format::{self, *};
use crate::format::{BlockGeometry, Minifloat};
use block::{EncodedBlock, RUN};

static E4M3_LEVELS: LazyLock<Vec<f32>> = LazyLock::new(|| Minifloat::E4M3.levels());

/// Decodes anything but F32, F16 and BF16, which are casts.
#[simd]
pub fn decode<S: Simd>(_: S, format: Format, bytes: &[u8], values: &mut [f32]) {
    if let Rtn(format) = format {
        return rtn::decode(format, bytes, values);
    }
    // With the geometry a constant, the compiler unrolls each run and makes vectors of it.
    macro_rules! each_run {
        ($format:ident, |$block:ident, $run:ident| $weights:expr) => {{
            const GEOMETRY: BlockGeometry = $format.geometry();
            let blocks = bytes.as_chunks::<{ GEOMETRY.block_bytes }>().0;
            let outputs = values.as_chunks_mut::<{ GEOMETRY.block_len }>().0;
            for (block, values) in blocks.iter().zip(outputs) {
                let $block = EncodedBlock(block);
                for ($run, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
                    *values = $weights;
                }
            }
        }};
        ($format:ident, $decoder:path) => {
            each_run!($format, |block, run| $decoder(block, run))
        };
    }
    macro_rules! each_weight {
        ($format:ident, $decoder:path) => {
            each_run!($format, |block, run| {
                let mut found = [0.0; RUN];
                for i in 0..RUN {
                    found[i] = $decoder(block, RUN * run + i);
                }
                found
            })
        };
    }
    match format {
        U8 => each_byte(bytes, values, f32::from),
        I8 => each_byte(bytes, values, |byte| byte.cast_signed().into()),
        F8_E4M3 => {
            let levels = &*E4M3_LEVELS;
            each_byte(bytes, values, |byte| levels[usize::from(byte)])
        }
        Q1_0 => each_weight!(Q1_0, plain::q1_0),
        Q2_0 => each_weight!(Q2_0, plain::q2_0),
        Q4_0 => each_weight!(Q4_0, plain::q4_0),
        Q4_1 => each_weight!(Q4_1, plain::q4_1),
        Q5_0 => each_weight!(Q5_0, plain::q5_0),
        Q5_1 => each_weight!(Q5_1, plain::q5_1),
        Q8_0 => each_weight!(Q8_0, plain::q8_0),
        TQ1_0 => each_weight!(TQ1_0, plain::tq1_0),
        TQ2_0 => each_weight!(TQ2_0, plain::tq2_0),
        MXFP4 => each_weight!(MXFP4, plain::mxfp4),
        NVFP4 => each_weight!(NVFP4, plain::nvfp4),
        IQ4_NL => each_weight!(IQ4_NL, plain::iq4_nl),
        IQ4_XS => each_run!(IQ4_XS, k::iq4_xs),
        Q2_K => each_run!(Q2_K, k::q2_k),
        Q3_K => each_run!(Q3_K, k::q3_k),
        Q4_K => each_run!(Q4_K, k::q4_k),
        Q5_K => each_run!(Q5_K, k::q5_k),
        Q6_K => each_run!(Q6_K, k::q6_k),
        _ => {
            let lattice = format.lattice().expect("plans read only formats that have a decoder");
            let BlockGeometry { block_len, block_bytes, .. } = format.geometry();
            let blocks = bytes.chunks_exact(block_bytes).zip(values.chunks_exact_mut(block_len));
            blocks.for_each(|(block, values)| {
                lattice::decode(format, &lattice, EncodedBlock(block), values)
            });
        }
    }
}

#[inline(always)]
fn each_byte(bytes: &[u8], values: &mut [f32], decoder: impl Fn(u8) -> f32) {
    for (&byte, value) in bytes.iter().zip(values) {
        *value = decoder(byte);
    }
}
