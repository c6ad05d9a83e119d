//! The operations that run a model. Each method queues the shader of its name in `shaders/model`, with
//! `self` as that shader's y.

use std::sync::Arc;

use super::stream::{Array, Launch, Stream};
use crate::backend::formula::{Binary, Unary};
use crate::error::Result;
use crate::format::{Format, Lattice};

const LANES: usize = 64;
const PRODUCT_SIDE: usize = 128;

/// Lavapipe ends an invocation's loops after 65,535 turns, so longer sums take several dispatches.
const LONGEST_SUM: usize = 1 << 14;

/// The tokens are summarized in this many shares, each by invocations of its own.
pub const SUMMARY_SHARES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Decode(Format),
    Product,
    Map,
    Combine,
    Shuffle,
    Standardize,
    Softmax,
    Rotate,
    Convolve,
    DeltaRule,
    Summarize,
}

/// Matrices of one shape within an array.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub array: &'a Array,
    pub first: usize,
    /// From one row to the next, one column to the next, and one matrix to the next.
    pub strides: [usize; 3],
}

/// The sizes in scale · A Bᵀ.
#[derive(Clone, Copy)]
pub struct Product {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub members: usize,
    /// How many members in a row have the same B.
    pub sharing: usize,
    pub scale: f32,
}

/// Where [`Array::shuffle`] reads or writes: from a column on, in all rows or in those listed.
#[derive(Clone, Copy)]
pub struct Place {
    pub width: usize,
    pub column: usize,
    pub is_listed: bool,
}

/// Weights on the device, in the format of their file.
pub struct Stored {
    format: Format,
    weights: usize,
    bytes: Array,
    grid: Option<Array>,
}

impl Product {
    pub fn new(rows: usize, columns: usize, depth: usize) -> Self {
        Self { rows, columns, depth, members: 1, sharing: 1, scale: 1.0 }
    }
}

impl Launch<'_> {
    fn new(operation: Operation, invocations: usize) -> Self {
        let groups = invocations.div_ceil(LANES);
        Self {
            operation,
            arguments: &[],
            x: None,
            side: None,
            state: None,
            groups,
            multiply_adds: 0,
        }
    }
}

fn bits(value: f32) -> usize {
    value.to_bits() as usize
}

impl Stored {
    /// `format` is among [`Format::GGUF_TARGETS`].
    pub fn new(stream: &Arc<Stream>, format: Format, weights: usize, bytes: &[u8]) -> Self {
        let points = |it: Lattice| Vec::from_iter(it.grid.points.iter().map(|&it| f32::from(it)));
        let grid = format.lattice().map(|it| stream.upload(&points(it)));
        Self { format, weights, bytes: stream.upload(bytes), grid }
    }

    pub fn decode(&self) -> Array {
        let (y, launch) = (
            self.bytes.stream.zeros(self.weights),
            Launch::new(Operation::Decode(self.format), self.weights),
        );
        y.launch(Launch {
            arguments: &[self.weights],
            x: self.grid.as_ref(),
            side: Some(&self.bytes),
            ..launch
        });
        y
    }
}

impl View<'_> {
    pub fn transposed(self) -> Self {
        let [row, column, member] = self.strides;
        Self { strides: [column, row, member], ..self }
    }

    /// Each of its own rows is contiguous.
    pub fn add_product(self, a: View, b: View, sizes: Product) {
        let Product { rows, columns, depth, members, sharing, scale } = sizes;
        for start in (0..depth).step_by(LONGEST_SUM) {
            let len = LONGEST_SUM.min(depth - start);
            let words = |View { first, strides: [row, column, member], .. }, start| {
                [first + start * column, row, column, member]
            };
            let views = [words(a, start), words(b, start), words(self, 0)];
            self.array.launch(Launch {
                operation: Operation::Product,
                arguments: &[
                    views.as_flattened(),
                    &[rows, columns, len, members, sharing, bits(scale)],
                ]
                .concat(),
                x: Some(a.array),
                side: Some(b.array),
                state: None,
                groups: members * rows.div_ceil(PRODUCT_SIDE) * columns.div_ceil(PRODUCT_SIDE),
                multiply_adds: members * rows * columns * len,
            });
        }
    }
}

