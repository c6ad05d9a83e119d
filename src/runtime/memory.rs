//! The memory that calibration holds at one time. All of it is f32.

use super::Text;
use super::forward::BATCH_SEQUENCES;
use super::product::CPU_TILE;
use crate::model::{Module, Modules};

impl Text {
    /// The state of every token, which passes from each layer to the next.
    pub fn hidden_bytes(&self) -> u64 {
        4 * (self.tokens.ids.len() * self.model.width()) as u64
    }

    /// The activations of a batch in the widest layer, and a tile of weights for each thread.
    pub fn batch_bytes(&self, threads: usize) -> u64 {
        let tokens = self.tokens.ids.len().min(BATCH_SEQUENCES * self.tokens.sequence_len);
        let outputs = |group: &[Module]| group.iter().map(|it| it.weights.rows).sum::<usize>();
        let of_layer = |layer: &Modules| {
            let widest_outputs = outputs(layer.groups()[0]).max(outputs(layer.groups()[2]));
            let tiles = layer.groups().into_iter().flatten().map(|Module { weights, .. }| {
                weights.rows.min(threads * CPU_TILE[1]) * weights.columns
            });
            tokens * (self.model.width() + widest_outputs) + tiles.max().unwrap_or(0)
        };
        4 * self.model.layers.iter().map(of_layer).max().unwrap_or(0) as u64
    }
}
