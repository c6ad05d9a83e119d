//! GPUs alone and beside the CPU. Any adapter plays the hardware GPU, opened once for each card.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use wgpu::{AdapterInfo, Backend, DeviceType};

use super::*;
use crate::backend::gpu::Gpu;
use crate::backend::testing::adapter;
use crate::engine::devices::{Duty, ManagedGpu, UnopenedGpu, first_faster};
use crate::engine::queue::PieceQueue;
use crate::engine::tiles::TileReader;
use crate::io::Span;
use crate::method::gptq;
use crate::progress::Progress;
use crate::runtime::{Pass, SyntheticModel, product_speed};

fn open(duty: Duty, adapter: &wgpu::Adapter, count: usize) -> Gpus {
    let device = |_| ManagedGpu::of(Cpu::detect(), Gpu::open(adapter).unwrap()).unwrap();
    Gpus::given(duty, (0..count).map(device).collect())
}

fn card(backend: Backend, open: impl FnOnce() -> Result<Gpu> + Send + 'static) -> UnopenedGpu {
    UnopenedGpu { info: AdapterInfo::new(DeviceType::DiscreteGpu, backend), open: Box::new(open) }
}

fn working(adapter: &wgpu::Adapter) -> UnopenedGpu {
    let adapter = adapter.clone();
    card(Backend::Vulkan, move || Gpu::open(&adapter))
}

/// Opening it would leave a warning.
fn unwanted(device_type: DeviceType, backend: Backend) -> UnopenedGpu {
    let open = || Err(Error::Gpu("the wrong adapter was opened".into()));
    UnopenedGpu { info: AdapterInfo::new(device_type, backend), open: Box::new(open) }
}

fn go_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn is_gpu_worker() -> bool {
    thread::current().name() == Some("gpu")
}

/// Holds a worker back, which settles who gets the other pieces. The limit only prevents a hang.
fn wait_until(condition: impl Fn() -> bool) -> ControlFlow<()> {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(300), "a worker waited in vain");
        thread::sleep(Duration::from_millis(5));
    }
    ControlFlow::Continue(())
}

/// Holds every worker after its first piece, until GPU workers have done this many.
fn until_gpus_have_done(
    pieces: usize,
    and: impl Fn() -> bool + Sync,
) -> impl Fn(Progress) -> ControlFlow<()> + Sync {
    let done = AtomicUsize::new(0);
    move |_| {
        done.fetch_add(is_gpu_worker().into(), Relaxed);
        wait_until(|| done.load(Relaxed) >= pieces && and())
    }
}

fn names(adapter: &wgpu::Adapter, count: usize) -> Option<String> {
    Some(vec![adapter.get_info().name; count].join(" + "))
}

#[test]
fn bytes_do_not_depend_on_the_backend() {
    let Some(adapter) = adapter() else { return };
    let roles = [Duty::Alone, Duty::Helper].map(|duty| open(duty, &adapter, 1));
    proptest!(seeded(16), |(matrices in matrices(&[F16, Q5_0, Q6_K]), duty in 0..2usize, threads in 1..20usize)| {
        let job = EngineJob::new(&matrices);
        let outcome = job.run(threads, 1, &roles[duty], &go_on).unwrap();
        job.assert_output_is(&job.expected);
        prop_assert_eq!(outcome.redone_on_cpu, 0);
    });
}

#[test]
fn a_gpu_alone_is_fed_by_as_many_threads_as_were_asked_for() {
    let Some(adapter) = adapter() else { return };
    let job = EngineJob::of_many_searches();
    let gpus = open(Duty::Alone, &adapter, 1);
    // More than there are slots, so this also shows that a worker gives its slot back.
    let outcome = job.run(12, 1, &gpus, &until_gpus_have_done(12, || true)).unwrap();
    job.assert_output_is(&job.expected);
    assert_eq!((outcome.backend, outcome.device), ("gpu", names(&adapter, 1)));
}

#[test]
fn two_gpus_alone_share_the_work() {
    let Some(adapter) = adapter() else { return };
    let job = EngineJob::of_many_searches();
    let gpus = open(Duty::Alone, &adapter, 2);
    let outcome = job.run(1, 1, &gpus, &until_gpus_have_done(8, || true)).unwrap();
    job.assert_output_is(&job.expected);
    assert_eq!((outcome.backend, outcome.device), ("gpu", names(&adapter, 2)));
}

