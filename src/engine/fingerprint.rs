//! Tells whether the progress that an earlier run has saved is that of the same job.

use bytemuck::cast_slice;

use super::task::{Encoding, RowScales, Task};
use crate::io::{OutputFile, hash_of};

/// For each file, a hash of everything that its bytes depend on. A run resumes only from progress
/// with the same hash. The job's other outputs do not affect it, unless the job calibrates.
pub fn fingerprints(files: &[OutputFile], tasks: &[Task], calibration: Option<u64>) -> Vec<u64> {
    let version = env!("CARGO_PKG_VERSION");
    let of_file = |file: &OutputFile| hash_of((version, file.len, &file.literals, calibration));
    let mut fingerprints: Vec<_> = files.iter().map(of_file).collect();
    for task in tasks {
        let source = hash_of(&task.matrix);
        for encoding in &task.encodings {
            let content = hash_of_content(source, encoding);
            for (plane, destination) in &encoding.planes {
                // A sum does not depend on the order of the tasks.
                let sum = &mut fingerprints[destination.file];
                *sum = sum.wrapping_add(hash_of((content, plane, destination.offset)));
            }
        }
    }
    fingerprints
}

fn hash_of_content(source: u64, encoding: &Encoding) -> u64 {
    let importance: &[u8] = cast_slice(encoding.importance.as_deref().unwrap_or_default());
    let given_scales: &[u8] = match &encoding.row_scales {
        RowScales::Given(scales) => cast_slice(scales),
        _ => &[],
    };
    let shares_scale = match encoding.row_scales {
        RowScales::Measured { shared, .. } => Some(shared),
        _ => None,
    };
    hash_of((source, encoding.to, encoding.search, importance, given_scales, shares_scale))
}
