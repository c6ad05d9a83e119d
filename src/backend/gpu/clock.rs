//! The device's own timestamps around the stages of a dispatch.

use wgpu::{Buffer, BufferUsages, CommandEncoder, QuerySet};

use super::GpuContext;
use super::context::TIMESTAMP_FEATURES;
use super::memory::Allocation;
use crate::backend::seconds::Seconds;

/// One before each of the upload, the kernel and the download, and one at the end.
const STAMPS: u32 = 4;

pub struct Clock {
    queries: QuerySet,
    resolved: Allocation,
    seconds_per_tick: f64,
}

impl Clock {
    pub const BYTES: u64 = 8 * STAMPS as u64;

    pub fn new(gpu: &GpuContext) -> Option<Self> {
        if !gpu.device.features().contains(TIMESTAMP_FEATURES) {
            return None;
        }
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        Some(Self {
            resolved: gpu.allocate(Self::BYTES as usize, usage)?,
            queries: gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count: STAMPS,
            }),
            seconds_per_tick: f64::from(gpu.queue.get_timestamp_period()) * 1e-9,
        })
    }

    pub fn stamp(&self, commands: &mut CommandEncoder, index: u32) {
        commands.write_timestamp(&self.queries, index);
    }

    /// Takes the last stamp, and copies all of them to `offset` in `readback`.
    pub fn finish(&self, commands: &mut CommandEncoder, readback: &Buffer, offset: u64) {
        self.stamp(commands, STAMPS - 1);
        commands.resolve_query_set(&self.queries, 0..STAMPS, &self.resolved, 0);
        commands.copy_buffer_to_buffer(&self.resolved, 0, readback, offset, Self::BYTES);
    }

    pub fn read(&self, bytes: &[u8]) -> Seconds {
        let ticks: [u64; STAMPS as usize] = bytemuck::pod_read_unaligned(bytes);
        let [upload, kernel, download] = [0, 1, 2].map(|stage| {
            ticks[stage + 1].saturating_sub(ticks[stage]) as f64 * self.seconds_per_tick
        });
        Seconds { upload, kernel, download, ..Seconds::default() }
    }
}
