//! The WGSL encoders, the operations of a model, and the device that runs them.

pub mod adapter;
mod bindings;
mod clock;
mod context;
mod drivers;
mod encoder;
mod failure;
mod generated;
mod kernel;
mod launch;
mod memory;
mod operations;
mod panels;
mod samples;
mod self_test;
mod shader;
mod slot;
mod stored;
mod stream;
#[cfg(test)]
mod tests;

use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};

use crate::error::{Result, lock};
use context::GpuContext;
pub use encoder::Encoder;
pub use failure::blame;
use failure::{GpuFailure, NO_ROOM, describe};
#[cfg(test)]
pub use launch::Operation;
#[cfg(test)]
pub use memory::Heap;

pub use kernel::Kernel;
pub use operations::{
    ArrayView, PRODUCT_SIDE, Product, SUMMARY_SHARES, ScanSizes, Scores, ShufflePlace,
};
pub use panels::GPTQ_ROWS;
pub use samples::SideInputs;
pub use shader::shader_source;
pub use stored::StoredRows;
#[cfg(test)]
pub use stream::HEADROOM_BYTES;
pub use stream::{Array, Stream};

/// Sets of buffers on a device. While one computes, the others upload or download.
pub const SLOTS: usize = 4;

/// A device whose arithmetic has passed the self-test.
#[derive(Clone)]
pub struct Gpu {
    context: GpuContext,
    stream: Arc<Mutex<Weak<Stream>>>,
}

impl Gpu {
    pub fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        Self::open_with(adapter, shader_source)
            .map_err(|failure| blame(&adapter.get_info().name, failure))
    }

    /// Tests pass a `source` that imitates the arithmetic of other GPUs.
    pub fn open_with(
        adapter: &wgpu::Adapter,
        source: impl Fn(Kernel) -> String + Send + Sync + 'static,
    ) -> Result<Self, GpuFailure> {
        let context = GpuContext::open(adapter, source)?;
        self_test::check_arithmetic(&context)?;
        Ok(Self { context, stream: Arc::default() })
    }

    /// All models on a device share one stream, and so its memory. That is freed with the last of them.
    pub fn stream(&self) -> Result<Arc<Stream>> {
        let mut shared = lock(&self.stream);
        if let Some(stream) = shared.upgrade() {
            return Ok(stream);
        }
        let stream = Arc::new(Stream::new(&self.context)?);
        *shared = Arc::downgrade(&stream);
        Ok(stream)
    }
}

impl Deref for Gpu {
    type Target = GpuContext;

    fn deref(&self) -> &GpuContext {
        &self.context
    }
}
