//! What tells a resumed run that the progress beside an output is that of its own job.

use super::work::{RowScales, Work};
use crate::io::hash_of;

/// For each file, a hash of everything that its bytes depend on. It does not depend on which
/// other outputs the job has, unless it calibrates. Only then does `arithmetic` matter.
pub fn fingerprints(work: &Work, arithmetic: &str) -> Vec<u64> {
    let later = work.later.as_ref().map(|later| (later.fingerprint(), arithmetic));
    let of_file = work
        .files
        .iter()
        .map(|file| hash_of((env!("CARGO_PKG_VERSION"), file.len, &file.literals, later)));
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
