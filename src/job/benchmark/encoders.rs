//! Times each encoder on each backend, from memory to memory, and compares their bytes.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::backend::chunk::{BadWeight, Chunk, Search};
use crate::backend::cpu::{Cpu, LANES};
use crate::backend::gptq::ROW_STEP;
use crate::backend::gpu::{Encoder, GPTQ_ROWS, Gpu, Kernel, SLOTS, SideInputs};
use crate::backend::synthetic;
use crate::error::{Error, Result};
use crate::format::Format;

const COLUMNS: usize = 2048;

/// The number of weights in a timed pass is a multiple of this.
pub const BAND: usize = LANES * COLUMNS;

/// Passes are repeated for this long, and the fastest counts.
const PATIENCE: Duration = Duration::from_millis(250);

/// The speed of one encoder.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Measurement {
    /// The format.
    #[serde(rename = "type")]
    pub type_name: String,
    /// Whether the encoder was given an imatrix.
    pub imatrix: bool,
    /// `reference`, `fast`, `wide` for the high-effort search, or `feedback` for GPTQ. GPTQ is
    /// timed on rows of 2,048 weights, with the matmuls that propagate its errors.
    pub search: &'static str,
    /// The CPU's speed, on all threads together.
    pub cpu_weights_per_second: f64,
    /// The GPU's speed, including the transfers to and from the device.
    pub gpu_weights_per_second: Option<f64>,
    /// Whether the two backends wrote the same bytes.
    pub bytes_agree: Option<bool>,
    /// Blocks that the GPU left to the CPU in one pass.
    pub redone_on_cpu: usize,
}

/// Measures every encoder of these formats, or of all formats if the list is empty.
pub fn measure_all(
    formats: &[Format],
    weights: usize,
    threads: usize,
    gpu: Option<&Gpu>,
) -> Result<Vec<Measurement>> {
    let cpu = Cpu::detect();
    let mut slots = Vec::new();
    if let Some(gpu) = gpu {
        slots.push(Encoder::new(gpu, cpu)?);
        slots.extend((1..SLOTS).map_while(|_| Encoder::another(gpu, cpu)));
    }
    let source = Format::BF16.to_bytes(&synthetic::weights(1, weights));
    let side_inputs = SideInputs::new(weights / COLUMNS, COLUMNS);
    let is_named = |kernel: &Kernel| matches!(kernel, Kernel::Encode { format, .. } if formats.contains(format));
    Kernel::all()
        .filter(|kernel| formats.is_empty() || is_named(kernel))
        .filter_map(|kernel| side_inputs.chunk(kernel, &source, Format::BF16))
        .map(|chunk| measure(chunk, &mut vec![cpu; threads], &mut slots))
        .collect()
}

fn measure(chunk: Chunk, threads: &mut [Cpu], slots: &mut [Encoder]) -> Result<Measurement> {
    let on_cpu = time(chunk, threads)?;
    let on_gpu = (!slots.is_empty()).then(|| time(chunk, slots)).transpose()?;
    Ok(Measurement {
        type_name: chunk.to.to_string(),
        imatrix: chunk.importance.is_some(),
        search: match chunk.search {
            Search::Fast => "fast",
            Search::Reference => "reference",
            Search::High => "wide",
            Search::Gptq => "feedback",
        },
        cpu_weights_per_second: on_cpu.weights_per_second,
        gpu_weights_per_second: on_gpu.as_ref().map(|timed| timed.weights_per_second),
        bytes_agree: on_gpu.as_ref().map(|timed| timed.encoded == on_cpu.encoded),
        redone_on_cpu: on_gpu.map_or(0, |timed| timed.redone),
    })
}

trait Worker: Send {
    fn batch_rows(&self, chunk: &Chunk) -> usize;
    fn run(&mut self, chunk: Chunk, output: &mut [u8]) -> Result<Result<usize, BadWeight>>;
}

impl Worker for Cpu {
    fn batch_rows(&self, chunk: &Chunk) -> usize {
        if chunk.gptq.is_some() { ROW_STEP } else { LANES }
    }

    fn run(&mut self, chunk: Chunk, output: &mut [u8]) -> Result<Result<usize, BadWeight>> {
        Ok(self.encode(chunk, output).map(|()| 0))
    }
}

impl Worker for Encoder {
    fn batch_rows(&self, chunk: &Chunk) -> usize {
        let planned = self.batch_weights(&[Kernel::for_chunk(chunk)], chunk.columns);
        if chunk.gptq.is_some() { GPTQ_ROWS } else { planned / chunk.columns }
    }

    fn run(&mut self, chunk: Chunk, output: &mut [u8]) -> Result<Result<usize, BadWeight>> {
        self.encode(chunk, output)
    }
}

struct TimedEncoder {
    encoded: Vec<u8>,
    weights_per_second: f64,
    redone: usize,
}

fn time(chunk: Chunk, workers: &mut [impl Worker]) -> Result<TimedEncoder> {
    let mut encoded = vec![0; chunk.encoded_bytes()];
    // The first pass is not timed, since it compiles the shader and faults in the pages of the
    // output.
    let redone = pass(chunk, workers, &mut encoded)?;
    let started = Instant::now();
    let mut fastest = Duration::MAX;
    while started.elapsed() < PATIENCE {
        let pass_started = Instant::now();
        pass(chunk, workers, &mut encoded)?;
        fastest = fastest.min(pass_started.elapsed());
    }
    let weights_per_second = (chunk.rows() * COLUMNS) as f64 / fastest.as_secs_f64();
    Ok(TimedEncoder { encoded, weights_per_second, redone })
}

/// Encodes the chunk on all the workers, and returns how many blocks the GPU left to the CPU.
fn pass(chunk: Chunk, workers: &mut [impl Worker], encoded: &mut [u8]) -> Result<usize> {
    let rest = Mutex::new((0, encoded));
    let take = |rows: usize| {
        let (next_row, encoded) = &mut *rest.lock().ok()?;
        let batch = chunk.slice(*next_row..chunk.rows().min(*next_row + rows));
        *next_row += batch.rows();
        (batch.rows() > 0).then_some(batch).zip(encoded.split_off_mut(..batch.encoded_bytes()))
    };
    let work = |worker: &mut dyn Worker| {
        let mut redone = 0;
        while let Some((batch, output)) = take(worker.batch_rows(&chunk)) {
            redone +=
                worker.run(batch, output)?.map_err(|error| Error::Internal(error.to_string()))?;
        }
        Ok(redone)
    };
    thread::scope(|scope| {
        let threads = workers.iter_mut();
        let threads =
            threads.map(|worker| thread::Builder::new().spawn_scoped(scope, || work(worker)));
        threads
            .collect::<Result<Vec<_>, _>>()
            .map_err(Error::no_thread)?
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .sum()
    })
}
