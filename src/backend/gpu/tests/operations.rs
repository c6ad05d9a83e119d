//! The shaders that run a model. Whole models are compared with transformers in `tests/checkpoint`.

use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Gpu, Product, Stored, Stream};
use crate::backend::synthetic;
use crate::backend::testing::{adapter, encode_on};
use crate::format::Format;

#[test]
fn every_format_decodes_as_on_the_cpu() {
    let Some(adapter) = adapter() else { return };
    let (stream, cpu) = (Stream::new(&Gpu::open(&adapter).unwrap()).unwrap(), Cpu::detect());
    let mut weights = synthetic::weights(0, 3 * 768);
    // These make subnormal scales.
    weights[..256].iter_mut().for_each(|it| *it /= 100.0);
    for format in Format::GGUF_TARGETS {
        let chunk = Chunk::new(bytemuck::cast_slice(&weights), Format::F32, format, 768);
        let (bytes, mut expected) = (encode_on(cpu, chunk).unwrap(), weights.clone());
        cpu.decode(format, &bytes, &mut expected).unwrap();
        let found =
            Stored::new(&stream, format, weights.len(), &bytes).decode().download().unwrap();
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-8;
        assert!(found.iter().zip(&expected).all(is_close), "{format}");
    }
}

#[test]
fn a_sum_may_be_longer_than_lavapipe_loops() {
    let Some(adapter) = adapter() else { return };
    let (stream, depth) = (Stream::new(&Gpu::open(&adapter).unwrap()).unwrap(), 70_001);
    let (sum, ones) = (stream.zeros(1), stream.upload(&vec![1f32; depth]));
    sum.view(0, 1).add_product(ones.view(0, depth), ones.view(0, depth), Product::new(1, 1, depth));
    assert_eq!(sum.download().unwrap(), [depth as f32]);
}

#[test]
fn a_lost_device_gives_no_values() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    let stream = Stream::new(&gpu).unwrap();
    gpu.lose();
    let error = stream.upload(&[1f32]).clone().download().unwrap_err();
    assert!(error.to_string().contains("failed"), "{error}");
}
