//! The scales that depend on a whole row or tensor, and so need a pass of their own.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::queue::Piece;
use super::sink::Sink;
use super::task::{Encoding, RowScales, Task};
use super::tiles::TileReader;
use crate::backend::cpu::Cpu;
use crate::error::Result;
use crate::format::{Format, RowScale};

/// For each task, each row's absmax so far, as bits: non-negative floats order like integers.
pub struct Absmaxes(Vec<Vec<AtomicU32>>);

impl Absmaxes {
    pub fn new(tasks: &[Task]) -> Self {
        let zeros = |task: &Task| {
            let rows = if task.measures_scales() { task.matrix.rows } else { 0 };
            (0..rows).map(|_| AtomicU32::new(0)).collect()
        };
        Self(tasks.iter().map(zeros).collect())
    }

    pub fn add(
        &self,
        cpu: Cpu,
        reader: &mut TileReader,
        piece: &Piece,
        chunk_weights: usize,
    ) -> Result<()> {
        reader.for_each(piece, chunk_weights, |tile, chunk| {
            let found = cpu.row_absmaxes(chunk).map_err(|bad_weight| piece.blame(bad_weight))?;
            for (absmax, found) in self.0[piece.index][tile.rows.clone()].iter().zip(found) {
                absmax.fetch_max(found.to_bits(), Relaxed);
            }
            Ok(())
        })
    }

    /// Writes the measured scales to `sink`, and returns the row scales by task and encoding.
    pub fn into_scales(self, tasks: &[Task], sink: &dyn Sink) -> Result<Vec<Vec<Arc<[RowScale]>>>> {
        let of_task = |(task, absmaxes): (&Task, Vec<AtomicU32>)| {
            let absmaxes: Vec<_> =
                absmaxes.into_iter().map(|bits| f32::from_bits(bits.into_inner())).collect();
            task.encodings.iter().map(|encoding| scales_of(encoding, &absmaxes, sink)).collect()
        };
        tasks.iter().zip(self.0).map(of_task).collect()
    }
}

fn scales_of(encoding: &Encoding, absmaxes: &[f32], sink: &dyn Sink) -> Result<Arc<[RowScale]>> {
    let (shared, destination) = match &encoding.row_scales {
        RowScales::None => return Ok(Arc::default()),
        RowScales::Given(scales) => return Ok(scales.clone()),
        &RowScales::Measured { shared, destination } => (shared, destination),
    };
    let (highest_code, zero_point) = match encoding.to {
        // The zero point is the middle code.
        Format::Int8 { low, high, .. } => {
            (f32::from(high - low) / 2.0, f32::from(high + low) / 2.0)
        }
        Format::Rtn(rtn) => (rtn.steps(), 0.0),
        _ => (1.0, 0.0),
    };
    let scales: Vec<_> = if shared {
        let greatest = absmaxes.iter().copied().fold(0.0, f32::max);
        vec![scale_for(greatest, highest_code)]
    } else {
        absmaxes.iter().map(|&absmax| scale_for(absmax, highest_code)).collect()
    };
    sink.write(destination, bytemuck::cast_slice(&scales))?;
    let by_row = scales.into_iter().cycle().take(absmaxes.len());
    Ok(by_row.map(|scale| RowScale { scale, zero_point }).collect())
}

/// absmax / highest_code, or 1 if that is subnormal or zero. Like ONNX Runtime's
/// `quantize_dynamic`, it divides in f64.
fn scale_for(absmax: f32, highest_code: f32) -> f32 {
    let scale = f64::from(absmax) / f64::from(highest_code);
    if scale < f64::from(f32::MIN_POSITIVE) { 1.0 } else { scale as f32 }
}
