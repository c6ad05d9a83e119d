//! The shaders against the CPU, and what happens when a device misbehaves.

use crate::backend::chunk::{BadWeight, Chunk, Search};
use crate::backend::cpu::Cpu;
use crate::backend::gpu::kernel::SOURCES;
use crate::backend::gpu::panels::Panels;
use crate::backend::gpu::slot::Slot;
use crate::backend::gpu::{Encoder, Gpu, Heap, Kernel, SideInputs, shader_source};
use crate::backend::synthetic;
use crate::backend::testing::{
    adapter, awkward_importance, awkward_weights, encode_on, spread_out,
};
use crate::error::Result;
use crate::format::Format::{self, *};

const COLUMNS: usize = 768;

fn replace(source: String, old: &str, new: &str) -> String {
    assert!(source.contains(old), "the shaders no longer have `{old}`");
    source.replace(old, new)
}

/// What WGSL allows and real GPUs do: flush subnormals, and approximate quotients and roots.
fn with_sloppy_hardware(kernel: Kernel) -> String {
    let flushed = "return bitcast<f32>(select(bitcast<u32>(x), bitcast<u32>(x) & SIGN, exponent(x) == -127) | params.zero);";
    let source = replace(
        shader_source(kernel),
        "return bitcast<f32>(bitcast<u32>(x) | params.zero);",
        flushed,
    );
    let source = replace(source, "reciprocal = 1.0 /", "reciprocal = 1.0000006 /");
    replace(source, "sqrt(f32(square) * 8388608.0)", "sqrt(f32(square) * 8388608.0) * 0.9999994")
}

fn encode(encoder: &mut Encoder, chunk: Chunk) -> Result<Result<(Vec<u8>, usize), BadWeight>> {
    let mut encoded = vec![0x5a; chunk.encoded_bytes()];
    Ok(encoder.encode(chunk, &mut encoded)?.map(|redone| (encoded, redone)))
}

/// Checks every kernel, cycling through the source formats, since all three for each would triple
/// the time. Returns each kernel's format, its search and how many blocks it left to the CPU.
fn compare_with_cpu(
    gpu: &Gpu,
    weights: &[f32],
    sources: &[Format],
    importance: &[f32],
) -> Vec<(Format, Search, usize)> {
    let mut encoder = Encoder::new(gpu, Cpu::detect()).unwrap();
    let sources: Vec<_> = sources.iter().map(|&from| (from, from.to_bytes(weights))).collect();
    let mut side_inputs = SideInputs::new(weights.len() / COLUMNS, COLUMNS);
    side_inputs.importance = importance.into();
    let compare = |(kernel, (from, bytes)): (Kernel, &(Format, Vec<u8>))| {
        let chunk = side_inputs.chunk(kernel, bytes, *from).unwrap();
        let (found, redone) = encode(&mut encoder, chunk).unwrap().unwrap();
        let expected = encode_on(Cpu::detect(), chunk).unwrap();
        let first_difference = found.iter().zip(&expected).position(|(a, b)| a != b);
        assert_eq!(first_difference, None, "{:?}", kernel.reading(*from));
        (chunk.to, chunk.search, redone)
    };
    Kernel::all().zip(sources.iter().cycle()).map(compare).collect()
}

#[test]
fn ordinary_weights_give_the_cpus_bytes_without_its_help() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    for seed in 0..3 {
        let weights = awkward_weights(seed, 45 * COLUMNS);
        for (format, search, redone) in
            compare_with_cpu(&gpu, &weights, &SOURCES, &awkward_importance(seed, COLUMNS))
        {
            // The high-effort search fits some constant runs so well that the error underflows.
            let blocks = weights.len() / format.geometry().block_len;
            let allowed = match search {
                Search::High => blocks / 20,
                // Each such run costs its whole row. The self-test, which has none, allows no redo.
                Search::Gptq => blocks / 4,
                _ => 0,
            };
            assert!(redone <= allowed, "{redone} blocks of {format}, {search:?}");
        }
    }
}

