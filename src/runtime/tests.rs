//! How a model runs on a GPU: on one that is wrong, small or fast. The figures that a model gives are
//! checked against transformers in `tests/calibrate`.

use std::sync::Arc;

use super::pass::Venue;
use super::self_test::tested_runner;
use super::{Multiplier, Pass, SyntheticModel, Tokens, check_operations};
use crate::backend::cpu::Cpu;
use crate::backend::gpu::{
    Encoder, Gpu, HEADROOM_BYTES, Heap, Kernel, Operation, Stream, shader_source,
};
use crate::backend::testing::adapter;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::model::{Role, Transformer};

const MIB: u64 = 1 << 20;

const DENSE: SyntheticModel = SyntheticModel { width: 128, layers: 3, experts: 0 };

/// A device, and the stream that every pass on it will use.
fn open() -> Option<(Gpu, Arc<Stream>)> {
    let gpu = Gpu::open(&adapter()?).unwrap();
    let stream = gpu.stream().unwrap();
    Some((gpu, stream))
}

/// A pass with one sequence in each batch.
fn in_batches<'a>(gpu: &Gpu, model: &'a Transformer, tokens: &'a Tokens) -> Pass<'a> {
    let device = tested_runner(gpu).unwrap();
    device.reserve(model, tokens, 1).unwrap();
    Pass::on(
        Venue {
            device: Some(device.into()),
            batch_len: tokens.sequence_len,
            multiplier: Multiplier::HOST,
        },
        model,
        tokens,
        None,
    )
    .unwrap()
}

/// The lower triangle of each Hessian of the next layer, and each Σ x².
fn observe(pass: &mut Pass) -> Result<Vec<f32>> {
    let mut sums = Vec::new();
    for observation in pass.observe_next(&|_| true, &|_| Ok(()))?.into_values() {
        let rows = observation.hessian.chunks(observation.squares.len());
        sums.extend(rows.enumerate().flat_map(|(index, row)| &row[..=index]));
        sums.extend(observation.squares.iter().map(|&sum| sum as f32));
    }
    Ok(sums)
}

fn observe_all(mut pass: Pass) -> Result<Vec<f32>> {
    let layers = (0..=pass.operations.model.layers.len()).map(|_| observe(&mut pass));
    Ok(layers.collect::<Result<Vec<_>>>()?.concat())
}

fn assert_is_the_cpus(found: &[f32], model: &Transformer, tokens: &Tokens) {
    let expected = observe_all(Pass::new(model, tokens, None).unwrap()).unwrap();
    assert_eq!(found.len(), expected.len());
    let error: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    let size: f32 = expected.iter().map(|value| value * value).sum();
    assert!(error < 1e-6 * size, "{error} of {size}");
}

fn weight_bytes(model: &Transformer) -> u64 {
    let modules = model.layers.iter().flat_map(|layer| layer.iter());
    modules.map(|module| module.weights.bytes() as u64).sum()
}

#[test]
fn an_operation_that_is_off_by_a_hundredth_fails_the_self_test() {
    let Some(adapter) = adapter() else { return };
    let names = [
        (Operation::Decode(Format::BF16), "BF16 decoder"),
        (Operation::Product, "matrix product"),
        (Operation::Map, "activation function"),
        (Operation::Combine, "elementwise arithmetic"),
        (Operation::Shuffle, "gather"),
        (Operation::Standardize, "norm"),
        (Operation::Softmax, "softmax"),
        (Operation::Rotate, "RoPE"),
        (Operation::Convolve, "convolution"),
        (Operation::DeltaRule, "delta rule"),
        (Operation::SelectiveScan, "selective scan"),
        (Operation::Summarize, "sum of squares"),
        (Operation::FakeQuant, "rounding of activations"),
        (Operation::Copy, "copy"),
    ];
    for (operation, name) in names {
        let miscompiled = move |kernel: Kernel| {
            let source = shader_source(kernel);
            if kernel != Kernel::Model(operation) {
                return source;
            }
            source
                .replace("<u32>(value)", "<u32>(value * 1.01)")
                .replace("= word;", "= word + 99999u;")
        };
        let error = check_operations(&Gpu::open_with(&adapter, miscompiled).unwrap()).unwrap_err();
        assert!(error.to_string().contains(&format!("its {name} disagrees")), "{name}: {error}");
    }
}

