//! Where the results of tasks go: into staged files, or into memory.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::task::Destination;
use crate::error::{Result, lock};
use crate::io::StagedFile;

pub trait Sink: Sync {
    fn write(&self, destination: Destination, bytes: &[u8]) -> Result<()>;

    /// Whether the run that is being resumed has already written this range of a file.
    fn has(&self, file: usize, range: Range<u64>) -> bool;

    /// Reads back a range that it [has](Self::has).
    fn read(&self, file: usize, range: Range<u64>) -> Result<Vec<u8>>;
}

impl Sink for Vec<StagedFile> {
    fn write(&self, Destination { file, offset }: Destination, bytes: &[u8]) -> Result<()> {
        self[file].write_at(offset, bytes)
    }

    fn has(&self, file: usize, range: Range<u64>) -> bool {
        self[file].has(range)
    }

    fn read(&self, file: usize, range: Range<u64>) -> Result<Vec<u8>> {
        self[file].read(range)
    }
}

/// One growing buffer for each file.
pub struct Memory<const FILES: usize>([Mutex<Vec<u8>>; FILES]);

impl<const FILES: usize> Memory<FILES> {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }

    /// With room for so many bytes in each file.
    pub fn with_capacity(bytes: usize) -> Self {
        Self(std::array::from_fn(|_| Vec::with_capacity(bytes).into()))
    }

    pub fn into_buffers(self) -> [Vec<u8>; FILES] {
        self.0.map(|buffer| buffer.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<const FILES: usize> Sink for Memory<FILES> {
    fn write(&self, Destination { file, offset }: Destination, bytes: &[u8]) -> Result<()> {
        let mut buffer = lock(&self.0[file]);
        let start = offset as usize;
        let end = start + bytes.len();
        if buffer.len() < end {
            buffer.resize(end, 0);
        }
        buffer[start..end].copy_from_slice(bytes);
        Ok(())
    }

    fn has(&self, _: usize, _: Range<u64>) -> bool {
        false
    }

    fn read(&self, _: usize, _: Range<u64>) -> Result<Vec<u8>> {
        unreachable!("it has nothing from an earlier run")
    }
}