#[test]
fn a_lost_gpu_fails_a_job_that_asked_for_it() {
    let Some(adapter) = adapter() else { return };
    let job = EngineJob::of_many_searches();
    let gpus = open(Duty::Alone, &adapter, 1);
    let result = job.run(1, 1, &gpus, &|progress| {
        gpus.devices().unwrap()[0].gpu().unwrap().lose();
        go_on(progress)
    });
    assert!(matches!(result, Err(Error::Gpu(_))), "{result:?}");
    job.assert_output_is(EARLIER);
}

#[test]
fn the_cpu_finishes_what_a_lost_helper_leaves() {
    let Some(adapter) = adapter() else { return };
    let job = EngineJob::of_many_searches();
    let gpus = open(Duty::Helper, &adapter, 1);
    let device = &gpus.devices().unwrap()[0];
    let lose_after_a_piece = |progress| {
        if !is_gpu_worker() {
            return wait_until(|| device.failure().is_some());
        }
        device.gpu().unwrap().lose();
        go_on(progress)
    };
    let outcome = job.run(1, 1, &gpus, &lose_after_a_piece).unwrap();
    job.assert_output_is(&job.expected);
    assert_eq!(outcome.backend, "cpu+gpu");
    assert!(outcome.warnings[0].contains("the CPU did its share"), "{outcome:?}");
}

#[test]
fn a_helper_that_is_still_compiling_holds_neither_a_piece_nor_the_end_of_the_run() {
    let Some(adapter) = adapter() else { return };
    let (device, _stall) = ManagedGpu::stalled(Cpu::detect(), Gpu::open(&adapter).unwrap());
    let job = EngineJob::of_many_searches();
    let gpus = Gpus::given(Duty::Helper, vec![device]);
    // The GPU's workers get every chance to take a piece.
    let outcome = job.run(1, 1, &gpus, &|progress| {
        thread::sleep(Duration::from_millis(10));
        go_on(progress)
    });
    job.assert_output_is(&job.expected);
    assert_eq!(outcome.unwrap().backend, "cpu");
}

#[test]
fn auto_does_not_wait_for_a_driver_that_is_still_starting() {
    let is_opening = Arc::new(AtomicBool::new(false));
    let (_stall, stalled) = mpsc::channel::<()>();
    let has_begun = is_opening.clone();
    let slow = card(Backend::Vulkan, move || {
        has_begun.store(true, Relaxed);
        Err(Error::Gpu(stalled.recv().unwrap_err().to_string()))
    });
    let job = EngineJob::of_many_searches();
    let gpus = Gpus::auto(0.0, || vec![slow]);
    let outcome = job.run(1, 1, &gpus, &|_| wait_until(|| is_opening.load(Relaxed))).unwrap();
    job.assert_output_is(&job.expected);
    assert_eq!((outcome.backend, outcome.warnings), ("cpu", vec![]));
}

#[test]
fn auto_uses_both_of_two_identical_cards_and_each_once() {
    let Some(adapter) = adapter() else { return };
    let candidates = vec![
        working(&adapter),
        working(&adapter),
        unwanted(DeviceType::DiscreteGpu, Backend::Dx12),
        unwanted(DeviceType::DiscreteGpu, Backend::Dx12),
        unwanted(DeviceType::Cpu, Backend::Vulkan),
    ];
    let job = EngineJob::of_many_searches();
    let gpus = Gpus::auto(0.0, || candidates);
    // One device has four workers, so a fifth piece is the other's.
    let outcome = job.run(1, 1, &gpus, &until_gpus_have_done(5, || true)).unwrap();
    job.assert_output_is(&job.expected);
    assert_eq!((outcome.backend, outcome.device), ("cpu+gpu", names(&adapter, 2)));
    assert_eq!(outcome.warnings, [""; 0]);
}

