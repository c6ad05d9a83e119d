//! What a shader of `shaders/model` is asked to do, apart from the arrays that it does it to.

use crate::format::Format;

/// An operation that is bound by memory takes about as long for each value as this many multiply-adds.
const WORK_PER_VALUE: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Copy,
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
    SelectiveScan,
    Summarize,
    FakeQuant,
}

pub struct Launch {
    pub operation: Operation,
    /// The words of the shader's `Arguments`.
    pub arguments: Vec<u32>,
    pub groups: usize,
    /// In multiply-adds. The queue cuts a launch between its workgroups, so this has to stay small.
    pub work_per_group: u64,
}

impl Operation {
    #[cfg(test)]
    pub fn all() -> impl Iterator<Item = Self> {
        use Operation::*;
        let others = [
            Copy,
            Product,
            Map,
            Combine,
            Shuffle,
            Standardize,
            Softmax,
            Rotate,
            Convolve,
            DeltaRule,
            SelectiveScan,
            Summarize,
            FakeQuant,
        ];
        Format::GGUF_TARGETS.map(Decode).into_iter().chain(others)
    }

    /// The invocations in a workgroup.
    pub fn lanes(self) -> usize {
        match self {
            // These have one workgroup for a row, or few invocations with long loops.
            Self::Standardize
            | Self::Softmax
            | Self::DeltaRule
            | Self::SelectiveScan
            | Self::Summarize
            | Self::FakeQuant => 64,
            _ => 256,
        }
    }
}

impl Launch {
    /// A workgroup for each of some rows, of `len` values each.
    pub fn by_rows(operation: Operation, arguments: &[usize], rows: usize, len: usize) -> Self {
        Self {
            operation,
            arguments: arguments.iter().map(|&word| word as u32).collect(),
            groups: rows,
            work_per_group: len as u64 * WORK_PER_VALUE,
        }
    }

    /// So many `invocations`, each of which goes through `len` values.
    pub fn by_lanes(
        operation: Operation,
        arguments: &[usize],
        invocations: usize,
        len: usize,
    ) -> Self {
        let lanes = operation.lanes();
        Self::by_rows(operation, arguments, invocations.div_ceil(lanes), lanes * len)
    }

    pub fn copy(len: usize) -> Self {
        Self::by_lanes(Operation::Copy, &[false.into()], len, 1)
    }

    pub fn clear(len: usize) -> Self {
        Self::by_lanes(Operation::Copy, &[true.into()], len, 1)
    }
}