#[test]
fn a_weight_that_is_not_finite_is_refused_as_on_the_cpu() {
    let Some((gpu, _stream)) = open() else { return };
    let tokens = SyntheticModel::tokens(1, 16);
    for (role, value) in
        [(Role::Query, f32::NAN), (Role::Router, f32::INFINITY), (Role::FfnNorm, f32::NAN)]
    {
        let model = SyntheticModel { layers: 1, experts: 4, ..DENSE }.build_with(|own, weights| {
            if own == role {
                weights[weights.len() - 1] = value;
            }
        });
        let [on_cpu, on_gpu] = [None, Some(&gpu)]
            .map(|gpu| observe_all(Pass::new(&model, &tokens, gpu).unwrap()).unwrap_err());
        assert_eq!(on_gpu.tensor(), Some(&*role.gguf_name(Some(0))));
        assert_eq!(on_gpu.to_string(), on_cpu.to_string());
    }
}

#[test]
fn a_dropped_dispatch_is_an_error_wherever_it_is() {
    let model = SyntheticModel { layers: 1, experts: 4, ..DENSE }.build();
    let tokens = SyntheticModel::tokens(1, 32);
    let run = |gpu: &Gpu| observe_all(Pass::new(&model, &tokens, Some(gpu))?);
    let Some((gpu, stream)) = open() else { return };
    assert_is_the_cpus(&run(&gpu).unwrap(), &model, &tokens);
    let last = stream.counts().dispatches;

    let Some((gpu, stream)) = open() else { return };
    check_operations(&gpu).unwrap();
    let after_self_test = stream.counts().dispatches + 1;
    let mut random = fastrand::Rng::with_seed(0);
    let seeded = [(); 4].map(|()| random.u32(after_self_test..last));
    for serial in [1, last].into_iter().chain(seeded) {
        let Some((gpu, stream)) = open() else { return };
        stream.drop_dispatch(serial);
        let result = run(&gpu).map(drop);
        let is_noticed = matches!(&result, Err(Error::Gpu(cause)) if cause.contains("did not run"));
        assert!(is_noticed, "dispatch {serial} of {last}: {result:?}");
    }
}

#[test]
fn after_the_first_layer_nothing_is_created_and_weights_go_up_once() {
    for experts in [0, 8] {
        let Some((gpu, stream)) = open() else { return };
        let model = SyntheticModel { experts, ..DENSE }.build();
        let tokens = SyntheticModel::tokens(4, 32);
        let mut pass = in_batches(&gpu, &model, &tokens);
        let at_start = stream.counts();
        let mut found = observe(&mut pass).unwrap();
        let buffers = gpu.buffers_created();
        let after_first = stream.counts();
        for _ in 0..DENSE.layers {
            found.extend(observe(&mut pass).unwrap());
        }
        let at_end = stream.counts();
        assert_is_the_cpus(&found, &model, &tokens);

        assert_eq!(gpu.buffers_created(), buffers);
        // Weights, activations and results each have a few buffers, whatever the model's depth.
        assert!(at_end.bind_groups <= after_first.bind_groups + 2, "{after_first:?} {at_end:?}");
        let dispatches = at_end.dispatches - at_start.dispatches;
        assert!(dispatches > 30 * (at_end.passes - at_start.passes), "{at_start:?} {at_end:?}");
        let uploaded = at_end.uploaded_bytes - at_start.uploaded_bytes;
        assert!(10 * uploaded < 11 * weight_bytes(&model), "{uploaded}");
    }
}

#[test]
fn a_layer_of_128_experts_waits_no_more_often_than_one_of_8() {
    let Some((gpu, stream)) = open() else { return };
    let tokens = SyntheticModel::tokens(2, 128);
    let round_trips = [8, 128].map(|experts| {
        let model = SyntheticModel { width: 64, layers: 1, experts }.build();
        let mut pass = in_batches(&gpu, &model, &tokens);
        let before = stream.counts().round_trips;
        let observed = pass.observe_next(&|_| false, &|_| Ok(())).unwrap();
        let down = observed.values().rev().take(experts);
        let reached = down.filter(|observation| observation.squares[0] > 0.0).count();
        assert!(2 * reached > experts, "{reached} of {experts}");
        stream.counts().round_trips - before
    });
    // The router's logits for each batch, and then the summaries.
    assert_eq!(round_trips, [3, 3]);
}

