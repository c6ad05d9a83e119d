//! What a finished run tells its caller.

use serde::Serialize;

use super::judge::Findings;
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
    /// source's on the chunks that were held out. None where a warning says why not.
    pub held_out: Vec<Option<Predictions>>,
    /// For each output of a job that calibrates on a text: the same on a built-in text of other kinds.
    /// None for an output that is not calibrated, and where a warning says why not.
    pub other_text: Vec<Option<Predictions>>,
    /// Beside each of `other_text`: the predictions of the same formats with no calibration. None where
    /// no such rival was run.
    pub uncalibrated: Vec<Option<Predictions>>,
    /// Problems that came up as it ran, and did not stop it.
    pub warnings: Vec<String>,
}

impl Outcome {
    pub(super) fn of_run(report: RunReport, findings: Findings) -> Self {
        let RunReport { backend, device, redone_on_cpu, resumed_bytes, stages, warnings } = report;
        Self {
            backend,
            device,
            redone_on_cpu,
            resumed_bytes,
            stages,
            held_out: findings.held_out,
            other_text: findings.other_text,
            uncalibrated: findings.uncalibrated,
            warnings: [warnings, findings.warnings].concat(),
        }
    }
}
