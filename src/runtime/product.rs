//! The large matrix products of calibration, cut into tiles for the CPU's threads or a GPU's slots.
//!
//! The tiles are the same for any number of threads, so that the rounding is too.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use crate::backend::cpu::Cpu;
use crate::backend::gpu::{self, Gpu};
use crate::error::Result;
use crate::model::Module;

pub const CPU_TILE: [usize; 2] = [1024, 384];

pub struct Multiplier<'a> {
    pub cpu: Cpu,
    /// None on the CPU.
    slots: Vec<Mutex<gpu::Multiplier<'a>>>,
}

struct Patch<'a> {
    rows: Range<usize>,
    columns: Range<usize>,
    values: MatMut<'a, f32>,
}

impl<'a> Multiplier<'a> {
    pub fn new(gpu: Option<&'a Gpu>) -> Result<Self> {
        let slots = gpu
            .into_iter()
            .flat_map(|gpu| (0..gpu::SLOTS).map(|_| gpu::Multiplier::new(gpu).map(Mutex::new)));
        Ok(Self { cpu: Cpu::detect(), slots: slots.collect::<Result<_>>()? })
    }

    /// Adds the layer's output for `x` to `y`. Both have a row for each token. Weights are decoded
    /// a tile at a time, so that not even one layer is ever in memory.
    pub fn add_output(&self, module: &Module, x: &[f32], y: &mut [f32]) -> Result<()> {
        let (weights, tokens) = (&module.weights, x.len() / module.weights.columns);
        let x = MatRef::from_row_major_slice(x, tokens, weights.columns);
        let tiles = self.cut(MatMut::from_row_major_slice_mut(y, tokens, weights.rows));
        tiles.into_par_iter().try_for_each(|Patch { rows, columns, values }| {
            let decoded = module.read_rows(columns.clone())?;
            let decoded = MatRef::from_row_major_slice(&decoded, columns.len(), weights.columns);
            self.add(values, x.subrows(rows.start, rows.len()), decoded)
        })?;
        if let Some(bias) = &module.read_bias()? {
            let add_bias =
                |row: &mut [f32]| row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
            y.par_chunks_mut(bias.len()).for_each(add_bias);
        }
        Ok(())
    }

    /// Adds xᵀx to `hessian`, as far as its lower triangle.
    pub fn add_hessian(&self, hessian: MatMut<f32>, x: MatRef<f32>) -> Result<()> {
        let inputs = |range: Range<usize>| x.subcols(range.start, range.len()).transpose();
        self.cut(hessian).into_par_iter().try_for_each(|Patch { rows, columns, values }| {
            let rows_below = columns.start.clamp(rows.start, rows.end)..rows.end;
            let values = values.subrows_mut(rows_below.start - rows.start, rows_below.len());
            if rows_below.is_empty() {
                Ok(())
            } else {
                self.add(values, inputs(rows_below), inputs(columns))
            }
        })
    }

    /// Adds a · bᵀ to `sums`.
    fn add(&self, sums: MatMut<f32>, a: MatRef<f32>, b: MatRef<f32>) -> Result<()> {
        let thread = rayon::current_thread_index().unwrap_or(0);
        match thread.checked_rem(self.slots.len()) {
            Some(slot) => {
                self.slots[slot].lock().unwrap_or_else(PoisonError::into_inner).add(sums, a, b)?
            }
            None => matmul(sums, Accum::Add, a, b.transpose(), 1.0, Par::Seq),
        }
        Ok(())
    }

    fn cut<'m>(&self, mut rest: MatMut<'m, f32>) -> Vec<Patch<'m>> {
        let [height, width] = if self.slots.is_empty() { CPU_TILE } else { gpu::Multiplier::TILE };
        let ((row_count, column_count), mut tiles) = (rest.shape(), Vec::new());
        for top in (0..row_count).step_by(height) {
            let (rows, mut band);
            rows = top..row_count.min(top + height);
            (band, rest) = rest.split_at_row_mut(rows.len());
            for left in (0..column_count).step_by(width) {
                let (columns, values);
                columns = left..column_count.min(left + width);
                (values, band) = band.split_at_col_mut(columns.len());
                tiles.push(Patch { rows: rows.clone(), columns, values });
            }
        }
        tiles
    }
}
