//! What an interrupted run has left of a schedule.

use super::blocks::is_written;
use super::schedule::{LayerSteps, Scheduled};
use super::step::Step;
use crate::engine::Sink;

/// Whether the `sink` has all of a layer, so that the text only has to pass it. The tasks of the other
/// kinds of step are not known until their statistics are.
pub fn is_layer_written(sink: &dyn Sink, layer: &LayerSteps) -> bool {
    layer.steps.iter().all(|Scheduled { step, first_file }| {
        let Step::Encode(deferred) = step else { return false };
        let mut task = deferred.task.clone();
        task.shift_files(*first_file);
        is_written(sink, &task)
    })
}
