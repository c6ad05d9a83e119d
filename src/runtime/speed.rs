//! How fast a backend multiplies activations by weights, which is most of running a model.

use std::time::{Duration, Instant};

use super::rows::{Rows, multiply};
use super::self_test::tested_runner;
use super::tokens::BATCH_TOKENS;
use crate::backend::buffer::Reuse;
use crate::backend::gpu::Gpu;
use crate::backend::synthetic;
use crate::error::Result;
use crate::format::Format;
use crate::io::Span;
use crate::tensor::Matrix;

/// The rows of the timed weight. With a full batch, that gives 512 workgroups on a GPU and 1,024
/// tasks for the CPU's threads.
const ROWS: usize = 4096;
const COLUMNS: usize = 512;

/// The work doubles until it takes this long, so that timing a slow backend takes little longer
/// than timing a fast one.
const LONG_ENOUGH: Duration = Duration::from_millis(60);

/// Measures multiply-adds per second, on the GPU or else on rayon's current threads. A GPU first
/// has to pass its self-test.
pub fn product_speed(gpu: Option<&Gpu>) -> Result<f64> {
    let _reuse = Reuse::begin();
    let device = gpu.map(tested_runner).transpose()?;
    let row = Format::BF16.to_bytes(&synthetic::weights(0, COLUMNS));
    let weights = Matrix::stored(Span::owned(row.repeat(ROWS)), Format::BF16, ROWS, COLUMNS);
    if let Some(device) = &device {
        device.start_layer();
    }
    let time = |tokens: usize, batches: usize| -> Result<Duration> {
        let x = Rows::new(synthetic::weights(1, COLUMNS).repeat(tokens), COLUMNS);
        let x = x.on(device.as_ref().map(|device| &device.stream));
        let started = Instant::now();
        for _ in 0..batches {
            match &device {
                Some(device) => device.multiply(&x, "", &weights)?,
                None => multiply(&x, "", &weights)?,
            };
        }
        if let Some(device) = &device {
            device.stream.download(&[])?;
        }
        Ok(started.elapsed())
    };

    let mut tokens = 128;
    // This first run is a warm-up, which uploads the weights and faults in the memory.
    time(tokens, 1)?;
    let mut fastest: f64 = 0.0;
    loop {
        let took = time(tokens.min(BATCH_TOKENS), tokens.div_ceil(BATCH_TOKENS))?;
        fastest = fastest.max((tokens * ROWS * COLUMNS) as f64 / took.as_secs_f64());
        if took > LONG_ENOUGH {
            return Ok(fastest);
        }
        tokens *= 2;
    }
}
