//! The checks that a device has to pass before its results are used.
//!
//! No graphics API promises that even an addition rounds to the nearest even value, and every
//! driver has its own compiler. So the arithmetic is checked when a device is opened, and each
//! encoder when it is compiled.

use half::f16;

use super::slot::{EncodeDispatch, Slot};
use super::{GpuContext, GpuFailure, Kernel, NO_ROOM, SideInputs};
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::backend::synthetic;
use crate::format::Format;

type FloatOperation = (&'static str, fn(f32, f32) -> f32);

const TO_EVEN: &str = "rounding to even";
const AWAY: &str = "rounding away from zero";

/// The results of `self_test.wgsl`, in its order.
const OPERATIONS: [FloatOperation; 9] = [
    ("addition", |a, b| a + b),
    ("subtraction", |a, b| a - b),
    ("multiplication", |a, b| a * b),
    ("unfused multiplication", |_, _| 0.0),
    ("division", |a, b| a / b),
    ("square root", |a, _| a.abs().sqrt()),
    (TO_EVEN, |a, _| a.round_ties_even()),
    (AWAY, |a, _| a.round()),
    ("rounding to f16", |a, _| f16::from_f32(a).to_f32()),
];

pub fn check_arithmetic(gpu: &GpuContext) -> Result<(), GpuFailure> {
    let pairs = operands();
    let dispatch = EncodeDispatch {
        kernel: Kernel::Arithmetic,
        pipeline: &gpu.compile(Kernel::Arithmetic)?,
        source: bytemuck::cast_slice(&pairs),
        source_format: Format::F32,
        is_repeat: false,
        columns: 4,
        side_inputs: &[],
        carry: None,
    };
    let mut results = vec![[0f32; OPERATIONS.len()]; pairs.len()];
    let output = bytemuck::cast_slice_mut(&mut results);
    Slot::new(gpu, output.len()).ok_or(NO_ROOM)?.run(&dispatch, output)?;

    for (&[a, b, ..], results) in pairs.iter().zip(results) {
        for ((name, operation), result) in OPERATIONS.into_iter().zip(results) {
            let expected = operation(a, b);
            // An integer has no −0, but a scale in the output does.
            let loses_sign =
                name != TO_EVEN && name != AWAY && result.to_bits() != expected.to_bits();
            if result != expected || loses_sign {
                return Err(format!(
                    "its {name} gives {result:e} for {a:e} and {b:e}, not {expected:e}"
                ));
            }
        }
    }
    Ok(())
}

/// Mantissas of every length, since only short ones produce ties. Pairs are padded to 16 bytes.
fn operands() -> Vec<[f32; 4]> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut operand = || {
        let mantissa = random.u32(..1 << 23) & (u32::MAX << random.u32(..23));
        let sign_and_exponent = random.u32(..2) << 31 | random.u32(100..140) << 23;
        f32::from_bits(sign_and_exponent | mantissa)
    };
    let mut pairs: Vec<_> = (0..4096).map(|_| [operand(), operand(), 0.0, 0.0]).collect();
    // These give zeros of both signs.
    for (pair, zero) in pairs.iter_mut().zip([0.0, -0.0].repeat(8)) {
        pair[0] = zero;
    }
    pairs
}

/// Compares `dispatch` with the CPU on ordinary weights, in the kernel's own source format.
pub fn check_encoder(
    kernel: Kernel,
    cpu: Cpu,
    dispatch: impl FnOnce(Chunk, &mut [u8]) -> Result<Vec<usize>, GpuFailure>,
) -> Result<(), GpuFailure> {
    const ROWS: usize = 64;
    const COLUMNS: usize = 512;

    let Kernel::Encode { from, .. } = kernel else { return Ok(()) };
    let mut weights = synthetic::weights(0, ROWS * COLUMNS);
    weights[..288].fill(0.0);
    // The sign of a zero reaches the scales of some formats, and fast math may lose it. So these rows
    // have blocks of −0, of both zeros, and of both zeros among weights of either one sign.
    let zero_signs = synthetic::weights(1, COLUMNS);
    let rows = weights[2 * COLUMNS..6 * COLUMNS].chunks_mut(COLUMNS);
    for (kind, row) in rows.enumerate() {
        for (column, (weight, sign)) in row.iter_mut().zip(&zero_signs).enumerate() {
            *weight = match kind {
                0 => -0.0,
                2 if column % 3 > 0 => weight.abs(),
                3 if column % 3 > 0 => -weight.abs(),
                _ => 0f32.copysign(*sign),
            };
        }
    }
    // These are subnormal in f16, which takes its own path in `widen_half`.
    weights[COLUMNS..2 * COLUMNS].iter_mut().step_by(3).for_each(|weight| *weight /= 1024.0);
    let (bytes, side_inputs) = (from.to_bytes(&weights), SideInputs::new(ROWS, COLUMNS));
    let Some(chunk) = side_inputs.chunk(kernel, &bytes, from) else {
        return Ok(());
    };
    let (mut expected, mut found) =
        (vec![0; chunk.encoded_bytes()], vec![0; chunk.encoded_bytes()]);
    cpu.encode(chunk, &mut expected).map_err(|error| error.to_string())?;
    if dispatch(chunk, &mut found)?.is_empty() && found == expected {
        Ok(())
    } else {
        Err(format!("its {} encoder disagrees with the CPU's in the self-test", chunk.to))
    }
}
