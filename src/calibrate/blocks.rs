//! A quantized matrix in memory. It is written to the output, and also used by the student, the
//! partly quantized model that calibration runs.

use std::ops::Range;

use super::encoder::StepEncoder;
use crate::backend::buffer::Buffer;
use crate::backend::cpu::Cpu;
use crate::backend::gptq::ROW_STEP;
use crate::engine::{Destination, Encoding, Memory, Sink, Task};
use crate::error::Result;
use crate::format::{Format, Plane};
use crate::io::{Source, Span};
use crate::method::{Fit, Subject};
use crate::tensor::{Matrix, Reader, Tile};
use rayon::prelude::*;

/// How many weights are in memory as floats while they are encoded.
pub const SLAB_WEIGHTS: usize = 1 << 24;

pub struct EncodedMatrix {
    format: Format,
    /// The encoded rows, each padded to whole blocks.
    blocks: Vec<u8>,
}

impl EncodedMatrix {
    /// Applies `fit`'s correction to the weights, and quantizes them with GPTQ.
    pub fn fitted(subject: Subject, fit: &Fit, encoder: &mut StepEncoder) -> Result<Self> {
        let Subject { name, matrix, to } = subject;
        let row_bytes = to.bytes_for(padded(matrix.columns, to));
        let slab_rows = (SLAB_WEIGHTS / matrix.columns).next_multiple_of(ROW_STEP).max(ROW_STEP);
        let memory = Memory::<1>::with_capacity(matrix.rows * row_bytes);
        for top in (0..matrix.rows).step_by(slab_rows) {
            let slab = matrix.slice(top..matrix.rows.min(top + slab_rows));
            let mut values = Buffer::unfilled(slab.weights());
            encoder.pool.install(|| {
                read_into(name, &slab, &mut values)?;
                fit.correct(&mut values, top)
            })?;
            let corrected = slab.with_buffer(values);

            // Make one task for each thread, since the engine would run a small matrix on a single
            // thread.
            let threads = encoder.pool.current_num_threads();
            let task_rows = slab.rows.div_ceil(threads).next_multiple_of(ROW_STEP);
            let task_from = |first: usize| {
                let destination = Destination::default().after((top + first) * row_bytes);
                let mut encoding = Encoding::blocks(to, None, destination);
                encoding.gptq = Some(fit.gptq.clone());
                let rows = corrected.slice(first..slab.rows.min(first + task_rows));
                Task::new(name.into(), rows, encoding)
            };
            let tasks: Vec<_> = (0..slab.rows).step_by(task_rows).map(task_from).collect();
            encoder.fill(&tasks, &memory, slab.bytes() as u64)?;
        }
        let [mut blocks] = memory.into_buffers();
        if !fit.order.is_sorted() {
            encoder.pool.install(|| Cpu::restore_order(to, &fit.order, &mut blocks));
        }
        Ok(Self { format: to, blocks })
    }

    /// Reads back the blocks that an earlier run has [written](is_written) for `task`.
    pub fn read_back(sink: &dyn Sink, task: &Task) -> Result<Self> {
        let format = task.encodings[0].to;
        let Matrix { rows, columns, .. } = task.matrix;
        let mut blocks = vec![0; format.bytes_for(rows * padded(columns, format))];
        for &(plane, destination) in &task.encodings[0].planes {
            let bytes = sink.read(destination.file, range_of(task, plane, destination))?;
            plane.restore(format, &bytes, columns, &mut blocks);
        }
        Ok(Self { format, blocks })
    }

    /// Writes the blocks to `task`'s place in the output.
    pub fn write(&self, sink: &dyn Sink, task: &Task) -> Result<()> {
        let mut buffer = Vec::new();
        for &(plane, destination) in &task.encodings[0].planes {
            let bytes = plane.extract(self.format, &self.blocks, task.matrix.columns, &mut buffer);
            sink.write(destination, bytes)?;
        }
        Ok(())
    }

    /// Turns the blocks into a matrix that decodes on demand, to replace `original` in the student.
    pub fn into_matrix(self, original: &Matrix) -> Matrix {
        let &Matrix { rows, columns, .. } = original;
        let span = Span::whole(Source::owned(original.source().path(), self.blocks));
        let stored = Matrix::stored(span, self.format, rows, padded(columns, self.format));
        if stored.columns == columns { stored } else { stored.with_columns((0..columns).collect()) }
    }
}

/// Whether an earlier run has already written all of `task`'s bytes to the output.
pub fn is_written(sink: &dyn Sink, task: &Task) -> bool {
    let mut planes = task.encodings[0].planes.iter();
    planes
        .all(|&(plane, destination)| sink.has(destination.file, range_of(task, plane, destination)))
}

/// Decodes the whole `matrix` into `values`, on all threads. `name` is for messages.
fn read_into(name: &str, matrix: &Matrix, values: &mut [f32]) -> Result<()> {
    let columns = matrix.columns;
    let bands = values.par_chunks_mut(ROW_STEP * columns).enumerate();
    let read = bands.try_for_each_init(
        || Reader::new(Cpu::detect()),
        |reader, (band, values)| {
            let first = band * ROW_STEP;
            let tile = Tile { rows: first..first + values.len() / columns, columns: 0..columns };
            reader.read_finite(matrix, &tile, values)
        },
    );
    read.map_err(|bad_weight| matrix.blame(name, bad_weight))
}

fn range_of(task: &Task, plane: Plane, destination: Destination) -> Range<u64> {
    let bytes = plane.bytes(task.encodings[0].to, task.matrix.rows, task.matrix.columns);
    destination.offset..destination.after(bytes).offset
}

fn padded(columns: usize, format: Format) -> usize {
    columns.next_multiple_of(format.geometry().block_len)
}
