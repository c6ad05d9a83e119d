//! The tasks that have to wait for calibration.

use crate::engine::Task;
use crate::error::{Result, some_of};
use crate::method::{Known, Statistics};
use crate::model::LayerName;

type MakeTasks = dyn Fn(&Statistics) -> Result<Vec<Task>> + Send + Sync;

/// Makes the tasks for a few tensors of one layer.
pub struct Step {
    /// One of the tensors, which says what layer that is.
    pub name: String,
    /// The weights whose statistics it reads, and whether it needs their Hessians.
    pub reads: Vec<(String, bool)>,
    /// How much of the source it stands for.
    pub bytes: u64,
    /// What its tasks hold in memory, besides the statistics.
    pub memory: u64,
    /// A hash of all that the tasks depend on, besides the statistics.
    pub fingerprint: u64,
    pub tasks: Box<MakeTasks>,
}

/// A key that is the same for all the tensors of a layer, and is a tensor's own outside the layers.
pub fn layer_key(name: &str) -> &str {
    LayerName::of(name).map_or(name, |layer| &name[..name.len() - layer.rest.len()])
}

/// For the weights that get GPTQ, each with its number of columns.
pub fn warning_if_scarce(weights: &[(String, usize, Known)]) -> Option<String> {
    let scarce: Vec<_> =
        weights.iter().filter(|(_, columns, known)| known.tokens < *columns).collect();
    let (_, widest, known) = scarce.iter().max_by_key(|it| it.1)?;
    let names: Vec<_> = scarce.iter().map(|it| it.0.clone()).collect();
    Some(format!(
        "{} tokens are few for {}, which have up to {widest} inputs; GPTQ damps their Hessians more, and a longer text would give a better model",
        known.tokens,
        some_of(&names)
    ))
}
