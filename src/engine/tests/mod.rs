//! However the work is cut up and whoever does it, the file holds what one call would encode.

mod gpus;
mod views;

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

use super::devices::Gpus;
use super::workers::Crew;
use super::{Destination, Encoding, RowScales, RunReport, Task, Work, encode_into_memory};
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::backend::testing::{awkward_importance, awkward_weights, encode_on};
use crate::error::{Error, Result};
use crate::format::Format::*;
use crate::format::{Format, Order};
use crate::io::{Keeping, OutputFile, Source, Span};
use crate::progress::{Meter, OnProgress, Stage};
use crate::tensor::Matrix;

const EARLIER: &[u8] = b"an earlier output";

#[derive(Clone, Debug)]
struct TaskCase {
    rows: usize,
    blocks: usize,
    from: Format,
    to: Format,
    weighted: bool,
}

struct EngineJob {
    folder: TempDir,
    work: Work,
    keeping: Keeping,
    /// How many tasks are filled at a time.
    round_len: usize,
    expected: Vec<u8>,
}

impl EngineJob {
    fn new(matrices: &[TaskCase]) -> Self {
        let folder = TempDir::new().unwrap();
        let mut tasks = Vec::new();
        let mut expected = b"header".to_vec();
        for (seed, &TaskCase { rows, blocks, from, to, weighted }) in (0..).zip(matrices) {
            let columns = blocks * to.geometry().block_len;
            let bytes = from.to_bytes(&awkward_weights(seed, rows * columns));
            let path = folder.path().join(seed.to_string());
            // An odd offset, since nothing promises that a tensor is aligned.
            fs::write(&path, [&[0], &bytes[..]].concat()).unwrap();
            let source = Arc::new(Source::open(&path).unwrap());
            let span = Span { range: 1..source.len(), source };
            let matrix = Matrix::stored(span, from, rows, columns);
            let destination = Destination { file: 0, offset: expected.len() as u64 };
            let importance = weighted.then(|| Arc::from(awkward_importance(seed, columns)));
            let chunk = Chunk {
                importance: importance.as_deref(),
                ..Chunk::new(&bytes, from, to, columns)
            };
            expected.extend(encode_on(Cpu::detect(), chunk).unwrap());
            let task =
                Task::new(seed.to_string(), matrix, Encoding::blocks(to, importance, destination));
            tasks.push(task);
        }
        let path = folder.path().join("out/model");
        fs::create_dir(folder.path().join("out")).unwrap();
        fs::write(&path, EARLIER).unwrap();
        let file = OutputFile::new(path, expected.len() as u64, b"header".into());
        Self {
            keeping: Keeping::Nothing,
            folder,
            round_len: usize::MAX,
            work: Work { files: vec![file], tasks, ..Work::default() },
            expected,
        }
    }

    /// Enough searches for every slot of a GPU to come back for more.
    fn of_many_searches() -> Self {
        Self::new(&vec![
            TaskCase { rows: 20, blocks: 2, from: BF16, to: Q6_K, weighted: false };
            40
        ])
    }

    fn run(
        &self,
        threads: usize,
        piece_weights: usize,
        gpus: &Gpus,
        on_progress: OnProgress,
    ) -> Result<RunReport> {
        let cpu = Cpu::detect();
        let chunk_weights = piece_weights / 3;
        let crew = Crew { cpu, threads, piece_weights, chunk_weights, gpus };
        let staging = self.work.stage(self.keeping, None)?;
        let meter = Meter::new(on_progress, self.work.tasks.iter().map(Task::bytes_read).sum());
        let mut run = crew.start();
        let rounds = self.work.tasks.chunks(self.round_len);
        let on_piece = |bytes| meter.advance(Stage::Encoding, bytes);
        let filled = (0..rounds.len()).rev().zip(rounds).try_for_each(|(repeats, tasks)| {
            run.fill(tasks, &staging.files, &on_piece, repeats as f64)
        });
        self.work.commit(staging, filled.map(|()| run.finish()))
    }

    fn assert_output_is(&self, expected: &[u8]) {
        let files = fs::read_dir(self.folder.path().join("out")).unwrap();
        let files: Vec<PathBuf> = files.map(|entry| entry.unwrap().path()).collect();
        assert_eq!(files, [self.work.files[0].path.clone()]);
        assert!(fs::read(&files[0]).unwrap() == expected, "the output is not what it should be");
    }
}

