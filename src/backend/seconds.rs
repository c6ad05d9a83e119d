//! Where the time of a run goes.

use std::ops::AddAssign;
use std::time::Instant;

use serde::Serialize;

/// Summed over all threads and GPU slots, which work at once, so they may exceed the run's time.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Seconds {
    /// Reading weights from the file, and decoding, transposing or padding them for a kernel.
    pub read: f64,
    /// Copying them to a GPU.
    pub upload: f64,
    /// Encoding. On a GPU it is measured by the device's own timestamps, where it has those.
    pub kernel: f64,
    /// Copying the results back from a GPU.
    pub download: f64,
    /// Putting them in the outputs, and waiting for those to reach the disk.
    pub write: f64,
}

impl AddAssign for Seconds {
    fn add_assign(&mut self, other: Self) {
        self.read += other.read;
        self.upload += other.upload;
        self.kernel += other.kernel;
        self.download += other.download;
        self.write += other.write;
    }
}

pub fn timed<T>(total: &mut f64, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    *total += started.elapsed().as_secs_f64();
    result
}
