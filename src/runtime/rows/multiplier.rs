//! Multiplies matrices in host memory on the device that runs the model. GPTQ's Cholesky
//! factorization and solves use these products.

use std::sync::Arc;

use faer::{Accum, MatMut, MatRef};

use super::activations::CPU;
use super::product::BAND_VALUES;
use crate::backend::buffer::Buffer;
use crate::backend::cpu::{Factor, LANES, Term};
use crate::backend::gpu::{Array, Product, Stream};
use crate::error::Result;

#[derive(Clone)]
pub struct Multiplier {
    stream: Option<Arc<Stream>>,
    /// The most values that an operand or a result may have.
    longest: usize,
}

/// A matrix prepared as the A or B of products A Bᵀ, so that it is converted or uploaded only once.
pub enum Operand {
    Host(Factor<'static>),
    Device {
        /// The values in row-major order.
        array: Array,
        depth: usize,
    },
}

/// The rows of an operand from row `first` on. `first` must be a multiple of 16.
#[derive(Clone, Copy)]
pub struct OperandRows<'a> {
    operand: &'a Operand,
    first: usize,
}

impl Operand {
    pub fn from(&self, first: usize) -> OperandRows<'_> {
        OperandRows { operand: self, first }
    }
}

impl Multiplier {
    pub const HOST: Self = Self { stream: None, longest: BAND_VALUES };

    /// Multiplies on a GPU, whose `stream` has room for arrays of `longest` values.
    pub fn on(stream: Arc<Stream>, longest: usize) -> Self {
        Self { longest: longest.min(BAND_VALUES), stream: Some(stream) }
    }

    /// Returns this multiplier, or the host's if the GPU has no room for operands of `len` values.
    pub fn for_operands_of(&self, len: usize) -> Self {
        if len <= self.longest { self.clone() } else { Self::HOST }
    }

    /// The most rows that an operand with this many `columns` should have.
    pub fn rows_at_once(&self, columns: usize) -> usize {
        (self.longest / columns / LANES).max(1) * LANES
    }

    /// Prepares `matrix` for products. Either its rows or its columns must be contiguous.
    pub fn operand(&self, matrix: MatRef<f32>) -> Operand {
        let Some(stream) = &self.stream else {
            return Operand::Host(Factor::new(*CPU, matrix).into_owned());
        };
        let (rows, depth) = matrix.shape();
        let mut values = Buffer::unfilled(rows * depth);
        MatMut::from_row_major_slice_mut(&mut values, rows, depth).copy_from(matrix);
        Operand::Device { array: stream.upload(&values), depth }
    }

    /// Computes Σ A Bᵀ over the `pairs`, which must not be empty. The result replaces the row-major
    /// `sums` or is added to them, as `accum` says.
    pub fn multiply(
        &self,
        mut sums: MatMut<f32>,
        accum: Accum,
        pairs: &[[OperandRows; 2]],
    ) -> Result<()> {
        let Some(stream) = &self.stream else {
            let terms: Vec<_> = pairs.iter().map(host_term).collect();
            CPU.multiply_in_tiles(sums, accum, &terms, false);
            return Ok(());
        };
        let (rows, columns) = sums.shape();
        let product = stream.zeros(rows * columns);
        for pair in pairs {
            let [(left, depth), (right, _)] =
                pair.map(|OperandRows { operand, first }| match operand {
                    Operand::Device { array, depth } => (array.view(first * depth, *depth), *depth),
                    Operand::Host(_) => unreachable!("operands are in one place"),
                });
            product.view(0, columns).add_product(left, right, Product::new(rows, columns, depth));
        }
        let product = product.download()?;
        let product = MatRef::from_row_major_slice(&product, rows, columns);
        match accum {
            Accum::Replace => sums.copy_from(product),
            Accum::Add => sums += product,
        }
        Ok(())
    }
}

fn host_term<'a>(&[left, right]: &[OperandRows<'a>; 2]) -> Term<'a> {
    let (Operand::Host(a), Operand::Host(b)) = (left.operand, right.operand) else {
        unreachable!("operands are in one place")
    };
    Term::new(a, b).from(left.first, right.first)
}