#[test]
fn auto_goes_on_with_the_card_that_works() {
    let Some(adapter) = adapter() else { return };
    let same = adapter.clone();
    let candidates = vec![
        card(Backend::Vulkan, || Err(Error::Gpu("it does not open".into()))),
        card(Backend::Vulkan, || panic!("a driver's bug")),
        card(Backend::Vulkan, move || Gpu::open(&same).inspect(|gpu| gpu.lose())),
        working(&adapter),
    ];
    let job = EngineJob::of_many_searches();
    let gpus = Gpus::auto(0.0, || candidates);
    let three_have_failed =
        || gpus.devices().is_some_and(|all| all[..3].iter().all(|it| it.failure().is_some()));
    let outcome = job.run(1, 1, &gpus, &until_gpus_have_done(1, three_have_failed)).unwrap();
    job.assert_output_is(&job.expected);
    assert_eq!((outcome.backend, outcome.device), ("cpu+gpu", names(&adapter, 1)));
    assert_eq!(outcome.warnings.len(), 3);
    for (warning, cause) in outcome.warnings.iter().zip(["does not open", "driver's bug", "failed"])
    {
        assert!(warning.contains(cause) && warning.ends_with("the CPU did its share"), "{warning}");
    }
}

#[test]
fn auto_without_hardware_is_the_cpu() {
    for candidates in [vec![], vec![unwanted(DeviceType::Cpu, Backend::Vulkan)]] {
        let job = EngineJob::of_many_searches();
        let gpus = Gpus::auto(0.0, || candidates);
        let outcome = job.run(1, 1, &gpus, &|_| wait_until(|| gpus.devices().is_some())).unwrap();
        job.assert_output_is(&job.expected);
        assert!(gpus.devices().unwrap().is_empty());
        assert_eq!((outcome.backend, outcome.device, outcome.warnings), ("cpu", None, vec![]));
    }
}

#[test]
fn auto_loads_no_driver_for_a_short_job_or_for_plain_rounding() {
    let rounding =
        vec![TaskCase { rows: 20, blocks: 2, from: BF16, to: Q8_0, weighted: false }; 40];
    for (job, start_seconds) in
        [(EngineJob::of_many_searches(), 1e6), (EngineJob::new(&rounding), 0.0)]
    {
        let (sender, looked) = mpsc::channel();
        let gpus = Gpus::auto(start_seconds, move || {
            sender.send(()).unwrap();
            Vec::new()
        });
        let slowly = |progress| {
            thread::sleep(Duration::from_millis(2));
            go_on(progress)
        };
        job.run(1, 1, &gpus, &slowly).unwrap();
        drop(gpus);
        assert!(looked.recv().is_err());
    }
}

#[test]
fn auto_opens_a_gpu_once_for_all_layers_of_a_calibrated_run() {
    let Some(adapter) = adapter() else { return };
    let mut job = EngineJob::new(&vec![
        TaskCase {
            rows: 20,
            blocks: 2,
            from: BF16,
            to: Q4_0,
            weighted: false
        };
        18
    ]);
    let hessian = (0..64 * 64usize).map(|at| 0.9f32.powi((at / 64).abs_diff(at % 64) as i32));
    let mut hessian = gptq::Hessian { sums: Vec::from_iter(hessian).into(), tokens: 4096 };
    let gptq =
        Arc::new(gptq::factor(&mut hessian, &crate::runtime::Multiplier::HOST).unwrap().unwrap());
    job.work.tasks.iter_mut().for_each(|task| task.encodings[0].gptq = Some(gptq.clone()));
    job.round_len = 6;
    job.run(1, 1, &Gpus::none(), &go_on).unwrap();
    let on_cpu = fs::read(&job.work.files[0].path).unwrap();
    assert!(on_cpu != job.expected, "GPTQ changed nothing");

    // A candidate can be opened only once, so any GPU in a later layer is the first layer's.
    let candidate = working(&adapter);
    let gpus = Gpus::auto(0.0, || vec![candidate]);
    let outcome = job.run(1, 1, &gpus, &until_gpus_have_done(1, || true)).unwrap();
    job.assert_output_is(&on_cpu);
    assert_eq!((outcome.backend, outcome.device), ("cpu+gpu", names(&adapter, 1)));
    assert_eq!(outcome.warnings, [""; 0]);
}

/// A software driver shares the CPU's cores, and its product is many times slower.
#[test]
fn auto_keeps_a_model_from_a_software_driver_that_passes_for_a_card() {
    let Some(adapter) = adapter().filter(crate::backend::gpu::adapter::is_software) else { return };
    let candidate = working(&adapter);
    let gpus = Gpus::auto(0.0, || vec![candidate]);
    let open = gpus.open_for_model(Cpu::detect(), 1.0).unwrap();
    assert_eq!(open.len(), 1);
    assert!(gpus.choose_for_model(&open, 2, product_speed).unwrap().is_none());
    assert_eq!(gpus.warnings(), [""; 0]);
}