#[test]
fn extreme_values_give_the_cpus_bytes_even_on_sloppy_hardware() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open_with(&adapter, with_sloppy_hardware).unwrap();
    let cases = [
        (COLUMNS, -130..12, 0..1),
        (COLUMNS, -34..12, -34..20),
        (32, -34..0, -30..-20),
        (1, -24..0, -8..8),
    ];
    for (seed, (run_len, weight_powers, importance_powers)) in (0..).zip(cases) {
        let mut weights = awkward_weights(seed, 100 * COLUMNS);
        let mut importance = synthetic::importance(seed, COLUMNS);
        spread_out(seed, &mut weights, run_len, weight_powers);
        spread_out(seed, &mut importance, 256, importance_powers);
        let redone = compare_with_cpu(&gpu, &weights, &[BF16], &importance);
        if seed == 0 {
            // Some blocks have to stay on the GPU, and some have to go to the CPU.
            let is_split = |&(format, _, redone): &(Format, Search, usize)| {
                format.is_float()
                    || (1..weights.len() / format.geometry().block_len).contains(&redone)
            };
            assert!(redone.iter().all(is_split), "{redone:?}");
        }
    }
}

fn chunk(weights: &[f32], to: Format) -> Chunk<'_> {
    Chunk::new(bytemuck::cast_slice(weights), F32, to, weights.len())
}

#[test]
fn bad_weights_are_refused_as_on_the_cpu() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    let mut encoder = Encoder::new(&gpu, Cpu::detect()).unwrap();
    for to in [F16, Q8_0] {
        for (value, expected) in [(f32::NAN, BadWeight::NotFinite), (1e8, BadWeight::TooLarge(to))]
        {
            let mut weights = synthetic::weights(0, 4096);
            weights[3000] = value;
            assert_eq!(encode(&mut encoder, chunk(&weights, to)).unwrap().err(), Some(expected));
        }
    }
}

#[test]
fn the_self_test_reads_the_source_format_of_the_model() {
    let Some(adapter) = adapter() else { return };
    let swapped = |kernel: Kernel| {
        let source = replace(
            shader_source(kernel),
            "pairs.x << 16u, pairs.x &",
            "pairs.y << 16u, pairs.x &",
        );
        replace(source, "widen_half(pairs.x), ", "widen_half(pairs.y), ")
    };
    let gpu = Gpu::open_with(&adapter, swapped).unwrap();
    let mut encoder = Encoder::new(&gpu, Cpu::detect()).unwrap();
    for from in SOURCES {
        let bytes = from.to_bytes(&[1.0; 32]);
        let error = encode(&mut encoder, Chunk::new(&bytes, from, Q8_0, 32)).err();
        assert_eq!(
            error.is_some_and(|it| it.to_string().contains("self-test")),
            from != F32,
            "{from}"
        );
    }
}

#[test]
fn a_kernel_does_not_inherit_the_batch_size_of_another() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    let mut encoder = Encoder::new(&gpu, Cpu::detect()).unwrap();
    let bytes = BF16.to_bytes(&synthetic::weights(0, 1 << 19));
    let [trusted, new] = [Q4_0, Q8_0].map(|to| Chunk::new(&bytes, BF16, to, 1024));
    encoder.trust(Kernel::for_chunk(&trusted));
    for (chunk, batches) in [(trusted, 1), (new, 2)] {
        encoder.prepare(Kernel::for_chunk(&chunk)).unwrap();
        let before = encoder.submissions();
        let (found, _) = encode(&mut encoder, chunk).unwrap().unwrap();
        assert_eq!(encoder.submissions() - before, batches);
        assert!(found == encode_on(Cpu::detect(), chunk).unwrap());
    }
}

#[test]
fn gptq_takes_a_partial_panel_and_grows_its_buffers() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    let kernel = Kernel::Encode { from: F16, format: Q4_1, weighted: true, search: Search::Gptq };
    let [carry, pipeline] = [Kernel::Carry, kernel].map(|it| gpu.compile(it).unwrap());
    // The side inputs of a slot this small do not hold even one panel's shares.
    let (mut slot, mut panels) = (Slot::new(&gpu, 1 << 19).unwrap(), Panels::new(carry));
    for (rows, columns) in [(3, 96), (70, 1056)] {
        let bytes = F16.to_bytes(&synthetic::weights(0, rows * columns));
        let side_inputs = SideInputs::new(rows, columns);
        let chunk = side_inputs.chunk(kernel, &bytes, F16).unwrap();
        let mut found = vec![0x5a; chunk.encoded_bytes()];
        let inexact = panels.encode(&mut slot, &pipeline, chunk, chunk.gptq.unwrap(), &mut found);
        assert_eq!(inexact, Ok(Vec::new()));
        assert!(found == encode_on(Cpu::detect(), chunk).unwrap());
    }
}

