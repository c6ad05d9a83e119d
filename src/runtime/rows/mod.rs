//! Activations, and the operations on them. Each operation runs where its operands are: in the
//! host's memory, or on a GPU.

mod attention;
mod elementwise;
mod layout;
mod product;
mod recurrence;
mod rope;

use std::sync::{Arc, LazyLock};

use faer::MatRef;
use rayon::prelude::*;

use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Array, Stream};
use crate::error::Result;
pub use attention::{Attention, most_scores};
pub use product::{Gram, WEIGHT_TILE, band_height};
pub use rope::Angles;

pub static CPU: LazyLock<Cpu> = LazyLock::new(Cpu::detect);

/// A row of numbers for each token.
#[derive(Clone)]
pub struct Rows {
    values: Values,
    pub width: usize,
}

#[derive(Clone)]
enum Values {
    Host(Vec<f32>),
    Device(Array),
}

impl Default for Rows {
    fn default() -> Self {
        Self::new(Vec::new(), 1)
    }
}

impl Rows {
    pub fn new(values: Vec<f32>, width: usize) -> Self {
        Self { values: Values::Host(values), width }
    }

    pub fn of_array(array: Array, width: usize) -> Self {
        Self { values: Values::Device(array), width }
    }

    /// Zeros, in the same place as these rows.
    pub fn zeros(&self, tokens: usize, width: usize) -> Self {
        match self.array() {
            Some(array) => Self::of_array(array.stream.zeros(tokens * width), width),
            None => Self::new(vec![0.0; tokens * width], width),
        }
    }

    pub fn tokens(&self) -> usize {
        self.array().map_or_else(|| self.host().len(), Array::len) / self.width
    }

    /// Moves them to a GPU, if there is one and they are not there yet.
    pub fn on(self, stream: Option<&Arc<Stream>>) -> Self {
        match (&self.values, stream) {
            (Values::Host(values), Some(stream)) => {
                Self::of_array(stream.upload(values), self.width)
            }
            _ => self,
        }
    }

    pub fn into_values(self) -> Result<Vec<f32>> {
        match self.values {
            Values::Host(values) => Ok(values),
            Values::Device(array) => array.download(),
        }
    }

    pub fn array(&self) -> Option<&Array> {
        if let Values::Device(array) = &self.values { Some(array) } else { None }
    }

    pub fn host(&self) -> &[f32] {
        let Values::Host(values) = &self.values else { unreachable!("operands are in one place") };
        values
    }

    fn host_mut(&mut self) -> &mut [f32] {
        let Values::Host(values) = &mut self.values else {
            unreachable!("operands are in one place")
        };
        values
    }

    fn row(&self, token: usize) -> &[f32] {
        &self.host()[token * self.width..][..self.width]
    }

    pub fn matrix(&self) -> MatRef<'_, f32> {
        MatRef::from_row_major_slice(self.host(), self.tokens(), self.width)
    }

    pub fn change_rows(&mut self, change: impl Fn(usize, &mut [f32]) + Sync) {
        let width = self.width;
        let rows = self.host_mut().par_chunks_mut(width).with_min_len(16);
        rows.enumerate().for_each(|(token, row)| change(token, row));
    }
}
