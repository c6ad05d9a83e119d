//! What the unit tests share.

use std::io::Write;

use half::bf16;

use super::chunk::{BadWeight, Chunk};
use super::cpu::Cpu;
use super::gpu::adapter;
use super::synthetic;

/// The best adapter. Without one the test prints that it is skipped, or fails under CI.
pub fn adapter() -> Option<wgpu::Adapter> {
    let adapter = adapter::choose(None).ok();
    if adapter.is_none() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI needs a GPU adapter");
        // The test harness would swallow `eprintln!`.
        writeln!(std::io::stderr(), "skipped: the shader tests, for want of a GPU adapter")
            .unwrap();
    }
    adapter
}

pub fn encode_on(cpu: Cpu, chunk: Chunk) -> Result<Vec<u8>, BadWeight> {
    // Not zero, so that a byte which no kernel writes is noticed.
    let mut encoded = vec![0xa5; chunk.encoded_bytes()];
    cpu.encode(chunk, &mut encoded).map(|()| encoded)
}

/// Ordinary weights, with runs of zeros, constants, one sign, ties and lone values among them.
pub fn awkward_weights(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut weights = synthetic::weights(seed, count);
    for run in weights.chunks_mut([16, 32, 256][seed as usize % 3]) {
        let (kind, typical) = (random.u8(..16), f32::from(random.i8(..) | 1) / 1024.0);
        for (index, weight) in run.iter_mut().enumerate() {
            *weight = match kind {
                0 => 0.0,
                1 => 0f32.copysign(*weight),
                2 => typical,
                3 => weight.abs(),
                4 => -weight.abs(),
                5 => typical.copysign(*weight),
                6 => (*weight * 256.0).round() / 256.0,
                7 => f32::from(index == 3) * typical,
                _ => *weight,
            };
        }
    }
    weights
}

/// Scales each run of values by its own power of two from `powers`.
pub fn spread_out(seed: u64, values: &mut [f32], run_len: usize, powers: std::ops::Range<i32>) {
    let mut random = fastrand::Rng::with_seed(seed);
    for run in values.chunks_mut(run_len) {
        let factor = 2f64.powi(random.i32(powers.clone()));
        run.iter_mut()
            .for_each(|value| *value = bf16::from_f64(f64::from(*value) * factor).to_f32());
    }
}

/// An imatrix with zero columns, a zero sub-block and, if there is room, a zero block.
pub fn awkward_importance(seed: u64, columns: usize) -> Vec<f32> {
    let mut importance = synthetic::importance(seed, columns);
    for (column, value) in importance.iter_mut().enumerate() {
        if column % 37 == 5 || (64..96).contains(&column) || (256..512).contains(&column) {
            *value = 0.0;
        }
    }
    importance
}
