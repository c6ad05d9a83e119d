//! A tensor whose elements lie at any strides in its storage, as PyTorch's may.

use super::tile::Tile;
use crate::io::Span;

#[derive(Clone, Copy, PartialEq, Hash)]
pub struct Axis {
    pub len: usize,
    /// The distance from one index to the next, in elements. With 0, all indices share an element.
    pub stride: usize,
}

/// As a matrix, its rows run along the last axis.
#[derive(Clone, PartialEq, Hash)]
pub struct Strided {
    /// From its first element to its last.
    pub bytes: Span,
    pub axes: Vec<Axis>,
    element_len: usize,
}

impl Strided {
    /// Element `[i, j, …]` is element `offset` + i · stride₀ + j · stride₁ + … of `storage`. None if
    /// one lies outside it, or if the size overflows.
    pub fn new(storage: &Span, element_len: usize, offset: usize, axes: Vec<Axis>) -> Option<Self> {
        // The size in bits has to fit, even without any axis of length 0.
        axes.iter().try_fold(u64::BITS as usize, |bits, axis| bits.checked_mul(axis.len.max(1)))?;
        if axes.iter().any(|axis| axis.len == 0) {
            return Some(Self { bytes: storage.part(0..0, element_len), axes, element_len });
        }
        let mut last = offset;
        for Axis { len, stride } in &axes {
            last = last.checked_add(stride.checked_mul(len - 1)?)?;
        }
        let fits = last < storage.range.len() / element_len;
        fits.then(|| Self { bytes: storage.part(offset..last + 1, element_len), axes, element_len })
    }

    /// Its size in bytes once each element has a place of its own.
    pub fn dense_len(&self) -> usize {
        self.rows() * self.columns().len * self.element_len
    }

    /// Whether `bytes` are its elements in row-major order. The stride of an axis of length 1 is
    /// never used, and so may be anything.
    pub fn is_contiguous(&self) -> bool {
        let mut dense_stride = 1;
        for axis in self.axes.iter().rev().filter(|axis| axis.len != 1) {
            if axis.stride != dense_stride {
                return self.bytes.range.is_empty();
            }
            dense_stride *= axis.len;
        }
        true
    }

    /// Its elements in row-major order. It must not be empty.
    pub fn to_dense(&self) -> Vec<u8> {
        let mut dense = vec![0; self.dense_len()];
        self.read(&Tile { rows: 0..self.rows(), columns: 0..self.columns().len }, &mut dense);
        dense
    }

    pub(super) fn rows(&self) -> usize {
        self.outer_axes().map(|axis| axis.len).product()
    }

    pub(super) fn columns(&self) -> Axis {
        self.axes.last().copied().unwrap_or(Axis { len: 1, stride: 1 })
    }

    /// All axes but the last, from the inside out.
    fn outer_axes(&self) -> impl Iterator<Item = &Axis> {
        self.axes.iter().rev().skip(1)
    }

    /// The element at which a row starts.
    fn start_of(&self, mut row: usize) -> usize {
        let mut start = 0;
        for Axis { len, stride } in self.outer_axes() {
            start += row % len * stride;
            row /= len;
        }
        start
    }

    pub(super) fn read(&self, tile: &Tile, output: &mut [u8]) {
        let bytes = self.bytes.bytes();
        let element_len = self.element_len;
        let stride = self.columns().stride;
        let mut lowest = bytes.len();
        let mut highest = 0;
        let lines = output.chunks_mut(tile.columns.len() * element_len);
        for (row, line) in tile.rows.clone().zip(lines) {
            let start = self.start_of(row);
            let place_of = |column: usize| (start + column * stride) * element_len;
            let first = place_of(tile.columns.start);
            if stride == 1 {
                line.copy_from_slice(&bytes[first..first + line.len()]);
            } else {
                for (column, element) in tile.columns.clone().zip(line.chunks_mut(element_len)) {
                    element.copy_from_slice(&bytes[place_of(column)..][..element_len]);
                }
            }
            lowest = lowest.min(first);
            highest = highest.max(place_of(tile.columns.end - 1));
        }
        let touched = self.bytes.part(lowest..highest + element_len, 1);
        touched.source.release(touched.range);
    }
}
