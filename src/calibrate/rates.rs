//! How fast the hardware does the work that a [`Cost`] counts.

use std::collections::HashMap;
use std::time::Instant;

use super::cost::{Cost, Encoder};
use crate::backend::chunk::Search;
use crate::backend::gptq::{PANEL, ROW_STEP};
use crate::backend::gpu::Gpu;
use crate::backend::synthetic;
use crate::error::Result;
use crate::method::{Trial, gptq};
use crate::runtime::{Multiplier, product_speed};

/// Rough rates for one core, which are assumed for a job too short to be worth measuring.
const USUAL_MULTIPLY_ADDS_PER_SECOND: f64 = 5e10;
const USUAL_WEIGHTS_PER_SECOND: f64 = 5e7;

pub struct Rates {
    multiply_adds_per_second: f64,
    weights_per_second: HashMap<Encoder, f64>,
}

impl Rates {
    pub fn usual() -> Self {
        Self {
            multiply_adds_per_second: USUAL_MULTIPLY_ADDS_PER_SECOND,
            weights_per_second: HashMap::new(),
        }
    }

    /// Times the encoders of this `cost` on rayon's current threads, and the matrix product on the
    /// `gpu` or else on those threads. This takes a fraction of a second.
    pub fn measure(cost: &Cost, gpu: Option<&Gpu>) -> Result<Self> {
        let encoders = cost.weights.keys();
        Ok(Self {
            multiply_adds_per_second: product_speed(gpu)?,
            weights_per_second: encoders.map(|&encoder| (encoder, speed_of(encoder))).collect(),
        })
    }

    pub fn seconds(&self, cost: &Cost) -> f64 {
        let mut seconds = cost.multiply_adds / self.multiply_adds_per_second;
        for (encoder, weights) in &cost.weights {
            seconds +=
                weights / self.weights_per_second.get(encoder).unwrap_or(&USUAL_WEIGHTS_PER_SECOND);
        }
        seconds
    }
}

/// Measures an encoder's weights per second. All threads encode at once, since two threads on one
/// core slow each other down.
fn speed_of(Encoder { to, search, is_weighted }: Encoder) -> f64 {
    let weights = synthetic::weights(0, ROW_STEP * PANEL);
    let importance = synthetic::importance(0, PANEL);
    let mut factors = None;
    if search == Search::Gptq {
        let mut hessian = vec![0.0; PANEL * PANEL];
        for (column, &mean_square) in importance.iter().enumerate() {
            hessian[column * (PANEL + 1)] = mean_square;
        }
        let mut hessian = gptq::Hessian { sums: hessian.into(), tokens: PANEL };
        factors = gptq::factor(&mut hessian, &Multiplier::HOST).ok().flatten();
    }
    let trial = Trial {
        importance: is_weighted.then_some(&importance[..]),
        prefers_high_effort: search.is_high_effort(),
        gptq: factors.as_ref(),
        ..Trial::new(&weights, PANEL)
    };
    let speed_of_thread = || {
        let started = Instant::now();
        // The result is ignored, since synthetic weights fit every format.
        let _ = trial.encode(to);
        weights.len() as f64 / started.elapsed().as_secs_f64().max(1e-9)
    };
    // Take the faster of two runs, since the first also builds an IQ format's lattice tables.
    rayon::broadcast(|_| speed_of_thread().max(speed_of_thread())).into_iter().sum()
}
