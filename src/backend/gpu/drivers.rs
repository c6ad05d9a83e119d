//! Finds the cards that no Vulkan driver reaches, and says what they lack. On Linux that is common: a
//! server or a CUDA container has a card's compute driver, and none of its graphics libraries.

use std::fs;
use std::path::Path;

use wgpu::{AdapterInfo, DeviceType};

/// PCI vendor IDs, which Vulkan's drivers report too.
const NVIDIA: u32 = 0x10de;
const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;

/// The top byte of a PCI class.
const DISPLAY_CONTROLLER: u32 = 0x03;

const FOR_NVIDIA: &str = "an NVIDIA card is present, but no Vulkan driver reaches it: install \
    libvulkan1, libegl1, libxext6 and the graphics libraries of NVIDIA's driver (libnvidia-gl-* on \
    Ubuntu, nvidia-vulkan-icd on Debian); a container gets the last from its host if it starts with \
    the NVIDIA runtime and NVIDIA_DRIVER_CAPABILITIES=all";

const FOR_MESA: &str = "GPU is present, but no Vulkan driver reaches it: install libvulkan1 and \
    mesa-vulkan-drivers, and join the group that owns /dev/dri/renderD*; a container needs /dev/dri \
    passed in";

const FOR_WSL: &str = "WSL has no Vulkan driver for the machine's GPU: run requant for Windows";

/// A sentence for each kind of card that none of these adapters stands for.
pub fn missing_drivers(adapters: &[AdapterInfo]) -> Vec<String> {
    if cfg!(target_os = "linux") { missing_under(Path::new("/"), adapters) } else { Vec::new() }
}

fn missing_under(root: &Path, adapters: &[AdapterInfo]) -> Vec<String> {
    let hardware = adapters.iter().filter(|info| info.device_type != DeviceType::Cpu);
    let reached: Vec<_> = hardware.map(|info| info.vendor).collect();
    let present = display_vendors(root);
    let mut advice = Vec::new();
    // A sandbox may pass the device in, and hide the bus.
    let has_nvidia = present.contains(&NVIDIA) || root.join("dev/nvidiactl").exists();
    if has_nvidia && !reached.contains(&NVIDIA) {
        advice.push(FOR_NVIDIA.into());
    }
    // Beside a card, these are mostly a processor's own graphics, which nobody misses.
    if reached.is_empty() && !has_nvidia {
        for (vendor, name) in [(AMD, "AMD"), (INTEL, "Intel")] {
            if present.contains(&vendor) {
                advice.push(format!("an {name} {FOR_MESA}"));
            }
        }
        if root.join("dev/dxg").exists() {
            advice.push(FOR_WSL.into());
        }
    }
    advice
}

fn display_vendors(root: &Path) -> Vec<u32> {
    let vendor_of = |device: fs::DirEntry| {
        let number = |name| {
            let text = fs::read_to_string(device.path().join(name)).ok()?;
            u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
        };
        if number("class")? >> 16 == DISPLAY_CONTROLLER { number("vendor") } else { None }
    };
    let devices = fs::read_dir(root.join("sys/bus/pci/devices")).into_iter().flatten().flatten();
    devices.filter_map(vendor_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The advice for a machine with these PCI devices and files in /dev, and adapters of these vendors.
    fn advice(devices: &[(&str, &str)], nodes: &[&str], reached: &[u32]) -> String {
        let root = tempfile::tempdir().unwrap();
        for (index, (class, vendor)) in devices.iter().enumerate() {
            let device = root.path().join(format!("sys/bus/pci/devices/{index}"));
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("class"), format!("{class}\n")).unwrap();
            fs::write(device.join("vendor"), format!("{vendor}\n")).unwrap();
        }
        fs::create_dir(root.path().join("dev")).unwrap();
        nodes.iter().for_each(|node| fs::write(root.path().join("dev").join(node), "").unwrap());
        let info = |device_type| AdapterInfo::new(device_type, wgpu::Backend::Vulkan);
        let cards =
            reached.iter().map(|&vendor| AdapterInfo { vendor, ..info(DeviceType::DiscreteGpu) });
        let adapters: Vec<_> = cards.chain([info(DeviceType::Cpu)]).collect();
        missing_under(root.path(), &adapters).join("\n")
    }

    #[test]
    fn only_a_card_that_no_driver_reaches_gets_advice() {
        let tesla = ("0x030200", "0x10de");
        let radeon = ("0x030000", "0x1002");
        let intel_graphics = ("0x030000", "0x8086");
        let intel_bridge = ("0x060000", "0x8086");
        let server_console = ("0x030000", "0x1a03");

        assert_eq!(advice(&[tesla, intel_bridge], &[], &[]), FOR_NVIDIA);
        assert_eq!(advice(&[], &["nvidiactl"], &[]), FOR_NVIDIA);
        assert_eq!(advice(&[tesla, intel_graphics], &[], &[INTEL]), FOR_NVIDIA);
        assert_eq!(advice(&[radeon], &[], &[]), format!("an AMD {FOR_MESA}"));
        assert_eq!(advice(&[], &["dxg"], &[]), FOR_WSL);

        assert_eq!(advice(&[tesla, intel_graphics], &["nvidiactl"], &[NVIDIA]), "");
        assert_eq!(advice(&[server_console, intel_bridge], &[], &[]), "");
    }
}
