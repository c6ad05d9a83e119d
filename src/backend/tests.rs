//! The end-to-end tests check the widest instruction set against the peer, and these the others.

use half::{bf16, f16};

use super::chunk::{BadWeight, Chunk, Search};
use super::cpu::Cpu;
use super::gpu::{Kernel, SideInputs};
use super::synthetic;
use super::testing::{awkward_importance, awkward_weights, encode_on, spread_out};
use crate::format::Format::{self, *};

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

/// For each block, the squared errors of the decoded weights, times their columns' importance.
fn block_errors(chunk: Chunk, weights: &[f32]) -> Vec<f64> {
    let mut decoded = vec![0.0; weights.len()];
    let encoded = encode_on(Cpu::detect(), chunk).unwrap();
    Cpu::detect().decode(chunk.to, &encoded, &mut decoded).unwrap();
    let error = |i: usize| {
        let importance = chunk.importance.map_or(1.0, |all| all[i % COLUMNS]);
        f64::from(importance) * f64::from(decoded[i] - weights[i]).powi(2)
    };
    let len = chunk.to.geometry().block_len;
    (0..weights.len()).step_by(len).map(|first| (first..first + len).map(error).sum()).collect()
}

fn fast_chunks<'a>(weights: &'a [f32], importance: &'a [f32]) -> Vec<Chunk<'a>> {
    let variants = Format::GGUF_TARGETS.into_iter().flat_map(|to| [(to, false), (to, true)]);
    let chunks: Vec<_> = variants
        .filter(|&(to, weighted)| to.fast_search(weighted).is_some())
        .map(|(to, weighted)| Chunk {
            importance: weighted.then_some(importance),
            search: Search::Fast,
            ..chunk(bytemuck::cast_slice(weights), F32, to)
        })
        .collect();
    // Seven formats with and without an imatrix, and Q4_0 to Q5_1 with one.
    assert_eq!(chunks.len(), 18);
    chunks
}

/// The reference search has ggml's bytes, and so its error.
#[test]
fn the_fast_search_is_about_as_good_as_ggmls() {
    let (weights, importance) =
        (synthetic::weights(0, 64 * COLUMNS), synthetic::importance(0, COLUMNS));
    for fast in fast_chunks(&weights, &importance) {
        let [found, reference] = [fast, Chunk { search: Search::Reference, ..fast }]
            .map(|chunk| block_errors(chunk, &weights).iter().sum::<f64>());
        let (to, weighted, ratio) = (fast.to, fast.importance.is_some(), found / reference);
        assert!(ratio < 1.06 && ratio != 1.0, "{to}, weighted: {weighted}, ratio: {ratio}");
    }
}

/// An integer sum that overflowed would pick a scale at random, and ruin its block.
#[test]
fn the_fast_search_ruins_no_block() {
    for seed in 0..6 {
        let mut weights = awkward_weights(seed, 64 * COLUMNS);
        spread_out(seed, &mut weights, [16, 32, 256][seed as usize / 2], -2..8);
        let importance = [vec![1.0; COLUMNS], awkward_importance(seed, COLUMNS)];
        for fast in fast_chunks(&weights, &importance[seed as usize % 2]) {
            let (len, levels) = (fast.to.geometry().block_len, fast.to.levels().unwrap());
            let blocks = weights.chunks(len).zip(block_errors(fast, &weights));
            for (index, (block, error)) in blocks.enumerate() {
                // RTN over the block's whole range is off by half of this step at most.
                let absmax = block.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
                let step = 2.0 * absmax * levels.step() / (levels.high - levels.low);
                let cost: f32 = fast
                    .importance
                    .map_or(len as f32, |all| all[index * len % COLUMNS..][..len].iter().sum());
                let limit = f64::from(cost * step * step / 2.0);
                assert!(
                    error <= limit,
                    "{} block {index}, seed {seed}: {error} > {limit}",
                    fast.to
                );
            }
        }
    }
}
