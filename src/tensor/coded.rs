//! Decodes a matrix whose codes, scales and zero points are separate tensors.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Tile;
use crate::format::Precision;
use crate::io::Span;

/// weight = (code − zero point) · scale
#[derive(PartialEq)]
pub struct Coded {
    pub size: [usize; 2],
    pub codes: CodedField,
    pub zero_points: Option<CodedField>,
    /// Starting from 1, each of these steps works on the scale.
    pub scale: Vec<(DecodeStep, CodedField)>,
    /// What the model's runtime rounds each weight to.
    pub precision: Precision,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DecodeStep {
    Multiply,
    Divide,
    Add,
}

/// A number for each weight, where neighbours may share one.
#[derive(PartialEq)]
pub struct CodedField {
    pub bytes: Span,
    pub element: Element,
    /// How many rows and columns share an element.
    pub shared: [usize; 2],
    /// How far apart the elements are along each.
    pub strides: [usize; 2],
    /// How many places in a row share an element, where that may run on into the next row.
    pub run: usize,
    /// How many consecutive rows take turns, element by element.
    pub interleaved_rows: usize,
    /// For each row, the row of elements that it takes, if that follows no rule.
    pub row_groups: Option<Arc<[usize]>>,
    /// The same for each column.
    pub column_groups: Option<Arc<[usize]>>,
}

#[derive(Clone, PartialEq)]
pub enum Element {
    Float(Precision),
    /// An index into 2ⁿ levels, in a stream of bits that starts with the low ones.
    Level(Vec<f32>),
    /// A nibble, where the high one comes first.
    HighFirst([f32; 16]),
}

impl Element {
    /// Consecutive integers from `least`.
    pub fn counting_from(least: i32, bits: usize) -> Self {
        Self::Level((least..least + (1 << bits)).map(|level| level as f32).collect())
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

    /// Steps each of `values` by an element, from `first` on and `stride` apart.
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
        let turns = self.interleaved_rows;
        (row / turns * self.strides[0] + column / self.shared[1] * self.strides[1]) * turns
            + row % turns
    }

    fn covers(&self, [rows, columns]: [usize; 2]) -> Option<bool> {
        // Lengths below this cannot overflow a place.
        let last = |len: usize| len.checked_sub(1).filter(|_| self.strides[0].max(len) < 1 << 30);
        let furthest = |groups: &Option<Arc<[usize]>>, len: usize| match groups {
            Some(groups) if groups.len() != len || groups.iter().any(|&it| it >= 1 << 30) => None,
            Some(groups) => last(len).and((0..len).max_by_key(|&at| groups[at])),
            None => last(len),
        };
        let row = furthest(&self.row_groups, rows)?;
        let column = furthest(&self.column_groups, columns)?;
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
            scale: vec![(DecodeStep::Multiply, scales)],
            precision,
        }
    }

    /// Whether every tensor is long enough for the shape that the model claims.
    pub(super) fn is_whole(&self) -> bool {
        self.fields().all(|field| field.covers(self.size) == Some(true))
    }

    fn fields(&self) -> impl Iterator<Item = &CodedField> {
        self.scale.iter().map(|(_, field)| field).chain([&self.codes]).chain(&self.zero_points)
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
    }
}

/// The tensors say how they are coded, so their places tell one matrix from another.
impl Hash for Coded {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fields().for_each(|field| field.bytes.hash(state));
    }
}
