//! The sequences of a batch, which lie one after the other with no padding.

use std::ops::Range;

use super::activations::Rows;

/// The length of each sequence in a batch. A language model's chunks all have one length, and an
/// encoder's passages each have their own.
#[derive(Clone, Copy, Default)]
pub struct Sequences<'a>(pub &'a [usize]);

impl Sequences<'_> {
    /// The rows of each sequence.
    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().scan(0, |end, &len| {
            *end += len;
            Some(*end - len..*end)
        })
    }

    /// The position of each token within its sequence.
    pub fn positions(self) -> Vec<usize> {
        self.0.iter().flat_map(|&len| 0..len).collect()
    }

    pub fn longest(self) -> usize {
        self.0.iter().copied().max().unwrap_or(0)
    }

    /// Returns the length of the sequences, if they all have the same.
    pub fn common_len(self) -> Option<usize> {
        let &first = self.0.first()?;
        self.0.iter().all(|&len| len == first).then_some(first)
    }

    /// Runs an `operation` that takes only sequences of one length, such as a recurrence, and is
    /// told that length. If the lengths differ, it gets one sequence at a time.
    pub fn apply<const N: usize>(
        self,
        inputs: [&Rows; N],
        operation: impl Fn([&Rows; N], usize) -> Rows,
    ) -> Rows {
        if let Some(len) = self.common_len() {
            return operation(inputs, len);
        }
        let mut all = None;
        for range in self.ranges() {
            let tokens = Vec::from_iter(range);
            let parts = inputs.map(|input| input.gather(&tokens));
            let output = operation(parts.each_ref(), tokens.len());
            all.get_or_insert_with(|| output.zeros(inputs[0].tokens(), output.width))
                .add_to(&tokens, &output);
        }
        all.expect("a batch has a sequence")
    }
}
