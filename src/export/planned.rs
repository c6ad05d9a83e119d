//! What an exporter hands to a plan.

use super::summary::Output;
use crate::calibrate::Step;
use crate::engine::Work;

/// All that it takes to write one output.
pub struct Export {
    /// Its files, and the tasks that can be done at once.
    pub work: Work,
    /// The work that waits for calibration.
    pub steps: Vec<Step>,
    pub output: Output,
    pub warnings: Vec<String>,
}
