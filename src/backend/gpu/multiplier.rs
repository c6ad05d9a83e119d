//! The GPU matmul for calibration.

use faer::{Mat, MatMut, MatRef};
use wgpu::ComputePipeline;

use super::slot::{Dispatch, PRODUCT_SIDE, Slot};
use super::{Failure, Gpu, Kernel, blame};
use crate::error::Result;
use crate::format::Format;

/// The largest inner dimension of one dispatch, and the multiple that it is padded to.
const DEPTH: usize = 2048;
const DEPTH_STEP: usize = 16;

/// One thread's handle for multiplying on a GPU.
pub struct Multiplier<'a> {
    gpu: &'a Gpu,
    slot: Slot<'a>,
}

impl<'a> Multiplier<'a> {
    /// The most rows that `a` and `b` may have in [`Self::add`].
    pub const TILE: [usize; 2] = [512, 2048];

    pub fn new(gpu: &'a Gpu) -> Result<Self> {
        let slot = Slot::new(gpu, 4 * Self::TILE[1] * DEPTH)
            .map_err(|failure| blame(&gpu.name, failure))?;
        Ok(Self { gpu, slot })
    }

    /// Adds a · bᵀ to `sums`.
    pub fn add(&mut self, sums: MatMut<f32>, a: MatRef<f32>, b: MatRef<f32>) -> Result<()> {
        let gpu = self.gpu;
        let pipeline = gpu.prepare(Kernel::Product, |pipeline| self.self_test(pipeline))?;
        self.dispatch(&pipeline, sums, a, b).map_err(|failure| blame(&gpu.name, failure))
    }

    /// Sums of small integers are exact in any order.
    fn self_test(&mut self, pipeline: &ComputePipeline) -> Result<(), Failure> {
        let mut random = fastrand::Rng::with_seed(0);
        let [a, b] = [70, 130].map(|rows| Mat::from_fn(rows, 40, |_, _| f32::from(random.i8(..))));
        let mut sums = Mat::zeros(a.nrows(), b.nrows());
        self.dispatch(pipeline, sums.as_mut(), a.as_ref(), b.as_ref())?;
        let dot = |i, j| (0..a.ncols()).map(|k| a[(i, k)] * b[(j, k)]).sum::<f32>();
        let is_right = sums == Mat::from_fn(a.nrows(), b.nrows(), dot);
        if is_right { Ok(()) } else { Err("its matrix product is wrong in the self-test".into()) }
    }

    fn dispatch(
        &mut self,
        pipeline: &ComputePipeline,
        mut sums: MatMut<f32>,
        a: MatRef<f32>,
        b: MatRef<f32>,
    ) -> Result<(), Failure> {
        let [height, width] = [a, b].map(|factor| factor.nrows().next_multiple_of(PRODUCT_SIDE));
        let mut product = vec![0f32; height * width];
        for first in (0..a.ncols()).step_by(DEPTH) {
            let len = DEPTH.min(a.ncols() - first);
            let depth = len.next_multiple_of(DEPTH_STEP);
            let [left, right] = [(a, height), (b, width)].map(|(factor, rows)| {
                let mut padded = vec![0.0; rows * depth];
                let all = MatMut::from_row_major_slice_mut(&mut padded, rows, depth);
                all.submatrix_mut(0, 0, factor.nrows(), len).copy_from(factor.subcols(first, len));
                padded
            });
            let dispatch = Dispatch {
                kernel: Kernel::Product,
                pipeline,
                source: bytemuck::cast_slice(&right),
                source_format: Format::F32,
                is_repeat: false,
                columns: depth,
                side_inputs: &left,
                carry: None,
            };
            self.slot.run(&dispatch, bytemuck::cast_slice_mut(&mut product))?;
            sums += MatRef::from_row_major_slice(&product, height, width).submatrix(
                0,
                0,
                a.nrows(),
                b.nrows(),
            );
        }
        Ok(())
    }
}
