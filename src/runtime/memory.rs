//! The memory that calibration holds at one time. All of it is f32.

use super::Text;
use super::product::CPU_TILE;
use crate::model::{Module, Modules};

impl Text {
    /// The state of every token, which passes from each layer to the next.
    pub fn hidden_bytes(&self) -> u64 {
        // The experts' input is kept beside it, for their Hessians.
        let copies = 1 + usize::from(self.model.hyperparameters.experts_used > 0);
        4 * (copies * self.tokens.ids.len() * self.model.width()) as u64
    }

    /// The activations of a batch in the widest layer, and a tile of weights for each thread.
    pub fn batch_bytes(&self, threads: usize) -> u64 {
        let tokens = self.tokens.ids.len().min(self.tokens.batch_len());
        let outputs = |group: &[Module]| {
            group.iter().map(|it| it.weights.rows / it.stacked.unwrap_or(1)).sum::<usize>()
        };
        let of_layer = |layer: &Modules| {
            let widest_outputs = layer.groups().map(outputs).max().unwrap_or(0);
            let tiles = layer.groups().flatten().map(|Module { weights, .. }| {
                weights.rows.min(threads * CPU_TILE[1]) * weights.columns
            });
            tokens * (3 * self.model.width() + widest_outputs) + tiles.max().unwrap_or(0)
        };
        4 * self.model.layers.iter().map(of_layer).max().unwrap_or(0) as u64
    }
}
