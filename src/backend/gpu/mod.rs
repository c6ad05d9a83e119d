//! The WGSL encoders, the operations of a model, and the device that runs them.

pub mod adapter;
mod bindings;
mod clock;
mod drivers;
mod encoder;
mod generated;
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

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use wgpu::ComputePipeline;

use crate::error::{Error, Result, catch_panic};
use bindings::Layouts;
pub use encoder::Encoder;
#[cfg(test)]
pub use launch::Operation;
#[cfg(test)]
pub use memory::Heap;
use memory::Ledger;
pub use operations::{ArrayView, PRODUCT_SIDE, Place, Product, SUMMARY_SHARES, Scores};
pub use panels::GPTQ_ROWS;
pub use samples::SideInputs;
pub use shader::Kernel;
pub use stored::StoredRows;
#[cfg(test)]
pub use stream::HEADROOM_BYTES;
pub use stream::{Array, Stream};

/// Sets of buffers on a device. While one computes, the others upload or download.
pub const SLOTS: usize = 4;

/// What went wrong on the device, worded to follow "the GPU failed:".
type GpuFailure = String;

const NO_ROOM: &str = "it has too little memory free";

type LazyPipeline = OnceLock<Result<ComputePipeline, GpuFailure>>;

/// A device that has passed the self-test.
#[derive(Clone)]
pub struct Gpu {
    name: String,
    kind: wgpu::DeviceType,
    device: wgpu::Device,
    queue: wgpu::Queue,
    layouts: Layouts,
    ledger: Arc<Mutex<Ledger>>,
    /// See [`Stream::of`].
    stream: Arc<Mutex<Weak<Stream>>>,
    /// The first error that the device reported. wgpu carries on after one, and a dispatch that
    /// never ran reads back as zeros, so this is checked before any result is used.
    latch: Arc<OnceLock<GpuFailure>>,
    /// Each is compiled and compared with the CPU when it is first needed.
    pipelines: Arc<Mutex<HashMap<Kernel, Arc<LazyPipeline>>>>,
    shader_source: Arc<dyn Fn(Kernel) -> String + Send + Sync>,
}

impl Gpu {
    pub fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        Self::open_with(adapter, Kernel::source)
            .map_err(|failure| blame(&adapter.get_info().name, failure))
    }

    /// Tests pass a `shader_source` that imitates the arithmetic of other GPUs.
    pub fn open_with(
        adapter: &wgpu::Adapter,
        shader_source: impl Fn(Kernel) -> String + Send + Sync + 'static,
    ) -> Result<Self, GpuFailure> {
        // A model's activations take as large buffers as there are, up to what an i32 can index.
        let limits = adapter.limits();
        let required_limits = wgpu::Limits {
            max_buffer_size: limits.max_buffer_size.min(1 << 31),
            max_storage_buffer_binding_size: limits.max_storage_buffer_binding_size.min(1 << 31),
            max_storage_buffers_per_shader_stage: bindings::STORAGE_BUFFERS,
            ..wgpu::Limits::downlevel_defaults()
        };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: adapter.features() & clock::Clock::FEATURES,
            required_limits,
            // Larger buffers get memory of their own, so that no half-empty block wastes a heap.
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: 4 << 20..8 << 20,
            },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|error| error.to_string())?;

        let latch = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (latch.clone(), latch.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            on_error
                .get_or_init(|| error.to_string().split_whitespace().collect::<Vec<_>>().join(" "));
        }));
        device.set_device_lost_callback(move |reason, _| {
            on_loss.get_or_init(|| format!("the device was lost ({reason:?})"));
        });

        let gpu = Self {
            name: adapter.get_info().name,
            kind: adapter.get_info().device_type,
            layouts: Layouts::new(&device),
            ledger: Arc::default(),
            stream: Arc::default(),
            device,
            queue,
            latch,
            pipelines: Arc::default(),
            shader_source: Arc::new(shader_source),
        };
        self_test::check_arithmetic(&gpu)?;
        Ok(gpu)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The most four-byte values that a shader can bind as one buffer.
    pub fn longest_array(&self) -> usize {
        let limits = self.device.limits();
        // Some drivers' limits are not a multiple of a cache line.
        (limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) / 256 * 64) as usize
    }

    /// Loses the device, as a driver reset would.
    #[cfg(test)]
    pub fn lose(&self) {
        self.device.destroy();
    }

    fn check(&self) -> Result<(), GpuFailure> {
        self.latch.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    fn fail(&self, failure: GpuFailure) {
        self.latch.get_or_init(|| failure);
    }

    /// Compiles a kernel and runs its self-test, if that has not happened yet.
    fn prepare(
        &self,
        kernel: Kernel,
        self_test: impl FnOnce(&ComputePipeline) -> Result<(), GpuFailure>,
    ) -> Result<ComputePipeline> {
        self.pipeline(kernel, self_test).map_err(|failure| blame(&self.name, failure))
    }

    fn pipeline(
        &self,
        kernel: Kernel,
        self_test: impl FnOnce(&ComputePipeline) -> Result<(), GpuFailure>,
    ) -> Result<ComputePipeline, GpuFailure> {
        let lazy = self
            .pipelines
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(kernel)
            .or_default()
            .clone();
        let pipeline = lazy.get_or_init(|| {
            let pipeline = catch_panic(|| self.compile(kernel))??;
            self_test(&pipeline).map(|()| pipeline)
        });
        pipeline.clone()
    }

    #[expect(unsafe_code, reason = "compiling without loop counters")]
    fn compile(&self, kernel: Kernel) -> Result<ComputePipeline, GpuFailure> {
        let source = wgpu::ShaderModuleDescriptor {
            label: Some(&format!("{kernel:?}")),
            source: wgpu::ShaderSource::Wgsl((self.shader_source)(kernel).into()),
        };
        // The counter that naga adds to each loop stops drivers from unrolling it: with counters,
        // lavapipe takes over ten times as long to compile Q4_K. Bounds checks stay on.
        let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..Default::default() };
        // SAFETY: Every loop in the shaders counts up to a constant or a dimension of the dispatch.
        let module = unsafe { self.device.create_shader_module_trusted(source, checks) };
        let runs_model = matches!(kernel, Kernel::Model(_));
        let bindings = if runs_model { &self.layouts.model } else { &self.layouts.encoder };
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(bindings)],
            ..Default::default()
        });
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                // Encoders OR their fields into it.
                zero_initialize_workgroup_memory: !runs_model,
                ..Default::default()
            },
            cache: None,
        });
        self.check().map(|()| pipeline)
    }
}

pub fn blame(device: &str, failure: GpuFailure) -> Error {
    Error::Gpu(format!("the GPU {device} failed: {}", failure.trim_end_matches('.')))
}

fn describe(error: impl std::error::Error) -> GpuFailure {
    error.to_string()
}