#[test]
fn no_dispatch_grows_with_the_context() {
    const MOST_WORK: u64 = 1 << 25;
    let model = SyntheticModel { layers: 1, ..DENSE }.build();
    let heaviest =
        [(256, u64::MAX), (1024, u64::MAX), (1024, MOST_WORK)].map(|(context, limit)| {
            let (gpu, stream) = open()?;
            stream.limit_work(limit);
            let tokens = SyntheticModel::tokens(1, context);
            let found = observe_all(Pass::new(&model, &tokens, Some(&gpu)).unwrap()).unwrap();
            assert_is_the_cpus(&found, &model, &tokens);
            Some(stream.counts().most_work)
        });
    let [Some(short), Some(long), Some(limited)] = heaviest else { return };
    assert!(long >= 4 * short && long > 4 * MOST_WORK && limited <= MOST_WORK, "{heaviest:?}");
}

#[test]
fn a_device_that_holds_less_than_a_layer_gives_the_same_result() {
    let Some((gpu, stream)) = open() else { return };
    let model = SyntheticModel { width: 256, layers: 2, experts: 0 }.build();
    let tokens = SyntheticModel::tokens(3, 64);
    // A layer's weights and Hessians have 5 MiB, and its largest array has 2.25.
    gpu.limit(Heap::Device, gpu.bytes_in(Heap::Device) + HEADROOM_BYTES as u64 + 4 * MIB);
    assert_eq!(stream.reserve(4 * MIB, 1 << 20), 4 * MIB);
    let device = Arc::new(tested_runner(&gpu).unwrap());
    let before = stream.counts();
    let found = observe_all(
        Pass::on(
            Venue { device: Some(device), batch_len: 64, multiplier: Multiplier::HOST },
            &model,
            &tokens,
            None,
        )
        .unwrap(),
    )
    .unwrap();
    assert_is_the_cpus(&found, &model, &tokens);
    let uploaded = stream.counts().uploaded_bytes - before.uploaded_bytes;
    assert!(uploaded > 3 * weight_bytes(&model), "it had room after all: {uploaded}");
}

/// The slabs are only reserved here, which takes none of the host's memory.
#[test]
fn a_small_card_gets_smaller_batches_and_keeps_room_for_an_encoder() {
    let model = SyntheticModel { width: 1024, layers: 1, experts: 0 }.build();
    // In two passes, the states of these take 2 GiB.
    let tokens = SyntheticModel::tokens(512, 512);
    let batch_len = |card: u64| {
        let (gpu, _stream) = open()?;
        gpu.limit(Heap::Device, card);
        let device = tested_runner(&gpu).unwrap();
        let batch_len = device.reserve(&model, &tokens, 2);
        assert!(batch_len.is_err() || gpu.bytes_in(Heap::Device) > card - 260 * MIB);
        Encoder::new(&gpu, Cpu::detect()).unwrap();
        Some(batch_len)
    };
    let Some(of_2_gib) = batch_len(2048 * MIB) else { return };
    assert_eq!(of_2_gib.unwrap(), 2048);
    assert_eq!(batch_len(550 * MIB).unwrap().unwrap(), 1024);
    let error = batch_len(350 * MIB).unwrap().unwrap_err();
    assert!(error.to_string().contains("no room for one chunk"), "{error}");
}

#[test]
fn an_integrated_gpu_keeps_to_the_memory_that_the_host_can_spare() {
    let Some(adapter) = adapter() else { return };
    let gpu = Gpu::open(&adapter).unwrap();
    gpu.limit_host_memory(400 * MIB);
    let capacity = gpu.stream().unwrap().reserve(512 * MIB, 1 << 20);
    let is_card = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
    assert!(capacity > 0 && (capacity < 400 * MIB) != is_card, "{capacity}");
}
