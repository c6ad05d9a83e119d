//! The end-to-end tests tie the widest instruction set to the peer; these tie the others to it.

use half::{bf16, f16};

use super::Cpu;
use crate::chunk::{BadWeight, Chunk};
use crate::format::Format::{self, *};
use crate::gpu::{Kernel, SideInputs};
use crate::synthetic;
use crate::testing::{awkward_importance, awkward_weights, encode_on, spread_out};

const COLUMNS: usize = 768;

fn chunk(bytes: &[u8], from: Format, to: Format) -> Chunk<'_> {
    Chunk::new(bytes, from, to, if to.is_float() { 1 } else { COLUMNS })
}

#[test]
fn every_instruction_set_writes_the_same_bytes() {
    let mut side_inputs = SideInputs::new(21, COLUMNS);
    side_inputs.importance = awkward_importance(0, COLUMNS);
    for (seed, from) in (0..).zip([F32, F16, BF16]) {
        let mut weights = awkward_weights(seed, 21 * COLUMNS);
        spread_out(seed, &mut weights[12 * COLUMNS..], 128, -135..10);
        let bytes = from.to_bytes(&weights);
        for kernel in Kernel::all() {
            let chunk = side_inputs.chunk(kernel, &bytes, from).unwrap();
            let widest = encode_on(Cpu::detect(), chunk).unwrap();
            for cpu in Cpu::all() {
                assert!(
                    encode_on(cpu, chunk).unwrap() == widest,
                    "{kernel:?} from {from} on {cpu:?}"
                );
            }
        }
    }
}

#[test]
fn casts_round_as_the_half_crate_does() {
    // Every finite 16-bit value, and the values on and around each tie above it.
    let halves = (0..=u16::MAX).map(|bits| (f16::from_bits(bits).to_f32(), 0x1000));
    let bfloats = (0..=u16::MAX).map(|bits| (bf16::from_bits(bits).to_f32(), 0x8000));
    let around = |(value, tie): (f32, u32)| {
        [0, tie - 1, tie, tie + 1].map(|it| f32::from_bits(value.to_bits() | it))
    };
    let subnormal_ties = (0..2048u16).map(|step| f32::from(step) * 2f32.powi(-25));
    let values: Vec<_> = halves.chain(bfloats).flat_map(around).chain(subnormal_ties).collect();

    for (format, limit) in [(F16, 65_520.0), (BF16, bf16::MAX.to_f32())] {
        let values: Vec<_> = values.iter().copied().filter(|value| value.abs() < limit).collect();
        let narrow = format.to_bytes(&values);
        let widen = |pair: &[u8; 2]| match format {
            F16 => f16::from_le_bytes(*pair).to_f32(),
            _ => bf16::from_le_bytes(*pair).to_f32(),
        };
        let widened: Vec<_> = narrow.as_chunks().0.iter().map(widen).collect();
        for cpu in Cpu::all() {
            assert!(encode_on(cpu, chunk(&F32.to_bytes(&values), F32, format)).unwrap() == narrow);
            assert!(encode_on(cpu, chunk(&narrow, format, F32)).unwrap() == F32.to_bytes(&widened));
        }
    }
}

#[test]
fn a_bad_weight_is_found_wherever_it_is() {
    let weights = synthetic::weights(0, 17 * COLUMNS);
    let mut random = fastrand::Rng::with_seed(0);
    let mut verdict = |value: f32, from: Format, to: Format| {
        let mut weights = weights.clone();
        weights[random.usize(..17 * COLUMNS)] = value;
        encode_on(Cpu::detect(), chunk(&from.to_bytes(&weights), from, to)).err()
    };
    for to in Format::targets() {
        for (value, from) in
            [(f32::NAN, F32), (f32::INFINITY, F16), (f32::NAN, F16), (-f32::INFINITY, BF16)]
        {
            assert_eq!(verdict(value, from, to), Some(BadWeight::NotFinite), "{from} to {to}");
        }
    }
    for to in Format::GGUF_TARGETS {
        let expected = (to == F16 || to.is_quantized()).then_some(BadWeight::TooLarge(to));
        // The scale of MXFP4 is a bare exponent, which has room for this.
        assert_eq!(verdict(5e8, F32, to), expected.filter(|_| to != MXFP4));
        assert_eq!(verdict(3e38, BF16, to), expected);
    }
}
