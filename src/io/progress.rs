//! Looks at what an earlier run has saved, and changes nothing.

use std::path::{Path, PathBuf};

use super::journal::Journal;
use super::names::hidden_sibling;
use super::{Outputs, target};

/// Whether any of the files has a journal with its fingerprint.
pub fn has_progress(outputs: &Outputs, fingerprints: &[u64]) -> bool {
    outputs.files.iter().zip(fingerprints).any(|(file, &fingerprint)| {
        let is_own =
            |place: &PathBuf| Journal::is_of(&hidden_sibling(place, "resume"), fingerprint);
        places(outputs, &file.path).iter().any(is_own)
    })
}

/// A file of a folder may be in the finished folder, or in the partial one.
fn places(outputs: &Outputs, file: &Path) -> Vec<PathBuf> {
    for folder in outputs.folders {
        if let (Ok(name), Ok(folder)) = (file.strip_prefix(folder), target::resolve(folder)) {
            return vec![hidden_sibling(&folder, "partial").join(name), folder.join(name)];
        }
    }
    Vec::from_iter(target::resolve(file))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::{Keeping, OutputFile, Staging};

    #[test]
    fn progress_is_found_beside_a_file_and_in_a_folder_whether_or_not_it_is_finished() {
        for (name, is_in_folder) in [("out.bin", false), ("out/weights.bin", true)] {
            let scratch = tempfile::tempdir().unwrap();
            let files = [OutputFile::holding(scratch.path().join(name), vec![1])];
            let folders = Vec::from_iter(is_in_folder.then(|| scratch.path().join("out")));
            let outputs = || Outputs { files: &files, folders: &folders, inputs: &[] };
            let found = || [7, 8].map(|fingerprint| has_progress(&outputs(), &[fingerprint]));
            assert_eq!(found(), [false, false]);
            drop(Staging::new(outputs(), Keeping::Asked, &[7]).unwrap());
            assert_eq!(found(), [true, false]);
            Staging::new(outputs(), Keeping::Asked, &[7]).unwrap().commit().unwrap();
            assert_eq!(found(), [true, false]);
        }
    }
}
