//! Reads little-endian fields from untrusted bytes, which may be truncated.

use std::cell::Cell;

use super::Problem;

pub struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
    limit: usize,
    is_exhausted: Cell<bool>,
}

impl<'a> Cursor<'a> {
    /// Reads at most `limit` bytes, which bounds the time and memory that a parser can spend.
    pub fn new(bytes: &'a [u8], limit: usize) -> Self {
        Self { bytes, position: 0, limit, is_exhausted: Cell::new(false) }
    }

    /// Whether it has failed for lack of bytes.
    pub fn is_exhausted(&self) -> bool {
        self.is_exhausted.get()
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn remaining(&self) -> usize {
        self.bytes.len() - self.position
    }

    /// The bytes read since the cursor was at `start`.
    pub fn since(&self, start: usize) -> &'a [u8] {
        &self.bytes[start..self.position]
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Problem> {
        if len > self.remaining() {
            self.is_exhausted.set(true);
            return Err(format!(
                "the file is truncated: it ends at byte {}, inside its header",
                self.bytes.len()
            ));
        }
        if self.position + len > self.limit {
            return Err(format!(
                "its header claims more than the limit of {} MiB",
                self.limit >> 20
            ));
        }
        self.position += len;
        Ok(self.since(self.position - len))
    }

    pub fn read<T: bytemuck::Pod>(&mut self) -> Result<T, Problem> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Checks a count read from the file: the rest of the file must have room for that many items.
    pub fn bounded(
        &self,
        count: u64,
        least_bytes_each: usize,
        things: &str,
    ) -> Result<usize, Problem> {
        if count > (self.remaining() / least_bytes_each) as u64 {
            self.is_exhausted.set(true);
            return Err(format!(
                "the file is truncated or damaged: it claims {count} {things}, \
                 more than it can hold"
            ));
        }
        Ok(count as usize)
    }
}
