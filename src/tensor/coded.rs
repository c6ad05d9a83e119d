//! Decodes a matrix whose codes, scales and zero points are separate tensors.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Tile;
use crate::format::{Precision, SWIZZLE_ROWS, swizzled};
use crate::io::Span;

/// weight = (code − zero point) · scale + offset
#[derive(PartialEq)]
pub struct Coded {
    pub size: [usize; 2],
    pub codes: CodedField,
    pub zero_points: Option<CodedField>,
    /// The scale starts as 1, and each step multiplies it by, divides it by or adds one field.
    pub scale: Vec<(DecodeStep, CodedField)>,
    pub offsets: Option<CodedField>,
    /// If set, code · scale is rounded to an int8, and then multiplied by this.
    pub int8_scales: Option<CodedField>,
    /// What the model's runtime rounds each weight to.
    pub precision: Precision,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DecodeStep {
    Multiply,
    Divide,
    Add,
}

/// The codes, the scales or the zero points: one number for each weight, which its neighbours may
/// share.
#[derive(PartialEq)]
pub struct CodedField {
    pub bytes: Span,
    pub element: Element,
    /// How many rows and columns share an element.
    pub shared: [usize; 2],
    /// The distance between the elements of two groups of rows, and of two groups of columns.
    pub strides: [usize; 2],
    /// How many consecutive weights share an element, in blocks that may run on into the next row.
    pub run: usize,
    /// How many consecutive rows are packed together, one element of each in turn.
    pub interleaved_rows: usize,
    /// Whether the elements are in [tiles](swizzled), and not row by row.
    pub is_swizzled: bool,
    /// GPTQ's `g_idx`: the group of each row, where groups are not runs of neighbouring rows.
    pub row_groups: Option<Arc<[usize]>>,
    /// The same for each column.
    pub column_groups: Option<Arc<[usize]>>,
}

#[derive(Clone, PartialEq)]
pub enum Element {
    Float(Precision),
    /// An index into 2ⁿ levels, in a stream of bits that starts with the low ones.
    Level(Vec<f32>),
    /// A 4-bit index into these levels. The high nibble of a byte comes first, as in bitsandbytes.
    HighFirst([f32; 16]),
}

impl Element {
    /// Consecutive integers from `least`.
    pub fn counting_from(least: i32, bits: usize) -> Self {
        Self::Level((least..least + (1 << bits)).map(|level| level as f32).collect())
    }

    /// The scale of an MX block: 2^(code − 127).
    pub fn e8m0() -> Self {
        Self::Level((0..256).map(|code| 2f64.powi(code - 127) as f32).collect())
    }

    pub fn twos_complement(bits: usize) -> Self {
        let half = 1 << (bits - 1);
        Self::Level((0..half).chain(-half..0).map(|level| level as f32).collect())
    }

    fn bits(&self) -> usize {
        match self {
            Self::Float(precision) => 8 * precision.format().bytes_for(1),
            Self::Level(levels) => levels.len().ilog2() as usize,
            Self::HighFirst(_) => 4,
        }
    }

    /// Applies the step to each of `values`, with the elements from `first` on, `stride` apart.
    fn apply(
        &self,
        bytes: &[u8],
        first: usize,
        stride: usize,
        values: &mut [f32],
        step: impl Fn(f32, f32) -> f32,
    ) {
        if let (Self::Level(levels), 1) = (self, stride)
            && let Ok(levels) = <&[f32; 256]>::try_from(&levels[..])
        {
            let codes = values.iter_mut().zip(&bytes[first..]);
            return codes
                .for_each(|(value, &code)| *value = step(*value, levels[usize::from(code)]));
        }
        let indices = values.iter_mut().zip((first..).step_by(stride));
        indices.for_each(|(value, index)| *value = step(*value, self.read(bytes, index)));
    }

    #[inline]
    fn read(&self, bytes: &[u8], index: usize) -> f32 {
        let byte = index * self.bits() / 8;
        let shift = index * self.bits() % 8;
        match self {
            Self::Float(precision) => precision.read(&bytes[byte..]),
            Self::Level(levels) => {
                let pair = u16::from_le_bytes([bytes[byte], *bytes.get(byte + 1).unwrap_or(&0)]);
                levels[usize::from(pair >> shift) & (levels.len() - 1)]
            }
            Self::HighFirst(levels) => levels[usize::from(bytes[byte] >> (4 - shift) & 15)],
        }
    }
}

impl CodedField {
    /// Row by row, with `row_len` elements in each.
    pub fn new(bytes: Span, element: Element, shared: [usize; 2], row_len: usize) -> Self {
        Self {
            bytes,
            element,
            shared,
            strides: [row_len, 1],
            run: 1,
            interleaved_rows: 1,
            is_swizzled: false,
            row_groups: None,
            column_groups: None,
        }
    }

    /// One element for each `run` weights of the flattened matrix.
    pub fn flat(bytes: Span, element: Element, columns: usize, run: usize) -> Self {
        Self { run, ..Self::new(bytes, element, [1, 1], columns) }
    }

