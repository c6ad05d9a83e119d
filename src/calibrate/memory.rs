//! The memory that calibration holds at one time. All of it is f32.

use super::Text;
use super::forward::BATCH_CHUNKS;
use super::network::{Block, Linear};
use super::product::CPU_TILE;
use crate::backend::gptq::PANEL;

/// A Hessian is factored where it lies. Beside it are the factors of its panels, faer's workspace,
/// and a panel for each thread, which covers that thread's rows of errors later.
pub fn hessian_bytes(columns: usize, threads: usize) -> u64 {
    let beside = (2 + threads.min(columns.div_ceil(PANEL))) * PANEL;
    (4 * columns as u64).saturating_mul((columns + beside) as u64)
}

impl Text {
    /// The state of every token, which passes from each block to the next.
    pub fn hidden_bytes(&self) -> u64 {
        4 * (self.tokens.ids.len() * self.network.width()) as u64
    }

    /// The activations of a batch in the widest block, and a tile of weights for each thread.
    pub fn batch_bytes(&self, threads: usize) -> u64 {
        let tokens = self.tokens.ids.len().min(BATCH_CHUNKS * self.tokens.chunk_len);
        let outputs = |group: &[Linear]| group.iter().map(|it| it.weights.rows).sum::<usize>();
        let of_block = |block: &Block| {
            let widest_outputs = outputs(&block.attention_inputs).max(outputs(&block.ffn_inputs));
            let tiles = block.groups().into_iter().flatten().map(|Linear { weights, .. }| {
                weights.rows.min(threads * CPU_TILE[1]) * weights.columns
            });
            tokens * (self.network.width() + widest_outputs) + tiles.max().unwrap_or(0)
        };
        4 * self.network.blocks.iter().map(of_block).max().unwrap_or(0) as u64
    }
}
