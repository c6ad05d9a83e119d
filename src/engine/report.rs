//! What the engine has to tell of a finished run.

use crate::backend::seconds::Seconds;

/// The fields are those of the public [`Outcome`](crate::Outcome), which describes them.
#[derive(Debug)]
pub struct RunReport {
    pub backend: &'static str,
    pub device: Option<String>,
    pub redone_on_cpu: u64,
    pub resumed_bytes: u64,
    pub stages: Seconds,
    pub warnings: Vec<String>,
}
