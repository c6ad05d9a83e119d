//! What a finished run tells its caller.

use serde::Serialize;

use crate::backend::seconds::Seconds;
use crate::engine::RunReport;
use crate::runtime::Predictions;

/// What a finished run reports.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// What did the encoding: `cpu`, `gpu` or `cpu+gpu`.
    pub backend: &'static str,
    /// The name of the GPU, if one took part. The names of several are joined with ` + `.
    pub device: Option<String>,
    /// Blocks that the CPU redid, as their values are outside the range where every GPU is exact.
    pub redone_on_cpu: u64,
    /// Bytes of the outputs that an earlier run had written already.
    pub resumed_bytes: u64,
    /// The time spent in each stage, not counting calibration.
    pub stages: Seconds,
    /// With [`Effort::Best`](crate::Effort::Best), for each output: how far its predictions are from the
    /// source's on the chunks that were held out. None for a stream, and where a warning says why not.
    pub held_out: Vec<Option<Predictions>>,
    /// Problems that came up as it ran, and did not stop it.
    pub warnings: Vec<String>,
}

impl Outcome {
    /// Nothing has been measured on held-out text yet.
    pub(super) fn of_run(report: RunReport) -> Self {
        let RunReport { backend, device, redone_on_cpu, resumed_bytes, stages, warnings } = report;
        Self {
            backend,
            device,
            redone_on_cpu,
            resumed_bytes,
            stages,
            held_out: Vec::new(),
            warnings,
        }
    }
}
