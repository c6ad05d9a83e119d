//! The two buffers through which the host reaches one submission.

use std::sync::mpsc::{self, Receiver};

use wgpu::{BufferAsyncError, BufferUsages as Usage, CommandEncoder, MapMode, SubmissionIndex};

use crate::backend::gpu::memory::Allocation;
use crate::backend::gpu::{GpuContext, GpuFailure, describe};

pub struct Frame {
    /// Mapped unless the submission is running.
    pub upload: Allocation,
    /// The receipt, and after it what is downloaded.
    pub readback: Allocation,
    running: Option<Running>,
}

struct Running {
    index: SubmissionIndex,
    /// That of its last dispatch.
    serial: u32,
    downloaded_words: usize,
    mappings: Receiver<Result<(), BufferAsyncError>>,
}

impl Frame {
    pub const RECEIPT_BYTES: usize = 4;

    pub fn new(gpu: &GpuContext, upload_bytes: usize, download_bytes: usize) -> Option<Self> {
        let readback_bytes = Self::RECEIPT_BYTES + download_bytes;
        Some(Self {
            upload: gpu.allocate(upload_bytes, Usage::MAP_WRITE | Usage::COPY_SRC)?,
            readback: gpu.allocate(readback_bytes, Usage::MAP_READ | Usage::COPY_DST)?,
            running: None,
        })
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), GpuFailure> {
        let mut mapped = self.upload.get_mapped_range_mut(..).map_err(describe)?;
        mapped.slice(offset..offset + bytes.len()).copy_from_slice(bytes);
        Ok(())
    }

    pub fn submit(
        &mut self,
        gpu: &GpuContext,
        commands: CommandEncoder,
        serial: u32,
        downloaded_words: usize,
    ) -> Result<(), GpuFailure> {
        self.upload.unmap();
        let (sender, mappings) = mpsc::channel();
        for (buffer, mode) in [(&self.upload, MapMode::Write), (&self.readback, MapMode::Read)] {
            let sender = sender.clone();
            let send = move |result| _ = sender.send(result);
            commands.map_buffer_on_submit(buffer, mode, .., send);
        }
        let index = gpu.queue.submit([commands.finish()]).ok_or("a submission was refused")?;
        self.running = Some(Running { index, serial, downloaded_words, mappings });
        Ok(())
    }

    /// Waits for the submission, if there is one, and appends what it downloaded to `received`.
    pub fn finish(&mut self, gpu: &GpuContext, received: &mut Vec<f32>) -> Result<(), GpuFailure> {
        let Some(running) = self.running.take() else { return Ok(()) };
        let wait = wgpu::PollType::Wait { submission_index: Some(running.index), timeout: None };
        gpu.device.poll(wait).map_err(describe)?;
        gpu.check()?;
        for _ in [&self.upload, &self.readback] {
            // Another thread's poll may be the one that runs the callbacks.
            running.mappings.recv().map_err(describe)?.map_err(describe)?;
        }

        let mapped = self.readback.get_mapped_range(..).map_err(describe)?;
        let (receipt, downloaded) = mapped.split_at(Self::RECEIPT_BYTES);
        // wgpu does not pass on that Metal has given up on a command buffer.
        if receipt != running.serial.to_le_bytes() {
            return Err("a dispatch did not run".into());
        }
        received
            .extend_from_slice(bytemuck::cast_slice(&downloaded[..4 * running.downloaded_words]));
        drop(mapped);
        self.readback.unmap();
        Ok(())
    }
}
