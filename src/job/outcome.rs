//! What a finished run tells its caller.

use serde::Serialize;

use super::judge::Findings;
use crate::backend::seconds::Seconds;
use crate::engine::RunReport;
use crate::runtime::{Agreement, Predictions};

/// What a finished run reports.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// What did the encoding: `cpu`, `gpu` or `cpu+gpu`.
    pub backend: &'static str,
    /// The name of the GPU, if one took part. The names of several are joined with ` + `.
    pub device: Option<String>,
    /// Blocks that the CPU encoded again, because their values are outside the range in which every
    /// GPU is exact.
    pub redone_on_cpu: u64,
    /// Bytes of the outputs that an earlier run had written already.
    pub resumed_bytes: u64,
    /// The time spent in each stage, not counting calibration.
    pub stages: Seconds,
    /// With [`Effort::Best`](crate::Effort::Best), how far each output's predictions are from the
    /// source's on the held-out chunks. None if that was not measured, and a warning says why.
    pub held_out: Vec<Option<Predictions>>,
    /// For a job that calibrates on a text, how far each output's predictions are from the source's
    /// on a separate built-in text. None if the output is not calibrated, or could not be checked,
    /// in which case a warning says why.
    pub other_text: Vec<Option<Predictions>>,
    /// For each entry of `other_text`, the same measurement for the same formats with no
    /// calibration. None if that baseline was not run.
    pub uncalibrated: Vec<Option<Predictions>>,
    /// The same three measurements for a model of any kind. The lists above have entries only for a
    /// language model.
    pub checks: Checks,
    /// Problems that came up during the run and did not stop it.
    pub warnings: Vec<String>,
}

/// How closely the outputs of a calibrated job follow their source. Each list has an entry for each
/// output, or is empty.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Checks {
    /// As [`Outcome::held_out`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held_out: Vec<Option<Agreement>>,
    /// As [`Outcome::other_text`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_text: Vec<Option<Agreement>>,
    /// As [`Outcome::uncalibrated`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uncalibrated: Vec<Option<Agreement>>,
}

impl Outcome {
    pub(super) fn of_run(report: RunReport, findings: Findings) -> Self {
        let RunReport { backend, device, redone_on_cpu, resumed_bytes, stages, warnings } = report;
        let Findings { held_out, other_text, uncalibrated, warnings: of_checks } = findings;
        let predictions = |all: &[Option<Agreement>]| {
            all.iter().map(|agreement| agreement.and_then(Agreement::predictions)).collect()
        };
        Self {
            backend,
            device,
            redone_on_cpu,
            resumed_bytes,
            stages,
            held_out: predictions(&held_out),
            other_text: predictions(&other_text),
            uncalibrated: predictions(&uncalibrated),
            checks: Checks { held_out, other_text, uncalibrated },
            warnings: [warnings, of_checks].concat(),
        }
    }
}
