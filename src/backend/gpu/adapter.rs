//! Finds the machine's GPUs.

use wgpu::{Adapter, AdapterInfo, Backends, DeviceType, Dx12Compiler};

use super::drivers;
use crate::error::terms::{DEVICE, LIST_DEVICES};
use crate::error::{Error, Result};

/// Every Vulkan, Metal and DX12 adapter, the most promising first.
pub fn adapters() -> Vec<Adapter> {
    let descriptor = instance_descriptor();
    let (backends, instance) = (descriptor.backends, wgpu::Instance::new(descriptor));
    let mut adapters = pollster::block_on(instance.enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| rank_and_kind(adapter).0);
    adapters
}

fn instance_descriptor() -> wgpu::InstanceDescriptor {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = Backends::VULKAN | Backends::METAL | Backends::DX12;
    descriptor.flags = wgpu::InstanceFlags::empty();
    // By default wgpu falls back to FXC, which needs over two minutes for Q4_K. With DXC named, it
    // skips DX12 if `dxcompiler.dll` does not load. Static DXC would be a download at build time.
    descriptor.backend_options.dx12.shader_compiler = Dx12Compiler::default_dynamic_dxc();
    // An allocation then fails before the driver starts to page the device's memory out.
    descriptor.memory_budget_thresholds.for_resource_creation = Some(95);
    descriptor
}

pub fn kind(adapter: &Adapter) -> &'static str {
    rank_and_kind(adapter).1
}

/// Its name and version.
pub fn driver(adapter: &Adapter) -> String {
    let info = adapter.get_info();
    format!("{} {}", info.driver, info.driver_info).trim().into()
}

