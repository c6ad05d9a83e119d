//! Measures both backends on generated weights, and checks that they agree.

mod encoders;
mod model;

use serde::Serialize;

use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Gpu, adapter};
use crate::engine::{Backend, Hardware};
use crate::error::{Error, Result};
use crate::format::Format;
pub use encoders::Measurement;
pub use model::{ModelMeasurement, ModelSpeed};

const MOST_WEIGHTS: usize = 1 << 31;

/// The default number of weights in a pass. A software adapter gets fewer, since it would take
/// minutes over these.
const DEFAULT_WEIGHTS: usize = 1 << 26;
const DEFAULT_SOFTWARE_WEIGHTS: usize = 1 << 20;

/// The speed of the encoders, and of running a model, on this machine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Benchmark {
    /// The instruction set of the CPU kernels.
    pub cpu: &'static str,
    /// How many threads ran the CPU kernels.
    pub threads: usize,
    /// The GPU, if one was measured.
    pub device: Option<String>,
    /// The GPU's graphics API, and its driver's name and version.
    pub driver: Option<String>,
    /// Whether the GPU is a software adapter, whose speed says nothing about a real GPU's.
    pub software: bool,
    /// How many BF16 weights each pass encodes.
    pub weights: usize,
    /// One measurement for each format, and more for the formats that can use an imatrix or another
    /// search.
    pub results: Vec<Measurement>,
    /// The speed of running a model, as calibration does.
    pub model: ModelMeasurement,
    /// What was asked for and could not be measured.
    pub warnings: Vec<String>,
}

/// Measures the named formats, or all if none is named, and a model, each on about this many
/// `weights`. [`Backend::Auto`] measures whatever adapter there is.
pub fn bench(formats: &[String], weights: Option<usize>, hardware: &Hardware) -> Result<Benchmark> {
    let formats = formats
        .iter()
        .map(|name| Format::from_name(name, Format::targets()))
        .collect::<Result<Vec<_>>>()?;
    if weights > Some(MOST_WEIGHTS) {
        return Err(Error::Usage(format!("the benchmark takes at most {MOST_WEIGHTS} weights")));
    }
    let adapter = match (hardware.backend, hardware.device.as_deref()) {
        (Backend::Cpu, _) => None,
        (Backend::Auto, None) => adapter::choose(None).ok(),
        (_, device) => Some(adapter::choose(device)?),
    };
    let software = adapter.as_ref().is_some_and(adapter::is_software);
    let weights =
        weights.unwrap_or(if software { DEFAULT_SOFTWARE_WEIGHTS } else { DEFAULT_WEIGHTS });
    let weights = weights.max(1).next_multiple_of(encoders::BAND);
    let mut warnings = Vec::from_iter(Cpu::warning());
    if hardware.backend != Backend::Cpu {
        warnings.extend(super::missing_drivers());
    }

    let threads = hardware.thread_count();
    let gpu = adapter.as_ref().map(Gpu::open).transpose()?;
    let driver = |adapter: &wgpu::Adapter| {
        format!("{:?}, {}", adapter.get_info().backend, adapter::driver(adapter))
    };
    Ok(Benchmark {
        cpu: Cpu::detect().name(),
        threads,
        device: gpu.as_ref().map(|gpu| gpu.name().into()),
        driver: adapter.as_ref().map(driver),
        software,
        weights,
        results: encoders::measure_all(&formats, weights, threads, gpu.as_ref())?,
        model: model::measure(weights, threads, gpu.as_ref())?,
        warnings,
    })
}
