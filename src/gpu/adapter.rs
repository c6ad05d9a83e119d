//! Finds the machine's GPUs.

use wgpu::{Adapter, Backends, DeviceType};

use crate::error::{Error, Result};

/// Every Vulkan, Metal and DX12 adapter, the most promising first.
pub fn adapters() -> Vec<Adapter> {
    let backends = Backends::VULKAN | Backends::METAL | Backends::DX12;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = pollster::block_on(instance.enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| rank_and_kind(adapter).0);
    adapters
}

pub fn kind(adapter: &Adapter) -> &'static str {
    rank_and_kind(adapter).1
}

pub fn is_software(adapter: &Adapter) -> bool {
    adapter.get_info().device_type == DeviceType::Cpu
}

fn rank_and_kind(adapter: &Adapter) -> (u8, &'static str) {
    match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => (0, "discrete"),
        DeviceType::IntegratedGpu => (1, "integrated"),
        DeviceType::VirtualGpu => (2, "virtual"),
        DeviceType::Other => (3, "other"),
        DeviceType::Cpu => (4, "software"),
    }
}

/// The adapter with this index or with this in its name, or else the best one.
pub fn choose(wanted: Option<&str>) -> Result<Adapter> {
    let adapters = adapters();
    let Some(best) = adapters.first() else {
        return Err(Error::Gpu("found no GPU with a Vulkan, Metal or DX12 driver".into()));
    };
    let Some(wanted) = wanted else { return Ok(best.clone()) };
    let named = |adapter: &&Adapter| {
        adapter.get_info().name.to_lowercase().contains(&wanted.to_lowercase())
    };
    let by_index = wanted.parse().ok().and_then(|index: usize| adapters.get(index));
    // A number that is no index may be a model number, such as 4090.
    let by_name = || adapters.iter().find(named).filter(|_| wanted.len() > 1);
    by_index.or_else(by_name).cloned().ok_or_else(|| {
        Error::Gpu(format!("no GPU matches '{wanted}' (`requant devices` lists them)"))
    })
}