fn matrices(targets: &'static [Format]) -> impl Strategy<Value = Vec<TaskCase>> {
    let formats = (prop::sample::select(&[F32, F16, BF16][..]), prop::sample::select(targets));
    let matrix = (0..70usize, 1..6usize, formats, any::<bool>()).prop_map(
        |(rows, blocks, (from, to), weighted)| TaskCase { rows, blocks, from, to, weighted },
    );
    prop::collection::vec(matrix, 1..5)
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

#[test]
fn bytes_depend_on_neither_threads_nor_chunk_size() {
    proptest!(seeded(48), |(matrices in matrices(&Format::GGUF_TARGETS), threads in 1..7usize, chunk_weights in 1..40_000usize)| {
        let job = EngineJob::new(&matrices);
        job.run(threads, chunk_weights, &Gpus::none(), &|_| ControlFlow::Continue(())).unwrap();
        job.assert_output_is(&job.expected);
    });
}

#[test]
fn a_cancelled_or_panicking_run_leaves_the_earlier_output() {
    let job = EngineJob::of_many_searches();
    let result = job.run(3, 1, &Gpus::none(), &|_| ControlFlow::Break(()));
    assert!(matches!(result, Err(Error::Interrupted)), "{result:?}");
    job.assert_output_is(EARLIER);

    let result = job.run(3, 1, &Gpus::none(), &|_| panic!("a bug"));
    assert!(matches!(&result, Err(Error::Internal(message)) if message == "a bug"), "{result:?}");
    job.assert_output_is(EARLIER);
}

#[test]
fn a_second_run_at_the_same_output_is_refused() {
    let job = EngineJob::of_many_searches();
    let start_another = |_| {
        let error = job.run(1, 1, &Gpus::none(), &|_| ControlFlow::Continue(())).unwrap_err();
        assert!(error.to_string().contains("another run"), "{error}");
        ControlFlow::Continue(())
    };
    job.run(1, 1 << 20, &Gpus::none(), &start_another).unwrap();
    job.assert_output_is(&job.expected);
}

/// Runs a resumable job, and cancels it after this many pieces.
fn run_for(job: &EngineJob, pieces: usize, piece_weights: usize) -> Result<RunReport> {
    let done = std::sync::atomic::AtomicUsize::new(1);
    let stop = |_| match done.fetch_add(1, std::sync::atomic::Ordering::Relaxed) < pieces {
        true => ControlFlow::Continue(()),
        false => ControlFlow::Break(()),
    };
    job.run(1, piece_weights, &Gpus::none(), &stop)
}

#[test]
fn a_resumed_run_trusts_only_what_reached_the_disk() {
    proptest!(seeded(32), |(cases in matrices(&[F16, Q8_0, Q4_K]), pieces in 1..8usize, sizes: [u16; 2], damage: [prop::sample::Index; 2])| {
            let mut job = EngineJob::new(&cases);
            job.keeping = Keeping::Asked;
            if run_for(&job, pieces, sizes[0].into()).is_err() {
                // As after a power cut: the end of the data never arrived, nor that of the journal.
                let [partial, journal] = [".model.partial", ".model.resume"].map(|it| job.folder.path().join("out").join(it));
    let mut data = fs::read(&partial).unwrap();
    let records = fs::read(&journal).unwrap();
                let lost = damage[0].index(data.len());
                data[lost..].fill(0);
                fs::write(partial, data).unwrap();
                fs::write(journal, &records[..records.len() - damage[1].index(40)]).unwrap();
            }
            run_for(&job, usize::MAX, sizes[1].into()).unwrap();
            prop_assert!(fs::read(&job.work.files[0].path).unwrap() == job.expected);
        });
}

#[test]
fn a_resumed_run_keeps_every_piece_that_was_written() {
    let mut job = EngineJob::of_many_searches();
    job.keeping = Keeping::Asked;
    run_for(&job, 30, 1 << 20).unwrap_err();
    let outcome = run_for(&job, usize::MAX, 1 << 20).unwrap();
    assert_eq!(outcome.resumed_bytes as usize, b"header".len() + 30 * Q6_K.bytes_for(20 * 512));
}

#[test]
fn scales_from_an_interrupted_measuring_pass_are_not_kept() {
    let to = Int8 { low: -127, high: 127, signed: true };
    let [whole, resumed] = [false, true].map(|is_interrupted| {
        let mut job = EngineJob::new(&[TaskCase {
            rows: 64,
            blocks: 2,
            from: F32,
            to: Q8_0,
            weighted: false,
        }]);
        // The codes take less room than the blocks of Q8_0, and the scales fit after them.
        let encoding = &mut job.work.tasks[0].encodings[0];
        let destination = encoding.planes[0].1.after(64 * 64);
        (encoding.to, encoding.row_scales) =
            (to, RowScales::Measured { shared: false, destination });
        job.keeping = Keeping::Asked;
        if is_interrupted {
            run_for(&job, 0, 1).unwrap_err();
        }
        run_for(&job, usize::MAX, 1).unwrap();
        fs::read(&job.work.files[0].path).unwrap()
    });
    assert!(resumed == whole);
}

#[test]
fn memory_gets_the_bytes_that_a_file_gets() {
    proptest!(seeded(16), |(matrices in matrices(&Format::GGUF_TARGETS))| {
        let job = EngineJob::new(&matrices[..1]);
        let [encoded] = encode_into_memory(job.work.tasks[0].clone()).unwrap();
        let after_header = |bytes: &[u8]| bytes.get(b"header".len()..).unwrap_or_default().to_vec();
        prop_assert!(after_header(&encoded) == after_header(&job.expected));
    });
}
