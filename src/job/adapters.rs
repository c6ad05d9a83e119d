//! Lists the GPUs, and puts each through the self-test.

use serde::Serialize;

use crate::backend::chunk::Search;
use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Encoder, Gpu, Kernel, adapter};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::runtime::check_operations;

/// A Vulkan, Metal or DX12 adapter.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Device {
    /// Its place in the list, which [`Hardware::device`](crate::Hardware::device) accepts.
    pub index: usize,
    /// The GPU's name, as its driver reports it.
    pub name: String,
    /// The graphics API through which the GPU is used.
    pub api: String,
    /// `discrete`, `integrated`, `virtual`, `software` or `other`.
    pub kind: &'static str,
    /// The driver's name and version.
    pub driver: String,
    /// Whether its arithmetic is exact, a Q4_K search on it gives the CPU's bytes, and each
    /// operation that runs a model agrees with the CPU's.
    pub self_test_passed: bool,
    /// Why the self-test failed, if it did.
    pub failure: Option<String>,
}

/// Every adapter, the most promising first.
pub fn devices() -> Vec<Device> {
    let describe = |(index, adapter): (usize, &wgpu::Adapter)| {
        let info = adapter.get_info();
        let failure = self_test(adapter).err().map(|error| match error {
            Error::Gpu(cause) => cause,
            error => error.to_string(),
        });
        Device {
            index,
            name: info.name,
            api: format!("{:?}", info.backend),
            kind: adapter::kind(adapter),
            driver: adapter::driver(adapter),
            self_test_passed: failure.is_none(),
            failure,
        }
    };
    adapter::adapters().iter().enumerate().map(describe).collect()
}

/// Says what to install for each kind of graphics card that is in the machine but has no working
/// driver.
pub fn missing_drivers() -> Vec<String> {
    adapter::missing_drivers(&adapter::adapters())
}

fn self_test(adapter: &wgpu::Adapter) -> Result<()> {
    let gpu = Gpu::open(adapter)?;
    Encoder::for_self_tests(&gpu, Cpu::detect())?.prepare(Kernel::Encode {
        from: Format::BF16,
        format: Format::Q4_K,
        weighted: true,
        search: Search::Reference,
    })?;
    check_operations(&gpu)
}
