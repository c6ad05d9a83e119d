//! Turns a limit on a whole output into one on its tensors, and meets it.

use super::knapsack::{self, Item};
use crate::error::{Error, Result};
use crate::recipe::options::SizeLimit;

pub struct Budget {
    pub limit: SizeLimit,
    /// How many weights the output has, and the size of those that are in no list of items.
    pub weights: f64,
    pub fixed_bytes: u64,
}

impl Budget {
    /// Returns the index of the item that each list takes. `settle` applies such picks, and gives the
    /// size of the output's files with them. Its last call is with the result. If nothing fits, the
    /// error ends in the `advice`.
    pub fn meet(
        &self,
        lists: &[Vec<Item>],
        advice: &str,
        mut settle: impl FnMut(&[usize]) -> Result<u64>,
    ) -> Result<Vec<usize>> {
        let tensor_bytes = |picks: &[usize]| {
            let picked = lists.iter().zip(picks).map(|(items, &pick)| items[pick].bytes);
            self.fixed_bytes + picked.sum::<u64>()
        };
        let mut budget = match self.limit {
            SizeLimit::Bytes(bytes) => bytes,
            SizeLimit::BitsPerWeight(bits) => (bits * self.weights / 8.0) as u64,
        };
        let pick = |budget: u64| knapsack::pick(lists, budget.checked_sub(self.fixed_bytes)?);

        // The size of headers, padding and shards depends a little on the choice. So whenever the
        // output comes out too large, the next round has a smaller budget.
        while let Some(picks) = pick(budget) {
            let bytes = settle(&picks)?;
            match self.limit {
                SizeLimit::Bytes(limit) if bytes > limit => {
                    budget = limit.saturating_sub(bytes - tensor_bytes(&picks));
                }
                _ => return Ok(picks),
            }
        }
        // The smallest mix is tried last, since it may need less padding than the last round
        // reserved.
        let picks = knapsack::smallest(lists).unwrap_or_default();
        let bytes = settle(&picks)?;
        if matches!(self.limit, SizeLimit::Bytes(limit) if bytes <= limit) {
            return Ok(picks);
        }
        // Rounded up, so that it can be given as the next target.
        let bits = (800.0 * tensor_bytes(&picks) as f64 / self.weights).ceil() / 100.0;
        Err(Error::Usage(format!(
            "no mix meets the target: the smallest has {bytes} bytes, or {bits:.2} bits per weight{advice}"
        )))
    }
}

pub fn warning_of_unused(
    limit: SizeLimit,
    output_bytes: u64,
    bits_per_weight: f64,
) -> Option<String> {
    let used = match limit {
        SizeLimit::Bytes(bytes) => output_bytes as f64 / bytes as f64,
        SizeLimit::BitsPerWeight(bits) => bits_per_weight / bits,
    };
    let percent = 100.0 * (1.0 - used);
    (percent > 2.0)
        .then(|| format!("no better format fits in the last {percent:.0}% of the target"))
}
