//! Stages and commits the output files of a [`Work`].

use super::settings::Outcome;
use super::work::{RowScales, Work};
use crate::backend::seconds::timed;
use crate::error::Result;
use crate::io::{StagedFile, Staging, has_progress, hash_of};

impl Work {
    /// `calibration` hashes whatever else the files depend on, if the job calibrates.
    pub fn stage(&self, calibration: Option<u64>) -> Result<Staging<'_>> {
        let fingerprints = self.resume.then(|| fingerprints(self, calibration));
        Staging::new(self.outputs(), fingerprints.as_deref())
    }

    /// Whether [`Self::stage`] with this hash would go on from an earlier run.
    pub fn would_resume(&self, calibration: Option<u64>) -> bool {
        self.resume && has_progress(&self.outputs(), &fingerprints(self, calibration))
    }

    /// Renames the files into place, if `filled` is `Ok` and no input has changed.
    pub fn commit(&self, staging: Staging, filled: Result<Outcome>) -> Result<Outcome> {
        // A changed input is reported first, as it is the likely cause of any other error.
        let unchanged = self.sources.iter().try_for_each(|source| source.check());
        unchanged.inspect_err(|_| staging.discard_progress())?;

        let mut outcome = filled?;
        outcome.resumed_bytes = staging.files.iter().map(StagedFile::resumed_bytes).sum();
        outcome.warnings.extend(staging.started_over().into_iter().map(|path| {
            format!(
                "{} was started over: the source, an option or requant's version has changed",
                path.display()
            )
        }));
        timed(&mut outcome.stages.write, || staging.commit())?;
        Ok(outcome)
    }
}

/// For each file, a hash of everything that its bytes depend on. A run resumes only from progress
/// with the same hash. The job's other outputs do not affect it, unless the job calibrates.
fn fingerprints(work: &Work, calibration: Option<u64>) -> Vec<u64> {
    let of_file = work
        .files
        .iter()
        .map(|file| hash_of((env!("CARGO_PKG_VERSION"), file.len, &file.literals, calibration)));
    let mut fingerprints: Vec<_> = of_file.collect();
    for task in &work.tasks {
        let source = hash_of(&task.matrix);
        for encoding in &task.encodings {
            let importance: &[u8] =
                bytemuck::cast_slice(encoding.importance.as_deref().unwrap_or_default());
            let (scales, shared): (&[u8], _) = match &encoding.row_scales {
                RowScales::None => (&[], None),
                RowScales::Given(scales) => (bytemuck::cast_slice(scales), None),
                RowScales::Measured { shared, .. } => (&[], Some(shared)),
            };
            let content =
                hash_of((source, encoding.to, encoding.search, importance, scales, shared));
            for (plane, destination) in &encoding.planes {
                let sum = &mut fingerprints[destination.file];
                *sum = sum.wrapping_add(hash_of((content, plane, destination.offset)));
            }
        }
    }
    fingerprints
}
