//! Every kernel has to come through naga's writers for Metal and DX12, which no Vulkan driver uses.

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::backend::gpu::kernel::SOURCES;
use crate::backend::gpu::{Kernel, Operation, shader_source};

#[test]
fn every_kernel_is_written_as_msl_and_as_hlsl() {
    // The oldest that wgpu uses on macOS 11, and with DXC.
    let for_metal = msl::Options { lang_version: (2, 3), ..Default::default() };
    let for_dx12 = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };

    let encoders = Kernel::all().zip(SOURCES.into_iter().cycle());
    let kernels = encoders
        .map(|(kernel, from)| kernel.reading(from))
        .chain([Kernel::Arithmetic, Kernel::Carry])
        .chain(Operation::all().map(Kernel::Model));
    for kernel in kernels {
        let module = naga::front::wgsl::parse_str(&shader_source(kernel)).unwrap();
        let mut validator = Validator::new(ValidationFlags::all(), Capabilities::default());
        let info = validator.validate(&module).unwrap();

        let (text, written) = msl::write_string(&module, &info, &for_metal, &Default::default())
            .unwrap_or_else(|error| panic!("{kernel:?} as MSL: {error}"));
        let name = written.entry_point_names[0].as_ref().unwrap();
        assert!(text.contains(&format!("kernel void {name}(")), "{kernel:?}");

        let mut text = String::new();
        let written = hlsl::Writer::new(&mut text, &for_dx12, &Default::default())
            .write(&module, &info, None)
            .unwrap_or_else(|error| panic!("{kernel:?} as HLSL: {error}"));
        let name = written.entry_point_names[0].as_ref().unwrap();
        assert!(
            text.contains("[numthreads(") && text.contains(&format!("void {name}(")),
            "{kernel:?}"
        );
    }
}