/// What to install for the cards that none of these adapters stands for.
pub fn missing_drivers(adapters: &[Adapter]) -> Vec<String> {
    drivers::missing_drivers(&Vec::from_iter(adapters.iter().map(Adapter::get_info)))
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

/// The indices of the hardware adapters, with each physical GPU listed once.
///
/// A card appears once for each API and driver, and bus addresses cannot match those entries up: on
/// DX12, wgpu gives identical cards the same one. But no driver lists a card twice. So all cards of
/// one model are taken from the driver that lists the most of them, the first on a tie.
pub fn distinct_hardware(infos: &[AdapterInfo]) -> Vec<usize> {
    let same_driver =
        |a: &AdapterInfo, b: &AdapterInfo| (a.backend, &a.driver) == (b.backend, &b.driver);
    let is_kept = |info: &AdapterInfo| {
        let of_model = infos.iter().filter(|other| {
            (other.vendor, other.device) == (info.vendor, info.device)
                && other.device_type != DeviceType::Cpu
        });
        let count = |of: &&AdapterInfo| of_model.clone().filter(|it| same_driver(it, of)).count();
        // Of equal counts the last wins, hence `rev`.
        let best = of_model.clone().rev().max_by_key(count);
        info.device_type != DeviceType::Cpu && best.is_some_and(|best| same_driver(best, info))
    };
    (0..infos.len()).filter(|&index| is_kept(&infos[index])).collect()
}

/// The adapter that `wanted` gives by index or by part of its name, or else the best one.
pub fn choose(wanted: Option<&str>) -> Result<Adapter> {
    match <[_; 1]>::try_from(choose_among(&adapters(), wanted)?) {
        Ok([adapter]) => Ok(adapter),
        Err(_) => Err(Error::Usage(format!("this takes one {DEVICE}, not a list"))),
    }
}

/// Like [`choose`], for a comma-separated list.
pub fn choose_among(adapters: &[Adapter], wanted: Option<&str>) -> Result<Vec<Adapter>> {
    let names: Vec<_> = adapters.iter().map(|adapter| adapter.get_info().name).collect();
    let indices = match wanted {
        _ if adapters.is_empty() => Err(no_gpu(cfg!(windows))),
        Some(wanted) => select(&names, wanted),
        None => Ok(vec![0]),
    };
    match indices {
        Ok(indices) => Ok(indices.into_iter().map(|index| adapters[index].clone()).collect()),
        Err(Error::Gpu(problem)) => {
            Err(Error::Gpu([vec![problem], missing_drivers(adapters)].concat().join("; ")))
        }
        Err(error) => Err(error),
    }
}

/// With DXC, Windows always has a DX12 adapter, if only its software one.
fn no_gpu(is_windows: bool) -> Error {
    Error::Gpu(if is_windows {
        "found no GPU with a Vulkan driver, and DX12 is left out without dxcompiler.dll (DXC \
         1.8.2502 or later) beside requant or on the PATH"
            .into()
    } else {
        "found no GPU with a Vulkan, Metal or DX12 driver".into()
    })
}

fn select(names: &[String], wanted: &str) -> Result<Vec<usize>> {
    let find = |part: &str| {
        let by_index = part.parse().ok().filter(|&index: &usize| index < names.len());
        let is_named = |name: &String| name.to_lowercase().contains(&part.to_lowercase());
        // A number that is no index may be a model number, such as 4090.
        by_index.or_else(|| names.iter().position(is_named).filter(|_| part.len() > 1))
    };
    // A name may have a comma of its own, as in "llvmpipe (LLVM 15.0.6, 256 bits)".
    if let Some(index) = find(wanted) {
        return Ok(vec![index]);
    }
    let mut indices = Vec::new();
    for part in wanted.split(',').map(str::trim) {
        let index = find(part).ok_or_else(|| {
            Error::Gpu(format!("no GPU matches '{part}' ({LIST_DEVICES} lists them)"))
        })?;
        if indices.contains(&index) {
            return Err(Error::Usage(format!(
                "{DEVICE} names GPU {index} twice; give identical cards by their indices"
            )));
        }
        indices.push(index);
    }
    Ok(indices)
}

#[cfg(test)]
mod tests {
    use wgpu::Backend::{self, Dx12, Metal, Vulkan};

    use super::*;

    fn card(device: u32, backend: Backend, driver: &str) -> AdapterInfo {
        let info = AdapterInfo::new(DeviceType::DiscreteGpu, backend);
        AdapterInfo { device, driver: driver.into(), ..info }
    }

    #[test]
    fn a_card_counts_once_however_it_is_reached_and_twins_count_twice() {
        let (vulkan, dx12) = (|| card(1, Vulkan, "NVIDIA"), || card(1, Dx12, "32.0"));
        let software = || AdapterInfo::new(DeviceType::Cpu, Vulkan);
        let cases: [(&[_], &[usize]); 8] = [
            (&[vulkan(), dx12(), software()], &[0]),
            (&[vulkan(), vulkan(), dx12(), dx12()], &[0, 1]),
            (&[vulkan(), dx12(), dx12()], &[1, 2]),
            (&[vulkan(), dx12(), card(2, Dx12, "31.0")], &[0, 2]),
            (&[card(1, Vulkan, "radv"), card(1, Vulkan, "AMD open-source driver")], &[0]),
            // Metal gives no model numbers.
            (&[card(0, Metal, ""), card(0, Metal, "")], &[0, 1]),
            (&[software()], &[]),
            (&[], &[]),
        ];
        for (infos, expected) in cases {
            assert_eq!(distinct_hardware(infos), expected, "{infos:?}");
        }
    }

    #[test]
    fn a_list_takes_indices_and_parts_of_names() {
        let names = ["RTX 4090", "RTX 4090", "Arc A770", "llvmpipe (LLVM 15.0.6, 256 bits)"];
        let select = |wanted| select(&names.map(String::from), wanted);
        assert_eq!(select("1").unwrap(), [1]);
        assert_eq!(select("4090").unwrap(), [0]);
        assert_eq!(select("1,0").unwrap(), [1, 0]);
        assert_eq!(select("arc, 1").unwrap(), [2, 1]);
        assert_eq!(select(names[3]).unwrap(), [3]);
        assert!(select("0,radeon").unwrap_err().to_string().contains("'radeon'"));
        for wrong in ["4", "", "0,", ","] {
            assert!(matches!(select(wrong), Err(Error::Gpu(_))), "{wrong}");
        }
        assert!(matches!(select("0,rtx"), Err(Error::Usage(_))));
    }

    #[test]
    fn dx12_never_falls_back_to_fxc_and_windows_users_hear_why() {
        let compiler = instance_descriptor().backend_options.dx12.shader_compiler;
        let Dx12Compiler::DynamicDxc { dxc_path } = compiler else { panic!("{compiler:?}") };
        assert!(no_gpu(true).to_string().contains(&dxc_path));
        assert!(!no_gpu(false).to_string().contains(&dxc_path));
    }
}