    fn place(&self, row: usize, column: usize) -> usize {
        let row = self.row_groups.as_ref().map_or(row, |groups| groups[row]);
        let column = self.column_groups.as_ref().map_or(column, |groups| groups[column]);
        let row = row / self.shared[0];
        if self.is_swizzled {
            return swizzled(row, column / self.shared[1], self.strides[0]);
        }
        let turns = self.interleaved_rows;
        (row / turns * self.strides[0] + column / self.shared[1] * self.strides[1]) * turns
            + row % turns
    }

    fn covers(&self, [rows, columns]: [usize; 2]) -> Option<bool> {
        // Lengths are bounded, so that an element's index cannot overflow.
        let last = |len: usize| len.checked_sub(1).filter(|_| self.strides[0].max(len) < 1 << 30);
        let furthest = |groups: &Option<Arc<[usize]>>, len: usize| match groups {
            Some(groups) if groups.len() != len || groups.iter().any(|&it| it >= 1 << 30) => None,
            Some(groups) => last(len).and((0..len).max_by_key(|&at| groups[at])),
            None => last(len),
        };
        let row = furthest(&self.row_groups, rows)?;
        let column = furthest(&self.column_groups, columns)?;
        // The last row of a tile is not the one that lies furthest, unless the tile is whole.
        let row = if self.is_swizzled { rows.next_multiple_of(SWIZZLE_ROWS) - 1 } else { row };
        let index = self.place(row, column).checked_div(self.run)?;
        Some(index < 8 * self.bytes.range.len() / self.element.bits())
    }

    fn apply(&self, step: impl Fn(f32, f32) -> f32, tile: &Tile, values: &mut [f32]) {
        let bytes = self.bytes.bytes();
        let Tile { rows, columns } = tile;
        for (mut rest, row) in values.chunks_mut(columns.len()).zip(rows.clone()) {
            // Each weight has an element of its own, as codes do.
            if self.shared[1] == 1 && self.run == 1 && self.column_groups.is_none() {
                let first = self.place(row, columns.start);
                let stride = self.strides[1] * self.interleaved_rows;
                self.element.apply(bytes, first, stride, rest, &step);
                continue;
            }
            while !rest.is_empty() {
                let column = columns.end - rest.len();
                let place = self.place(row, column);
                let len =
                    (self.shared[1] - column % self.shared[1]).max(self.run - place % self.run);
                let element = self.element.read(bytes, place / self.run);
                let (sharing, later) = rest.split_at_mut(len.min(rest.len()));
                sharing.iter_mut().for_each(|value| *value = step(*value, element));
                rest = later;
            }
        }
        let offset = |row, column| {
            self.bytes.range.start + self.place(row, column) / self.run * self.element.bits() / 8
        };
        let [first, last] =
            [offset(rows.start, columns.start), offset(rows.end - 1, columns.end - 1)];
        self.bytes.source.release(first.min(last)..first.max(last) + 1);
    }
}

impl Coded {
    pub fn new(
        size: [usize; 2],
        codes: CodedField,
        scales: CodedField,
        precision: Precision,
    ) -> Self {
        Self {
            size,
            codes,
            zero_points: None,
            offsets: None,
            int8_scales: None,
            scale: vec![(DecodeStep::Multiply, scales)],
            precision,
        }
    }

    /// Whether every tensor is long enough for the shape that the model claims.
    pub(super) fn is_whole(&self) -> bool {
        self.fields().all(|field| field.covers(self.size) == Some(true))
    }

    fn fields(&self) -> impl Iterator<Item = &CodedField> {
        let optional = [&self.zero_points, &self.offsets, &self.int8_scales].into_iter().flatten();
        self.scale.iter().map(|(_, field)| field).chain([&self.codes]).chain(optional)
    }

    pub(super) fn read(&self, tile: &Tile, values: &mut [f32]) {
        let mut scales = vec![1.0; values.len()];
        for (step, field) in &self.scale {
            match step {
                DecodeStep::Multiply => field.apply(|scale, it| scale * it, tile, &mut scales),
                DecodeStep::Divide => field.apply(|scale, it| scale / it, tile, &mut scales),
                DecodeStep::Add => field.apply(|scale, it| scale + it, tile, &mut scales),
            }
        }
        self.codes.apply(|_, code| code, tile, values);
        self.zero_points
            .iter()
            .for_each(|field| field.apply(|code, zero| code - zero, tile, values));
        for (value, scale) in values.iter_mut().zip(scales) {
            *value = self.precision.round(*value * scale);
        }
        if let Some(offsets) = &self.offsets {
            offsets.apply(|value, offset| value + offset, tile, values);
        }
        if let Some(scales) = &self.int8_scales {
            let step = |value: f32, scale| value.round_ties_even().clamp(-127.0, 127.0) * scale;
            scales.apply(step, tile, values);
        }
    }
}

/// Hashes only where the tensors are in their files, since that settles how they are coded.
impl Hash for Coded {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fields().for_each(|field| field.bytes.hash(state));
    }
}
