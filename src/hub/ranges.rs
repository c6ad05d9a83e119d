//! Which bytes of a file are present.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// In order, and neither empty nor touching.
#[derive(Default, Serialize, Deserialize)]
pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    pub fn insert(&mut self, mut new: Range<u64>) {
        if new.is_empty() {
            return;
        }
        let first = self.0.partition_point(|range| range.end < new.start);
        let end = self.0.partition_point(|range| range.start <= new.end);
        for touching in &self.0[first..end] {
            new = new.start.min(touching.start)..new.end.max(touching.end);
        }
        self.0.splice(first..end, [new]);
    }

    /// The first run of missing bytes within `wanted`.
    pub fn first_gap(&self, wanted: &Range<u64>) -> Option<Range<u64>> {
        let mut gap = wanted.clone();
        for range in self.0.iter().skip_while(|range| range.end <= wanted.start) {
            if range.start > gap.start {
                gap.end = gap.end.min(range.start);
                break;
            }
            gap.start = range.end;
        }
        Some(gap).filter(|gap| !gap.is_empty())
    }

    /// How many bytes are present from the start of the file on.
    pub fn prefix_len(&self) -> u64 {
        self.0.first().filter(|range| range.start == 0).map_or(0, |range| range.end)
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// Those before `len`, put in order: they may come from a damaged file.
    pub fn cut_at(self, len: u64) -> Self {
        let mut ranges = Self::default();
        for range in self.0 {
            ranges.insert(range.start..range.end.min(len));
        }
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_agree_with_a_flag_for_each_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut ranges = Ranges::default();
            let mut flags = [false; 40];
            for _ in 0..8 {
                let start = random.usize(..32);
                let end = start + random.usize(..8);
                ranges.insert(start as u64..end as u64);
                flags[start..end].fill(true);
                let wanted = random.u64(..20)..random.u64(20..40);
                let is_present = |at: &u64| flags[*at as usize];
                let gap = wanted.clone().skip_while(is_present).take_while(|at| !is_present(at));
                assert!(ranges.first_gap(&wanted).into_iter().flatten().eq(gap));
                assert_eq!(ranges.bytes(), (0..40).filter(is_present).count() as u64);
                assert_eq!(ranges.prefix_len(), (0..40).take_while(is_present).count() as u64);
            }
        }
    }
}
