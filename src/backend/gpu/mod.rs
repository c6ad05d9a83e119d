//! The WGSL encoders, the operations of a model, and the device that runs them.

pub mod adapter;
mod clock;
mod encoder;
mod generated;
mod operations;
mod panels;
mod samples;
mod self_test;
mod shader;
mod slot;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use wgpu::{BindGroupLayout, BufferBindingType, ComputePipeline};

use crate::error::{Error, Result, catch_panic};
pub use encoder::Encoder;
pub use operations::{Place, Product, SUMMARY_SHARES, Stored, View};
pub use panels::GPTQ_ROWS;
pub use samples::SideInputs;
pub use shader::Kernel;
pub use stream::{Array, Stream};

/// Sets of buffers on a device. While one computes, the others upload or download.
pub const SLOTS: usize = 4;

/// What went wrong on the device, worded to follow "the GPU failed:".
type Failure = String;

type LazyPipeline = OnceLock<Result<ComputePipeline, Failure>>;

/// A device that has passed the self-test.
#[derive(Clone)]
pub struct Gpu {
    name: String,
    device: wgpu::Device,
    queue: wgpu::Queue,
    bindings: BindGroupLayout,
    /// The first error that the device reported. wgpu carries on after one, and a dispatch that
    /// never ran reads back as zeros, so this is checked before any result is used.
    latch: Arc<OnceLock<Failure>>,
    /// Each is compiled and compared with the CPU when it is first needed.
    pipelines: Arc<Mutex<HashMap<Kernel, Arc<LazyPipeline>>>>,
    shader_source: fn(Kernel) -> String,
}

impl Gpu {
    pub fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        Self::open_with(adapter, Kernel::source)
            .map_err(|failure| blame(&adapter.get_info().name, failure))
    }

    /// Tests pass a `shader_source` that imitates the arithmetic of other GPUs.
    fn open_with(
        adapter: &wgpu::Adapter,
        shader_source: fn(Kernel) -> String,
    ) -> Result<Self, Failure> {
        // A model's activations take as large buffers as there are, up to what an i32 can index.
        let limits = adapter.limits();
        let required_limits = wgpu::Limits {
            max_buffer_size: limits.max_buffer_size.min(1 << 31),
            max_storage_buffer_binding_size: limits.max_storage_buffer_binding_size.min(1 << 31),
            ..wgpu::Limits::downlevel_defaults()
        };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: adapter.features() & clock::Clock::FEATURES,
            required_limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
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
            bindings: binding_layout(&device),
            device,
            queue,
            latch,
            pipelines: Arc::default(),
            shader_source,
        };
        self_test::check_arithmetic(&gpu)?;
        Ok(gpu)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Loses the device, as a driver reset would.
    #[cfg(test)]
    pub fn lose(&self) {
        self.device.destroy();
    }

    fn check(&self) -> Result<(), Failure> {
        self.latch.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    fn fail(&self, failure: Failure) {
        self.latch.get_or_init(|| failure);
    }

    /// Compiles a kernel and runs its self-test, if that has not happened yet.
    fn prepare(
        &self,
        kernel: Kernel,
        self_test: impl FnOnce(&ComputePipeline) -> Result<(), Failure>,
    ) -> Result<ComputePipeline> {
        self.pipeline(kernel, self_test).map_err(|failure| blame(&self.name, failure))
    }

    fn pipeline(
        &self,
        kernel: Kernel,
        self_test: impl FnOnce(&ComputePipeline) -> Result<(), Failure>,
    ) -> Result<ComputePipeline, Failure> {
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
    fn compile(&self, kernel: Kernel) -> Result<ComputePipeline, Failure> {
        let source = wgpu::ShaderModuleDescriptor {
            label: Some(&format!("{kernel:?}")),
            source: wgpu::ShaderSource::Wgsl((self.shader_source)(kernel).into()),
        };
        // The counter that naga adds to each loop stops drivers from unrolling it: with counters,
        // lavapipe takes over ten times as long to compile Q4_K. Bounds checks stay on.
        let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..Default::default() };
        // SAFETY: Every loop in the shaders counts up to a constant or a dimension of the dispatch.
        let module = unsafe { self.device.create_shader_module_trusted(source, checks) };
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&self.bindings)],
            ..Default::default()
        });
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                // Encoders OR their fields into it.
                zero_initialize_workgroup_memory: !matches!(kernel, Kernel::Model(_)),
                ..Default::default()
            },
            cache: None,
        });
        self.check().map(|()| pipeline)
    }
}

fn blame(device: &str, failure: Failure) -> Error {
    Error::Gpu(format!("the GPU {device} failed: {failure}"))
}

/// The bindings of `bindings.wgsl`.
fn binding_layout(device: &wgpu::Device) -> BindGroupLayout {
    let input = BufferBindingType::Storage { read_only: true };
    let output = BufferBindingType::Storage { read_only: false };
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let types = [BufferBindingType::Uniform, input, input, output, output];
    let entries: Vec<_> = (0..).zip(types).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}
