//! What a plan may have to know of a matrix before it can choose.

use rayon::prelude::*;

use super::sums::Sums;
use super::weight::{Tile, Values};
use crate::chunk::{BadWeight, Chunk};
use crate::cpu::{Cpu, LANES};
use crate::format::Format;
use crate::source::Matrix;

/// The error of a format varies little from row to row, so this many weights settle it.
const SAMPLE_WEIGHTS: usize = 1 << 16;

/// For each format, the mean squared error relative to the weights themselves, both weighed by
/// `importance`. It is infinite if the format cannot hold them.
///
/// With experts, `importance` has a row for each. The sample takes their mean.
pub fn trial_error(
    matrix: Matrix,
    importance: Option<&[f32]>,
    formats: impl Iterator<Item = Format>,
) -> Result<Vec<f64>, BadWeight> {
    let (cpu, Matrix { rows, columns, .. }) = (Cpu::detect(), matrix.clone());
    let count = SAMPLE_WEIGHTS.div_ceil(columns).next_multiple_of(LANES).min(rows);
    let values = Values::Blocks(matrix);
    let read_row = |index: usize| {
        let row = (2 * index + 1) * rows / (2 * count);
        values.read(cpu, &Tile { rows: row..row + 1, columns: 0..columns })
    };
    let sample = (0..count).map(read_row).collect::<Result<Vec<_>, _>>()?.concat();
    let importance: Option<Vec<f32>> = importance.map(|all| {
        let mean = |column| {
            all[column..].iter().step_by(columns).sum::<f32>() / (all.len() / columns) as f32
        };
        (0..columns).map(mean).collect()
    });
    let importance = importance.as_deref();

    let round_trip = |to: Format| {
        let chunk = Chunk::new(bytemuck::cast_slice(&sample), Format::F32, to, columns);
        let (mut encoded, mut decoded) = (vec![0; chunk.encoded_bytes()], vec![0.0; sample.len()]);
        cpu.encode(Chunk { importance, ..chunk }, &mut encoded).ok()?;
        cpu.decode(to, &encoded, &mut decoded).ok()?;
        let rows = sample.chunks(columns).zip(decoded.chunks(columns));
        let sums: Sums = rows.map(|(before, after)| Sums::of_row(before, after, importance)).sum();
        let difference = sums.difference();
        Some(difference.weighted.unwrap_or(difference.relative_rms).powi(2))
    };
    Ok(formats.map(|format| round_trip(format).unwrap_or(f64::INFINITY)).collect())
}

/// The largest magnitude.
pub fn peak(matrix: &Matrix) -> Result<f32, BadWeight> {
    const PART_BYTES: usize = 4 << 20;
    let (cpu, from) = (Cpu::detect(), matrix.format);
    let end = matrix.offset + from.bytes_for(matrix.weights());
    let of_part = |start: usize| {
        matrix.source.visit(start..end.min(start + PART_BYTES), |bytes| {
            Ok(cpu.row_peaks(Chunk::new(bytes, from, from, bytes.len() / from.bytes_for(1)))?[0])
        })
    };
    let parts = (matrix.offset..end).into_par_iter().step_by(PART_BYTES).map(of_part);
    parts.try_reduce(|| 0.0, |first, second| Ok(first.max(second)))
}