impl Array {
    /// From `first` on, as a matrix with rows of `width`.
    pub fn view(&self, first: usize, width: usize) -> View<'_> {
        View { array: self, first, strides: [width, 1, 0] }
    }

    pub fn map(&self, formula: Unary) {
        let (case, factor) = match formula {
            Unary::Silu => (0, 0.0),
            Unary::Gelu => (1, 0.0),
            Unary::Sigmoid => (2, 0.0),
            Unary::Softplus => (3, 0.0),
            Unary::Exp => (4, 0.0),
            Unary::Times(factor) => (5, factor),
            Unary::SoftCap(cap) => (6, cap),
        };
        self.launch(Launch {
            arguments: &[case, bits(factor)],
            ..Launch::new(Operation::Map, self.len())
        });
    }

    pub fn combine(&self, formula: Binary, width: usize, x: &Self, x_width: usize) {
        let arguments = &[formula as usize, width, x_width];
        self.launch(Launch {
            arguments,
            x: Some(x),
            ..Launch::new(Operation::Combine, self.len())
        });
    }

    /// Adds `[rows, columns]` values of `x`.
    pub fn shuffle(&self, to: Place, x: &Self, from: Place, size: [usize; 2], list: &[usize]) {
        let list = Vec::from_iter(list.iter().map(|&it| it as u32));
        let list = (!list.is_empty()).then(|| self.stream.upload(&list));
        let places = [from, to].map(|it| [it.width, it.column, it.is_listed.into()]);
        let arguments = &[&size, places.as_flattened()].concat();
        let launch = Launch::new(Operation::Shuffle, size[0] * size[1]);
        self.launch(Launch { arguments, x: Some(x), side: list.as_ref(), ..launch });
    }

    pub fn standardize(&self, len: usize, is_centred: bool, epsilon: f32) {
        let launch = Launch::new(Operation::Standardize, self.len() / len * LANES);
        self.launch(Launch { arguments: &[len, is_centred.into(), bits(epsilon)], ..launch });
    }

    /// `heads` has the ALiBi slope and the sink of each.
    pub fn softmax(
        &self,
        heads: &Self,
        [queries, keys]: [usize; 2],
        window: usize,
        cap: Option<f32>,
    ) {
        let arguments = &[queries, keys, window.min(keys), bits(cap.unwrap_or(0.0))];
        let launch = Launch::new(Operation::Softmax, self.len() / keys * LANES);
        self.launch(Launch { arguments, x: Some(heads), ..launch });
    }

    pub fn rotate(
        &self,
        angles: &Self,
        [heads, head_len, pairs]: [usize; 3],
        are_neighbours: bool,
    ) {
        let arguments = &[heads, head_len, pairs, are_neighbours.into()];
        let launch = Launch::new(Operation::Rotate, self.len() / head_len * pairs);
        self.launch(Launch { arguments, x: Some(angles), ..launch });
    }

    pub fn convolve(&self, x: &Self, kernels: &Self, taps: usize, sequence_len: usize) {
        let arguments = &[kernels.len() / taps, taps, sequence_len];
        let launch = Launch::new(Operation::Convolve, self.len());
        self.launch(Launch { arguments, x: Some(x), side: Some(kernels), ..launch });
    }

    pub fn delta_rule(
        &self,
        qkv: &Self,
        gates: &Self,
        sequence_len: usize,
        [heads, key_heads, len]: [usize; 3],
        goes_round_keys: bool,
    ) {
        let (columns, step) = (self.len() / sequence_len, (LONGEST_SUM / len).max(1));
        let state = self.stream.zeros(columns * len);
        for start in (0..sequence_len).step_by(step) {
            let end = sequence_len.min(start + step);
            self.launch(Launch {
                arguments: &[
                    sequence_len,
                    start,
                    end,
                    heads,
                    key_heads,
                    len,
                    goes_round_keys.into(),
                ],
                x: Some(qkv),
                side: Some(gates),
                state: Some(&state),
                ..Launch::new(Operation::DeltaRule, columns)
            });
        }
    }

    pub fn summarize(&self, x: &Self, is_first: bool) {
        let arguments = &[self.len() / 3 / SUMMARY_SHARES, SUMMARY_SHARES, is_first.into()];
        self.launch(Launch {
            arguments,
            x: Some(x),
            ..Launch::new(Operation::Summarize, self.len() / 3)
        });
    }
}

impl Stream {
    /// Sums of small integers are exact in any order.
    pub(super) fn multiplies_rightly(self: &Arc<Self>) -> Result<bool> {
        let ([rows, columns, depth], mut random) = ([70, 130, 21], fastrand::Rng::with_seed(0));
        let [a, b] = [rows, columns]
            .map(|it| Vec::from_iter((0..it * depth).map(|_| f32::from(random.i8(..)))));
        let (sums, [left, right]) =
            (self.zeros(rows * columns), [&a, &b].map(|it| self.upload(it)));
        let sizes = Product::new(rows, columns, depth);
        sums.view(0, columns).add_product(left.view(0, depth), right.view(0, depth), sizes);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let expected = a.chunks(depth).flat_map(|a| b.chunks(depth).map(move |b| dot(a, b)));
        Ok(expected.eq(sums.download()?))
    }
}
