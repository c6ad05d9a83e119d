//! What a plan asks of the engine. Nothing here knows which container it serves.

use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use super::fingerprint::fingerprints;
use super::memory_need::MemoryNeed;
use super::merge::merge_tasks;
use super::report::RunReport;
use super::task::Task;
use crate::backend::seconds::timed;
use crate::error::Result;
use crate::io::{
    Keeping, OutputFile, OutputKind, Outputs, Source, StagedFile, Staging, has_progress,
};

#[derive(Default)]
pub struct Work {
    /// Files and folders that no output may replace.
    pub inputs: Vec<PathBuf>,
    /// The inputs that are mapped, and so must not change before the run ends.
    pub sources: Vec<Arc<Source>>,
    /// A file that refers to others comes after them.
    pub files: Vec<OutputFile>,
    /// Output folders. Each will hold exactly those `files` whose paths start with it.
    pub folders: Vec<PathBuf>,
    pub tasks: Vec<Task>,
}

impl Work {
    pub fn outputs(&self) -> Outputs<'_> {
        Outputs { files: &self.files, folders: &self.folders, inputs: &self.inputs }
    }

    /// Takes on the work of another output.
    pub fn absorb(&mut self, mut other: Self) {
        for task in &mut other.tasks {
            task.shift_files(self.files.len());
        }
        self.files.extend(other.files);
        self.inputs.extend(other.inputs);
        self.sources.extend(other.sources);
        self.folders.extend(other.folders);
        merge_tasks(&mut self.tasks, other.tasks);
    }

    pub fn need(&self, threads: usize) -> MemoryNeed {
        MemoryNeed::of_tasks(&self.tasks, threads)
    }

    /// Creates the partial files. `calibration` hashes whatever else they depend on, if the job
    /// calibrates.
    pub fn stage(&self, keeping: Keeping, calibration: Option<u64>) -> Result<Staging<'_>> {
        let fingerprints =
            if keeping == Keeping::Nothing { Vec::new() } else { self.fingerprints(calibration) };
        Staging::new(self.outputs(), keeping, &fingerprints)
    }

    /// Writes the file of this `kind`, which no task fills, and none of the others.
    pub fn write_alone(&self, kind: OutputKind) -> Result<()> {
        let is_of_kind = |file: &&OutputFile| file.kind.is_some_and(|own| own.name == kind.name);
        let Some(file) = self.files.iter().find(is_of_kind) else { return Ok(()) };
        self.sources.iter().try_for_each(|source| source.check())?;
        let outputs = Outputs { files: slice::from_ref(file), folders: &[], inputs: &self.inputs };
        Staging::new(outputs, Keeping::Nothing, &[])?.commit()
    }

    /// Whether [`Self::stage`] with this hash could go on from an earlier run.
    pub fn can_resume(&self, calibration: Option<u64>) -> bool {
        has_progress(&self.outputs(), &self.fingerprints(calibration))
    }

    fn fingerprints(&self, calibration: Option<u64>) -> Vec<u64> {
        fingerprints(&self.files, &self.tasks, calibration)
    }

    /// Renames the files into place, if `filled` is `Ok` and no input has changed.
    pub fn commit(&self, staging: Staging, filled: Result<RunReport>) -> Result<RunReport> {
        // A changed input is reported first, as it is the likely cause of any other error.
        if let Err(changed) = self.sources.iter().try_for_each(|source| source.check()) {
            staging.discard_progress();
            return Err(changed);
        }

        let mut report = filled?;
        report.resumed_bytes = staging.files.iter().map(StagedFile::resumed_bytes).sum();
        for path in staging.started_over() {
            report.warnings.push(format!(
                "{} was started over: the source, an option, requant's version or what runs the model has changed",
                path.display()
            ));
        }
        timed(&mut report.stages.write, || staging.commit())?;
        Ok(report)
    }
}
