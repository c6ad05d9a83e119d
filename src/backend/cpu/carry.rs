//! GPTQ's lazy batch update, E B, which carries the errors of all earlier panels into the next
//! panel. E and B are both rounded to [`Strip`]s, so each panel's product is exact in integers.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::instruction_set::{Cpu, dispatch};
use super::lanes::*;
use super::pairs::dot;
use crate::backend::buffer::Buffer;
use crate::backend::gptq::{PANEL, Strip};

/// How many rows are multiplied together. They fill two SIMD vectors.
const GROUP_ROWS: usize = 2 * LANES;

/// E, the rounding errors of the panels that are quantized so far.
pub struct Errors {
    /// For each group of rows, a [`GroupStrip`] for each panel.
    strips: Buffer,
    panels: usize,
}

/// The errors of one group of rows in one panel.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct GroupStrip {
    /// The errors as 16-bit integers. Each word packs two columns, and each lane is one row.
    pairs: [[u32; GROUP_ROWS]; PANEL / 2],
    units: [f32; GROUP_ROWS],
}

impl Errors {
    pub fn new(rows: usize, columns: usize) -> Self {
        let panels = columns.div_ceil(PANEL);
        let bytes = rows.div_ceil(GROUP_ROWS) * panels * size_of::<GroupStrip>();
        Self { strips: Buffer::unfilled(bytes / size_of::<f32>()), panels }
    }

    /// Stores the `errors` of one panel, a row of [`PANEL`] values for each row of weights. They
    /// are rounded in place.
    pub fn set_panel(&mut self, panel: usize, errors: &mut [f32]) {
        let groups =
            bytemuck::cast_slice_mut::<_, GroupStrip>(&mut self.strips).chunks_mut(self.panels);
        for (group, rows) in groups.zip(errors.chunks_mut(GROUP_ROWS * PANEL)) {
            let GroupStrip { pairs, units } = &mut group[panel];
            // In a short last group, the unused lanes keep a unit of 0, so their stale integers add
            // nothing.
            units.fill(0.0);
            for (lane, row) in rows.chunks_mut(PANEL).enumerate() {
                units[lane] = Strip::round(row);
                let strip = Strip::of_rounded(row, units[lane]);
                for (lanes, &pair) in pairs.iter_mut().zip(pairs_of(&strip)) {
                    lanes[lane] = pair;
                }
            }
        }
    }

    /// Adds E B to the `values` of a panel, which has rows of `width`. `carry` is that panel's B.
    pub fn add_carried(&self, cpu: Cpu, carry: &[Strip], values: &mut [f32], width: usize) {
        let groups = bytemuck::cast_slice::<_, GroupStrip>(&self.strips).chunks(self.panels);
        for (errors, rows) in groups.zip(values.chunks_mut(GROUP_ROWS * width)) {
            dispatch!(cpu, simd => add_to_group(simd, errors, carry, rows, width));
        }
    }
}

fn pairs_of(strip: &Strip) -> &[u32; PANEL / 2] {
    bytemuck::cast_ref(&strip.integers)
}

#[simd]
fn add_to_group<S: Simd>(
    simd: S,
    errors: &[GroupStrip],
    carry: &[Strip],
    rows: &mut [f32],
    width: usize,
) {
    // Take as many columns at a time as fit in the SIMD registers.
    if size_of::<S::f32s>() == size_of::<Floats<S>>() {
        add_by_columns::<S, 8>(simd, errors, carry, rows, width);
    } else {
        add_by_columns::<S, 2>(simd, errors, carry, rows, width);
    }
}

#[inline(always)]
fn add_by_columns<S: Simd, const COLUMNS: usize>(
    simd: S,
    errors: &[GroupStrip],
    carry: &[Strip],
    rows: &mut [f32],
    width: usize,
) {
    for first in (0..width).step_by(COLUMNS) {
        // Each panel's product is exact, but their float sum is not, so the GPU adds them in this
        // same order.
        let mut totals = [[splat(simd, 0.0); 2]; COLUMNS];
        for (errors, carry) in errors.iter().zip(carry.chunks(PANEL)) {
            let carry = &carry[first..][..COLUMNS];
            let mut sums = [[Ints::splat(simd, 0); 2]; COLUMNS];
            for k in 0..PANEL / 2 {
                for column in 0..COLUMNS {
                    let b = Words::splat(simd, pairs_of(&carry[column])[k]).bitcast();
                    for band in 0..2 {
                        let e = Words::from_slice(simd, &errors.pairs[k][band * LANES..][..LANES]);
                        sums[column][band] += dot(b, e.bitcast());
                    }
                }
            }
            for column in 0..COLUMNS {
                for band in 0..2 {
                    let units = Floats::from_slice(simd, &errors.units[band * LANES..][..LANES]);
                    totals[column][band] +=
                        sums[column][band].to_float::<Floats<S>>() * (units * carry[column].unit);
                }
            }
        }
        for (lane, row) in rows.chunks_mut(width).enumerate() {
            for (value, total) in row[first..].iter_mut().zip(&totals) {
                *value += total[lane / LANES][lane % LANES];
            }
        }
    }
}