#[test]
fn auto_gives_a_model_to_the_first_card_that_works_and_beats_the_cpu() {
    let Some(adapter) = adapter() else { return };
    let gpus = open(Duty::Auto { start_seconds: 0.0 }, &adapter, 4);
    let open = gpus.open_for_model(Cpu::detect(), 1.0).unwrap();
    let index_of = |gpu: &Gpu| open.iter().position(|it| std::ptr::eq(it.gpu().unwrap(), gpu));
    open[1].gpu().unwrap().lose();
    let speed = |gpu: Option<&Gpu>| match gpu.and_then(index_of) {
        None => Ok(5.0),
        Some(0) => Ok(4.0),
        Some(1) => product_speed(gpu),
        Some(_) => Ok(6.0),
    };
    let chosen = first_faster(&open, speed).unwrap();
    assert_eq!(chosen.and_then(ManagedGpu::gpu).and_then(index_of), Some(2));
    assert_eq!(gpus.warnings().len(), 1);
}

#[test]
fn a_dropped_dispatch_gives_the_cpus_result_or_an_error() {
    let Some(adapter) = adapter() else { return };
    let model = SyntheticModel { width: 64, layers: 1, experts: 0 }.build();
    let tokens = SyntheticModel::tokens(1, 32);
    let squares = |gpu: Option<&Gpu>| {
        let mut pass = Pass::new(&model, &tokens, gpu)?;
        if let Some(gpu) = gpu {
            let stream = gpu.stream()?;
            stream
                .drop_dispatch(stream.counts().dispatches + fastrand::Rng::with_seed(0).u32(1..30));
        }
        let observed = pass.observe_next(&|_| false, &|_| Ok(()))?;
        Ok(Vec::from_iter(observed.into_values().map(|observation| observation.squares)))
    };
    let attempt = |duty| {
        let gpus = open(duty, &adapter, 1);
        (gpus.attempt(gpus.devices().unwrap().first(), squares), gpus.warnings())
    };
    let (found, warnings) = attempt(Duty::Auto { start_seconds: 0.0 });
    assert_eq!(found.unwrap(), squares(None).unwrap());
    assert!(warnings[0].contains("a dispatch did not run"), "{warnings:?}");
    assert!(matches!(attempt(Duty::Alone), (Err(Error::Gpu(_)), _)));
}

#[test]
fn a_kernel_gets_transposed_and_padded_weights_in_their_own_format() {
    let cpu = Cpu::detect();
    let rows = 70;
    let columns = 75;
    for (from, order) in [F16, BF16, F32]
        .into_iter()
        .flat_map(|from| [Order::RowMajor, Order::ColumnMajor].map(|order| (from, order)))
    {
        let stored = from.to_bytes(&awkward_weights(1, rows * columns));
        let span = Span::owned(stored.clone());
        let matrix = match order {
            Order::RowMajor => Matrix::stored(span, from, rows, columns),
            Order::ColumnMajor => Matrix::stored(span, from, columns, rows).transposed(),
        };
        let encoding = Encoding::blocks(Q8_0, None, Destination::default());
        let tasks = [Task::new("weight".into(), matrix, encoding)];
        let piece = PieceQueue::new(&tasks, |_| true).take(|_, _| Some(1 << 20)).unwrap();
        let mut chunks = Vec::new();
        let keep = |_: &_, chunk: Chunk| {
            chunks.push((chunk.from, chunk.bytes.to_vec()));
            Ok(())
        };
        TileReader::new(cpu).for_each(&piece, 1 << 20, keep).unwrap();

        let value = |row: usize, column: usize| {
            let at =
                if order == Order::RowMajor { row * columns + column } else { column * rows + row };
            &stored[from.bytes_for(at)..from.bytes_for(at + 1)]
        };
        let padded = (0..rows * 96).flat_map(|at| value(at / 96, (at % 96).min(columns - 1)));
        let expected: Vec<u8> = padded.copied().collect();
        assert!(chunks == [(from, expected)], "{from} {order:?}");
    }
}
