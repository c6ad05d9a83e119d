//! The operations that run a model. Each method queues the shader of its name in `shaders/model`, with
//! `self` as that shader's y.

use super::launch::{Launch, Operation};
use super::stream::{Array, OperationInputs};
use crate::backend::fake_quant::{FakeQuant, Scale};
use crate::backend::formula::{Binary, Unary};

/// A workgroup of the product fills a square of sums with this side.
pub const PRODUCT_SIDE: usize = 128;

/// A longer sum takes several launches. That bounds the work of one workgroup at any context, and
/// lavapipe ends an invocation's loops after 65,535 turns.
const LONGEST_SUM: usize = 1 << 14;

/// The tokens are summarized in this many shares, each by invocations of its own.
pub const SUMMARY_SHARES: usize = 4;

/// Matrices of one shape within an array.
#[derive(Clone, Copy)]
pub struct ArrayView<'a> {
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
pub struct ShufflePlace {
    pub width: usize,
    pub column: usize,
    pub is_listed: bool,
}

/// The scores that [`Array::softmax`] takes: a matrix of queries by keys for each of some heads.
pub struct Scores {
    pub first_head: usize,
    pub queries: usize,
    pub keys: usize,
    /// Which of the keys is the first query's own.
    pub first_own: usize,
    /// How many keys a query sees before its own, and after it.
    pub behind: usize,
    pub ahead: usize,
    pub cap: Option<f32>,
}

/// The sizes that [`Array::selective_scan`] takes.
pub struct ScanSizes {
    pub sequence_len: usize,
    pub heads: usize,
    pub head_len: usize,
    pub groups: usize,
    pub state_len: usize,
}

impl Product {
    pub fn new(rows: usize, columns: usize, depth: usize) -> Self {
        Self { rows, columns, depth, members: 1, sharing: 1, scale: 1.0 }
    }
}

fn bits(value: f32) -> usize {
    value.to_bits() as usize
}

fn reading<'a>(x: &'a Array, side: Option<&'a Array>) -> OperationInputs<'a> {
    OperationInputs { x: Some(x), side, state: None }
}

impl ArrayView<'_> {
    pub fn transposed(self) -> Self {
        let [row, column, member] = self.strides;
        Self { strides: [column, row, member], ..self }
    }

    /// Each of its own rows is contiguous.
    pub fn add_product(self, a: ArrayView, b: ArrayView, sizes: Product) {
        let Product { rows, columns, depth, members, sharing, scale } = sizes;
        for start in (0..depth).step_by(LONGEST_SUM) {
            let len = LONGEST_SUM.min(depth - start);
            let views = [a.words_from(start), b.words_from(start), self.words_from(0)];
            let arguments =
                views.into_iter().flatten().chain([rows, columns, len, sharing, bits(scale)]);
            let launch = Launch {
                operation: Operation::Product,
                arguments: arguments.map(|word| word as u32).collect(),
                groups: members * rows.div_ceil(PRODUCT_SIDE) * columns.div_ceil(PRODUCT_SIDE),
                work_per_group: (PRODUCT_SIDE * PRODUCT_SIDE * len) as u64,
            };
            self.array.launch(&launch, reading(a.array, Some(b.array)));
        }
    }

    /// The `Strides` of `product.wgsl`, for the columns from `start` on.
    fn words_from(self, start: usize) -> [usize; 4] {
        let [row, column, member] = self.strides;
        [self.first + start * column, row, column, member]
    }
}

