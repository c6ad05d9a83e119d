//! What travels to a GPU. The figures that a model gives are checked in `tests/checkpoint`.

use std::path::Path;

use super::device::Device;
use super::memory::{layer_bytes, state_bytes};
use super::{Pass, Tokens, open_model};
use crate::backend::gpu::{Gpu, Stream};
use crate::backend::testing::adapter;
use crate::container::Container;
use crate::model::Transformer;

/// Four batches.
fn sample() -> (Transformer, Tokens) {
    let container = Container::open(Path::new("samples/tiny-llama-bf16.gguf")).unwrap();
    let (model, mut random) = (open_model(&container).unwrap(), fastrand::Rng::with_seed(0));
    let known = model.embedding().weights.rows as u32;
    (
        model,
        Tokens {
            ids: (0..256).map(|_| random.u32(..known)).collect(),
            sequence_len: 64,
            held_out: 0,
        },
    )
}

/// Every Hessian, one after the other.
fn hessians(device: Option<Device>, model: &Transformer, tokens: &Tokens) -> Vec<f32> {
    let mut pass = Pass::on(device.map(Into::into), model, tokens, None).unwrap();
    let layers =
        (0..=model.layers.len()).map(|_| pass.observe_next(&|_| true, &|_| Ok(())).unwrap());
    let found = layers.flatten().flat_map(|it| it.members).map(|it| it.1.hessian);
    let lower = |all: Vec<f32>| {
        let side = all.len().isqrt();
        (0..all.len()).filter(move |at| at % side <= at / side).map(move |at| all[at])
    };
    found.flat_map(lower).collect()
}

#[test]
fn weights_go_up_once_if_there_is_room_and_the_result_is_the_same_if_there_is_none() {
    let Some(adapter) = adapter() else { return };
    let (gpu, (model, tokens)) = (Gpu::open(&adapter).unwrap(), sample());
    let (expected, states) =
        (hessians(None, &model, &tokens), state_bytes(&model, tokens.ids.len()));
    let uploaded = |lacking: u64| {
        let stream = Stream::new(&gpu).unwrap();
        let mut device =
            Device::with_memory(stream.clone(), &model, &tokens, 1, |it| it - lacking).unwrap();
        (device.batch_len, device.resident_batches) = (64, 4 * device.resident_batches);
        let before = stream.uploaded_bytes();
        let found = hessians(Some(device), &model, &tokens);
        let squares = |term: fn(f32, f32) -> f32| {
            found.iter().zip(&expected).map(|(&a, &b)| term(a, b).powi(2)).sum::<f32>()
        };
        assert!(squares(|a, b| a - b) < 1e-6 * squares(|_, b| b));
        stream.uploaded_bytes() - before
    };
    let layers = model.layers.iter().flat_map(|it| it.iter());
    let weights: u64 = layers.map(|it| it.weights.bytes() as u64).sum();
    let with_room = uploaded(0) - states;
    assert!(with_room >= weights && 10 * with_room < 11 * weights, "{with_room} for {weights}");
    assert!(uploaded(layer_bytes(&model) + state_bytes(&model, tokens.batch_len())) > 4 * weights);

    let refused = Device::with_memory(Stream::new(&gpu).unwrap(), &model, &tokens, 1, |_| 1 << 20);
    assert!(refused.is_err_and(|it| it.to_string().contains("no room")));
}
