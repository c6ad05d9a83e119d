//! How buffers are bound to the shaders.

use wgpu::{BindGroup, BindGroupLayout, BindingType, BufferBinding, BufferBindingType, Device};

/// The most storage buffers that a shader binds.
pub const STORAGE_BUFFERS: u32 = 5;

#[derive(Clone)]
pub struct Layouts {
    /// The bindings of `bindings.wgsl`.
    pub encoder: BindGroupLayout,
    /// The bindings of `model/common.wgsl`.
    pub model: BindGroupLayout,
}

impl Layouts {
    pub fn new(device: &Device) -> Self {
        let buffer = |ty, has_dynamic_offset| BindingType::Buffer {
            ty,
            has_dynamic_offset,
            min_binding_size: None,
        };
        let params = buffer(BufferBindingType::Uniform, false);
        let per_dispatch = buffer(BufferBindingType::Uniform, true);
        let input = buffer(BufferBindingType::Storage { read_only: true }, false);
        let output = buffer(BufferBindingType::Storage { read_only: false }, false);
        let model = [per_dispatch; 2].into_iter().chain([output; STORAGE_BUFFERS as usize]);
        Self {
            encoder: layout(device, [params, input, input, output, output]),
            model: layout(device, model),
        }
    }
}

fn layout(device: &Device, types: impl IntoIterator<Item = BindingType>) -> BindGroupLayout {
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty,
        count: None,
    };
    let entries: Vec<_> = (0..).zip(types).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

/// The buffers are in the order of the layout.
pub fn bind<'a>(
    device: &Device,
    layout: &BindGroupLayout,
    buffers: impl IntoIterator<Item = BufferBinding<'a>>,
) -> BindGroup {
    let entry = |(binding, buffer)| wgpu::BindGroupEntry {
        binding,
        resource: wgpu::BindingResource::Buffer(buffer),
    };
    let entries: Vec<_> = (0..).zip(buffers).map(entry).collect();
    device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
}