impl Array {
    /// From `first` on, as a matrix with rows of `width`.
    pub fn view(&self, first: usize, width: usize) -> ArrayView<'_> {
        ArrayView { array: self, first, strides: [width, 1, 0] }
    }

    pub fn map(&self, formula: Unary) {
        let (case, factor) = match formula {
            Unary::Silu => (0, 0.0),
            Unary::Gelu => (1, 0.0),
            Unary::Sigmoid => (2, 0.0),
            Unary::Softplus => (3, 0.0),
            Unary::Exp => (4, 0.0),
            Unary::SquaredRelu => (5, 0.0),
            Unary::Times(factor) => (6, factor),
            Unary::SoftCap(cap) => (7, cap),
        };
        let launch = Launch::by_lanes(Operation::Map, &[case, bits(factor)], self.len(), 1);
        self.launch(&launch, OperationInputs::default());
    }

    pub fn combine(&self, formula: Binary, width: usize, x: &Self, x_width: usize) {
        let arguments = [formula as usize, width, x_width];
        let launch = Launch::by_lanes(Operation::Combine, &arguments, self.len(), 1);
        self.launch(&launch, reading(x, None));
    }

    /// Adds `[rows, columns]` values of `x`.
    pub fn shuffle(
        &self,
        to: ShufflePlace,
        x: &Self,
        from: ShufflePlace,
        size: [usize; 2],
        list: &[usize],
    ) {
        let list = Vec::from_iter(list.iter().map(|&row| row as u32));
        let list = (!list.is_empty()).then(|| self.stream.upload(&list));
        let places = [from, to].map(|place| [place.width, place.column, place.is_listed.into()]);
        let arguments = [&size, places.as_flattened()].concat();
        let launch = Launch::by_lanes(Operation::Shuffle, &arguments, size[0] * size[1], 1);
        self.launch(&launch, reading(x, list.as_ref()));
    }

    pub fn standardize(&self, len: usize, is_centred: bool, epsilon: f32) {
        let arguments = [len, is_centred.into(), bits(epsilon)];
        let launch = Launch::by_rows(Operation::Standardize, &arguments, self.len() / len, len);
        self.launch(&launch, OperationInputs::default());
    }

    /// Each `len` values share a scale.
    pub fn fake_quant(&self, FakeQuant { grid, scale, .. }: FakeQuant, len: usize) {
        let (rule, given) = match scale {
            Scale::Static(scale) => (0, scale),
            Scale::Absmax => (1, 0.0),
            Scale::Mx => (2, 0.0),
            Scale::Nvfp4(global) => (3, global),
        };
        let arguments = [
            bits(grid.lowest),
            bits(grid.highest),
            grid.least_power.cast_unsigned() as usize,
            grid.mantissa_bits as usize,
            len,
            rule,
            bits(given),
            grid.mx_rounding_bits() as usize,
        ];
        let launch = Launch::by_rows(Operation::FakeQuant, &arguments, self.len() / len, len);
        self.launch(&launch, OperationInputs::default());
    }

    /// `heads` has the ALiBi slope and the sink of each.
    pub fn softmax(&self, heads: &Self, scores: Scores) {
        let Scores { first_head, queries, keys, first_own, behind, ahead, cap } = scores;
        let [behind, ahead] = [behind, ahead].map(|reach| reach.min(keys));
        let cap = bits(cap.unwrap_or(0.0));
        let arguments = [first_head, queries, keys, first_own, behind, ahead, cap];
        let launch = Launch::by_rows(Operation::Softmax, &arguments, self.len() / keys, keys);
        self.launch(&launch, reading(heads, None));
    }

    pub fn rotate(
        &self,
        angles: &Self,
        [heads, head_len, pairs]: [usize; 3],
        are_neighbours: bool,
    ) {
        let arguments = [heads, head_len, pairs, are_neighbours.into()];
        let all_pairs = self.len() / head_len * pairs;
        let launch = Launch::by_lanes(Operation::Rotate, &arguments, all_pairs, 2);
        self.launch(&launch, reading(angles, None));
    }

    pub fn convolve(&self, x: &Self, kernels: &Self, taps: usize, sequence_len: usize) {
        let arguments = [kernels.len() / taps, taps, sequence_len];
        let launch = Launch::by_lanes(Operation::Convolve, &arguments, self.len(), taps);
        self.launch(&launch, reading(x, Some(kernels)));
    }

    pub fn delta_rule(
        &self,
        qkv: &Self,
        gates: &Self,
        sequence_len: usize,
        [heads, key_heads, len]: [usize; 3],
        goes_round_keys: bool,
    ) {
        let columns = self.len() / sequence_len;
        let step = (LONGEST_SUM / len).max(1);
        let state = self.stream.zeros(columns * len);
        for start in (0..sequence_len).step_by(step) {
            let end = sequence_len.min(start + step);
            let arguments =
                [sequence_len, start, end, heads, key_heads, len, goes_round_keys.into()];
            self.launch(
                &Launch::by_lanes(Operation::DeltaRule, &arguments, columns, (end - start) * len),
                OperationInputs { state: Some(&state), ..reading(qkv, Some(gates)) },
            );
        }
    }

    pub fn selective_scan(&self, xbc: &Self, steps: &Self, sizes: ScanSizes) {
        let ScanSizes { sequence_len, heads, head_len, groups, state_len } = sizes;
        let columns = self.len() / sequence_len;
        let positions_at_once = (LONGEST_SUM / state_len).max(1);
        let state = self.stream.zeros(columns * state_len);
        for start in (0..sequence_len).step_by(positions_at_once) {
            let end = sequence_len.min(start + positions_at_once);
            let arguments = [sequence_len, start, end, heads, head_len, groups, state_len];
            let len = (end - start) * state_len;
            self.launch(
                &Launch::by_lanes(Operation::SelectiveScan, &arguments, columns, len),
                OperationInputs { state: Some(&state), ..reading(xbc, Some(steps)) },
            );
        }
    }

    pub fn summarize(&self, x: &Self, is_first: bool) {
        let invocations = self.len() / 3;
        let width = invocations / SUMMARY_SHARES;
        let tokens = x.len() / width;
        for start in (0..tokens).step_by(LONGEST_SUM) {
            let end = tokens.min(start + LONGEST_SUM);
            let arguments = [width, SUMMARY_SHARES, (is_first && start == 0).into(), start, end];
            let len = (end - start).div_ceil(SUMMARY_SHARES);
            let launch = Launch::by_lanes(Operation::Summarize, &arguments, invocations, len);
            self.launch(&launch, reading(x, None));
        }
    }
}
