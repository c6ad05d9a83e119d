//! The shaders that run a model. Whole models are compared with transformers in `tests/calibrate`.

use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::backend::formula::Binary;
use crate::backend::gpu::{Array, Gpu, Heap, Product, StoredRows};
use crate::backend::synthetic;
use crate::backend::testing::{adapter, encode_on};
use crate::format::Format;

#[test]
fn every_format_decodes_as_on_the_cpu() {
    let Some(adapter) = adapter() else { return };
    let (stream, cpu) = (Gpu::open(&adapter).unwrap().stream().unwrap(), Cpu::detect());
    let weights = synthetic::weights(1, 5 * 768);
    for format in Format::GGUF_TARGETS {
        let chunk = Chunk::new(bytemuck::cast_slice(&weights), Format::F32, format, 768);
        let (bytes, mut expected) = (encode_on(cpu, chunk).unwrap(), weights.clone());
        cpu.decode(format, &bytes, &mut expected).unwrap();
        let found = StoredRows::new(&stream, format, weights.len(), &bytes)
            .unwrap()
            .decode()
            .download()
            .unwrap();
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-8;
        assert!(found.iter().zip(&expected).all(is_close), "{format}");
    }
}

#[test]
fn a_sum_may_be_longer_than_lavapipe_loops() {
    let Some(adapter) = adapter() else { return };
    let (stream, depth) = (Gpu::open(&adapter).unwrap().stream().unwrap(), 70_001);
    let (sum, ones) = (stream.zeros(1), stream.upload(&vec![1f32; depth]));
    sum.view(0, 1).add_product(ones.view(0, depth), ones.view(0, depth), Product::new(1, 1, depth));
    assert_eq!(sum.download().unwrap(), [depth as f32]);
}

#[test]
fn an_array_may_be_longer_than_a_transfer_and_than_a_dispatch() {
    let Some(adapter) = adapter() else { return };
    let stream = Gpu::open(&adapter).unwrap().stream().unwrap();
    // Every pattern of bits has to arrive, also those of NaNs and subnormals.
    let words: Vec<_> = (0..17_000_000u32).map(|index| index.wrapping_mul(0x9e37_79b9)).collect();
    let [long, short] = [&words[..], &words[..3]].map(|words| stream.upload(words));
    let found = stream.download(&[&short, &long.clone(), &stream.zeros(2), &short]).unwrap();
    let found: Vec<&[u32]> = found.iter().map(|values| bytemuck::cast_slice(values)).collect();
    assert!(found == [&words[..3], &words, &[0, 0], &words[..3]]);
}

/// Adds seeded pairs of arrays, of which ever more exist, while the host does the same.
#[test]
fn when_an_allocation_fails_late_arrays_take_turns_and_keep_their_values() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    let stream = gpu.stream().unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    let mut arrays: Vec<(Array, Vec<f32>)> = Vec::new();
    for step in 0..60 {
        if step == 10 {
            gpu.limit(Heap::Device, gpu.bytes_in(Heap::Device));
        }
        let values = synthetic::weights(step, random.usize(50_000..130_000));
        arrays.push((stream.upload(&values), values));
        let [to, from] = [(); 2].map(|()| random.usize(..arrays.len()));
        let Ok([(y, sums), (x, terms)]) = arrays.get_disjoint_mut([to, from]) else { continue };
        y.combine(Binary::Add, 1, x, 1);
        sums.iter_mut().zip(terms.iter().cycle()).for_each(|(sum, term)| *sum += term);
    }
    assert!(stream.counts().downloaded_bytes > 10 << 20, "nothing had to leave the device");
    for (array, expected) in arrays {
        assert!(array.download().unwrap() == expected);
    }
}

#[test]
fn a_lost_device_gives_no_values() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    let stream = gpu.stream().unwrap();
    gpu.lose();
    let error = stream.upload(&[1f32]).clone().download().unwrap_err();
    assert!(error.to_string().contains("failed"), "{error}");
}
