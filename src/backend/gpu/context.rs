//! An open device: its queue, its memory and its compiled kernels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use wgpu::{BufferUsages, ComputePipeline, Features};

use super::bindings::{self, Layouts};
use super::failure::{GpuFailure, blame};
use super::kernel::Kernel;
#[cfg(test)]
use super::memory::Heap;
use super::memory::{self, Allocation, Ledger};
use crate::error::{Result, catch_panic, lock};

/// What a device needs to time its own work.
pub const TIMESTAMP_FEATURES: Features =
    Features::TIMESTAMP_QUERY.union(Features::TIMESTAMP_QUERY_INSIDE_ENCODERS);

type LazyPipeline = OnceLock<Result<ComputePipeline, GpuFailure>>;

/// Clones share the device.
#[derive(Clone)]
pub struct GpuContext {
    pub(super) name: String,
    kind: wgpu::DeviceType,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) layouts: Layouts,
    ledger: Arc<Mutex<Ledger>>,

    /// The first error that the device reported. wgpu carries on after one, and a dispatch that
    /// never ran reads back as zeros, so this is checked before any result is used.
    latch: Arc<OnceLock<GpuFailure>>,
    /// Each is compiled and compared with the CPU when it is first needed.
    pipelines: Arc<Mutex<HashMap<Kernel, Arc<LazyPipeline>>>>,
    shader_source: Arc<dyn Fn(Kernel) -> String + Send + Sync>,
}

impl GpuContext {
    pub(super) fn open(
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
            required_features: adapter.features() & TIMESTAMP_FEATURES,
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
        let on_error = latch.clone();
        let on_loss = latch.clone();
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            on_error
                .get_or_init(|| error.to_string().split_whitespace().collect::<Vec<_>>().join(" "));
        }));
        device.set_device_lost_callback(move |reason, _| {
            on_loss.get_or_init(|| format!("the device was lost ({reason:?})"));
        });

        Ok(Self {
            name: adapter.get_info().name,
            kind: adapter.get_info().device_type,
            layouts: Layouts::new(&device),
            ledger: Arc::default(),

            device,
            queue,
            latch,
            pipelines: Arc::default(),
            shader_source: Arc::new(shader_source),
        })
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

    /// None if there is no room. A buffer for uploads starts mapped.
    pub(super) fn allocate(&self, bytes: usize, usage: BufferUsages) -> Option<Allocation> {
        memory::allocate(&self.device, &self.ledger, bytes, usage)
    }

    /// Whether a buffer would fit now. wgpu does not tell how much is free, so this tries.
    pub(super) fn has_room(&self, bytes: usize, usage: BufferUsages) -> bool {
        self.allocate(bytes, usage).is_some()
    }

    /// An integrated GPU's buffers are the host's memory, and Metal grants more of them than the
    /// machine has. This keeps them to `bytes` in all. It changes nothing for a card.
    pub fn limit_host_memory(&self, bytes: u64) {
        if matches!(self.kind, wgpu::DeviceType::IntegratedGpu | wgpu::DeviceType::Cpu) {
            lock(&self.ledger).most_in_all = bytes;
        }
    }

    /// Imitates a device whose heap has only this many bytes.
    #[cfg(test)]
    pub fn limit(&self, heap: Heap, bytes: u64) {
        lock(&self.ledger).most[heap as usize] = bytes;
    }

    #[cfg(test)]
    pub fn bytes_in(&self, heap: Heap) -> u64 {
        lock(&self.ledger).used[heap as usize]
    }

    #[cfg(test)]
    pub fn buffers_created(&self) -> u64 {
        lock(&self.ledger).buffers_created
    }

    /// Loses the device, as a driver reset would.
    #[cfg(test)]
    pub fn lose(&self) {
        self.device.destroy();
    }

    pub(super) fn check(&self) -> Result<(), GpuFailure> {
        self.latch.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    pub(super) fn fail(&self, failure: GpuFailure) {
        self.latch.get_or_init(|| failure);
    }

    /// Compiles a kernel and runs its self-test, if that has not happened yet.
    pub(super) fn prepare(
        &self,
        kernel: Kernel,
        self_test: impl FnOnce(&ComputePipeline) -> Result<(), GpuFailure>,
    ) -> Result<ComputePipeline> {
        self.pipeline(kernel, self_test).map_err(|failure| blame(&self.name, failure))
    }

    pub(super) fn pipeline(
        &self,
        kernel: Kernel,
        self_test: impl FnOnce(&ComputePipeline) -> Result<(), GpuFailure>,
    ) -> Result<ComputePipeline, GpuFailure> {
        let lazy = lock(&self.pipelines).entry(kernel).or_default().clone();
        let pipeline = lazy.get_or_init(|| {
            let pipeline = catch_panic(|| self.compile(kernel))??;
            self_test(&pipeline).map(|()| pipeline)
        });
        pipeline.clone()
    }

    #[expect(unsafe_code, reason = "compiling without loop counters")]
    pub(super) fn compile(&self, kernel: Kernel) -> Result<ComputePipeline, GpuFailure> {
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
