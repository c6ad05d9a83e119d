//! Times the calibration of a generated model on each backend, and compares their Hessians.

use std::time::Instant;

use serde::Serialize;

use crate::backend::gpu::Gpu;
use crate::engine::thread_pool;
use crate::error::Result;
use crate::model::Transformer;
use crate::runtime::{Pass, SyntheticModel, Tokens, product_speed};

/// Two Hessians agree if the RMS of their difference is at most this fraction of the Hessian's own
/// RMS.
const TOLERANCE: f64 = 2e-3;

/// The speed of running a Llama with generated weights, and of summing its Hessians.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelMeasurement {
    /// The number of weights in the model's layers.
    pub weights: usize,
    /// How many tokens went through the model's layers.
    pub tokens: usize,
    /// The CPU's speed, on all threads together.
    pub cpu: ModelSpeed,
    /// The GPU's speed, including the transfers to and from the device. It is measured only after
    /// each operation has passed the self-test.
    pub gpu: Option<ModelSpeed>,
    /// Whether the Hessians of the two backends differ by at most 0.2%.
    pub hessians_agree: Option<bool>,
}

/// The speed of one backend.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelSpeed {
    /// How many tokens go through all the layers in a second.
    pub tokens_per_second: f64,
    /// The speed of the matrix product alone. [`Backend::Auto`](crate::Backend::Auto) chooses by
    /// this.
    pub multiply_adds_per_second: f64,
}

struct TimedModel {
    speed: ModelSpeed,
    hessians: Vec<Vec<f32>>,
}

/// Times a generated model that has at most about this many `weights`.
pub fn measure(weights: usize, threads: usize, gpu: Option<&Gpu>) -> Result<ModelMeasurement> {
    const LAYERS: usize = 2;
    // A layer has 13 · width² weights.
    let width = ((weights / (13 * LAYERS)).isqrt() / 128 * 128).clamp(128, 2048);
    let model = SyntheticModel { width, layers: LAYERS, experts: 0 }.build();
    let tokens = SyntheticModel::tokens(width.div_ceil(256), width.min(512));

    let pool = thread_pool(threads)?;
    let on_cpu = pool.install(|| time(&model, &tokens, None))?;
    let on_gpu = gpu.map(|gpu| pool.install(|| time(&model, &tokens, Some(gpu)))).transpose()?;
    let agrees =
        |found: &TimedModel| on_cpu.hessians.iter().zip(&found.hessians).all(|(a, b)| agree(a, b));
    let modules = model.layers.iter().flat_map(|layer| layer.iter());
    Ok(ModelMeasurement {
        weights: modules.map(|module| module.weights.weights()).sum(),
        tokens: tokens.ids.len(),
        cpu: on_cpu.speed,
        gpu: on_gpu.as_ref().map(|timed| timed.speed),
        hessians_agree: on_gpu.as_ref().map(agrees),
    })
}

fn time(model: &Transformer, tokens: &Tokens, gpu: Option<&Gpu>) -> Result<TimedModel> {
    // This also compiles the shaders.
    let multiply_adds_per_second = product_speed(gpu)?;
    let mut pass = Pass::new(model, tokens, gpu)?;
    let mut hessians = Vec::new();
    let started = Instant::now();
    for _ in &model.layers {
        let observed = pass.observe_next(&|_| true, &|_| Ok(()))?;
        hessians.extend(observed.into_values().map(|observation| observation.hessian.to_vec()));
    }
    let tokens_per_second = tokens.ids.len() as f64 / started.elapsed().as_secs_f64();
    Ok(TimedModel { speed: ModelSpeed { tokens_per_second, multiply_adds_per_second }, hessians })
}

/// Whether two Hessians agree in their lower triangles, which is the only part that is computed.
fn agree(expected: &[f32], found: &[f32]) -> bool {
    let side = expected.len().isqrt();
    let mut squared_error = 0.0;
    let mut squared_size = 0.0;
    for at in (0..side).flat_map(|row| row * side..=row * side + row) {
        squared_error += f64::from(expected[at] - found[at]).powi(2);
        squared_size += f64::from(expected[at]).powi(2);
    }
    squared_error <= TOLERANCE.powi(2) * squared_size
}

#[cfg(test)]
mod tests {
    use super::agree;

    #[test]
    fn only_the_lower_triangle_counts_and_nan_never_agrees() {
        let hessian = [4.0, 0.0, 1.0, 3.0];
        assert!(agree(&hessian, &[4.001, 99.0, 1.0, 3.0]));
        assert!(!agree(&hessian, &[4.0, 0.0, 1.1, 3.0]));
        assert!(!agree(&hessian, &[4.0, 0.0, 1.0, f32::NAN]));
    }
}
