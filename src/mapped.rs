//! Input files, mapped into memory.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::error::{Error, Result};

pub struct MappedFile {
    path: PathBuf,
    map: Mmap,
}

impl MappedFile {
    #[expect(unsafe_code, reason = "mapping a file")]
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            // Asked first, because opening a pipe would wait for a writer.
            if !path.metadata()?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            // SAFETY: The mapping is only read, and requant never writes to an input. Like every
            // reader of mapped models, it trusts other programs not to change one during a run.
            unsafe { Mmap::map(&File::open(path)?) }
        };
        Ok(Self { path: path.into(), map: open().map_err(Error::read(path))? })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Lends `range` to `reader`, and then lets go of its pages, so that resident memory does not
    /// grow with the model. Both steps are only advice, whose failure changes no result.
    #[cfg_attr(unix, expect(unsafe_code, reason = "unmapping the pages of a file"))]
    pub fn visit<T>(&self, range: Range<usize>, reader: impl FnOnce(&[u8]) -> T) -> T {
        // One call maps the pages for much less than their faults would cost.
        #[cfg(target_os = "linux")]
        let _ = self.map.advise_range(memmap2::Advice::PopulateRead, range.start, range.len());
        let result = reader(&self.map[range.clone()]);
        // SAFETY: The mapping is shared and read-only, so a page that is touched again comes back
        // from the file with the same contents.
        #[cfg(unix)]
        let _ = unsafe {
            self.map.unchecked_advise_range(
                memmap2::UncheckedAdvice::DontNeed,
                range.start,
                range.len(),
            )
        };
        result
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}