#[test]
fn the_self_test_refuses_a_device_that_rounds_differently() {
    let Some(adapter) = adapter() else { return };
    let ties_up =
        |kernel: Kernel| replace(shader_source(kernel), "- 1u + ((wide >> dropped) & 1u)", "");
    let failure = Gpu::open_with(&adapter, ties_up).err().unwrap();
    assert!(failure.contains("rounding to f16"), "{failure}");
}

#[test]
fn the_self_test_refuses_a_device_that_loses_the_sign_of_zero() {
    let Some(adapter) = adapter() else { return };
    let fast_math = |kernel: Kernel| {
        let pinned = "return bitcast<f32>(bitcast<u32>(x) | params.zero);";
        let unsigned = "return bitcast<f32>(select(bitcast<u32>(x), 0u, x == 0.0) | params.zero);";
        replace(shader_source(kernel), pinned, unsigned)
    };
    let failure = Gpu::open_with(&adapter, fast_math).err().unwrap();
    assert!(failure.contains("not -0e0"), "{failure}");

    let unsigned_source =
        "let bits = source[first / 4u]; return select(bits, vec4(0u), bits == vec4(SIGN));";
    let flushes_inputs = |kernel: Kernel| match kernel {
        Kernel::Arithmetic => shader_source(kernel),
        _ => replace(shader_source(kernel), "return source[first / 4u];", unsigned_source),
    };
    let gpu = Gpu::open_with(&adapter, flushes_inputs).unwrap();
    let mut encoder = Encoder::new(&gpu, Cpu::detect()).unwrap();
    let error = encode(&mut encoder, chunk(&[1.0; 32], Q4_1)).unwrap_err().to_string();
    assert!(error.contains("self-test"), "{error}");
}

#[test]
fn gptq_goes_to_the_cpu_when_the_device_has_no_room_for_its_errors() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    let kernel = Kernel::Encode { from: F16, format: Q4_1, weighted: true, search: Search::Gptq };
    let mut encoder = Encoder::new(&gpu, Cpu::detect()).unwrap();
    encoder.prepare(kernel).unwrap();
    let bytes = F16.to_bytes(&synthetic::weights(0, 70 * 1024));
    let side_inputs = SideInputs::new(70, 1024);
    let chunk = side_inputs.chunk(kernel, &bytes, F16).unwrap();
    let expected = encode_on(Cpu::detect(), chunk).unwrap();
    for (limit, on_cpu) in [(gpu.bytes_in(Heap::Device), 70 * 1024 / 32), (u64::MAX, 0)] {
        gpu.limit(Heap::Device, limit);
        let (found, redone) = encode(&mut encoder, chunk).unwrap().unwrap();
        assert!(found == expected);
        assert_eq!((redone, encoder.is_short_of_memory), (on_cpu, on_cpu > 0));
    }
}

#[test]
fn a_kernel_that_goes_wrong_is_an_error_and_never_zeros() {
    let Some(adapter) = adapter() else { return };
    let miscompiled = |kernel: Kernel| shader_source(kernel).replace("127.0", "126.0");
    let invalid = |kernel: Kernel| shader_source(kernel).replace("127.0", "undefined");
    let cut_short = |kernel: Kernel| match kernel {
        Kernel::Arithmetic => shader_source(kernel),
        _ => {
            replace(shader_source(kernel), "if lane == 0u", "if lane == 0u && params.serial == 1u")
        }
    };
    let faults = [miscompiled, invalid, cut_short];
    for (source, expected) in
        faults.into_iter().zip(["self-test", "Validation", "did not run to its end"])
    {
        let gpu = Gpu::open_with(&adapter, source).unwrap();
        let mut encoder = Encoder::new(&gpu, Cpu::detect()).unwrap();
        let error = encode(&mut encoder, chunk(&[1.0; 32], Q8_0)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
