//! Estimates the time that a run has left from the time that its pieces have taken. No table of
//! costs is involved, so the estimate follows the format, the search, the imatrix and the machine.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::backend::gpu::Kernel;
use crate::error::lock;

/// The measured speed of one worker. Tasks with the same kernels cost the same per weight.
#[derive(Default)]
pub struct Pace(Mutex<HashMap<Vec<Kernel>, Timing>>);

#[derive(Clone, Copy, Default)]
struct Timing {
    weights: f64,
    seconds: f64,
}

impl Pace {
    pub fn record(&self, kernels: &[Kernel], weights: usize, seconds: f64) {
        let mut all = lock(&self.0);
        let measured = all.entry(kernels.into()).or_default();
        measured.weights += weights as f64;
        measured.seconds += seconds;
    }

    /// None until these kernels have run.
    pub fn seconds_for(&self, kernels: &[Kernel], weights: usize) -> Option<f64> {
        lock(&self.0).get(kernels).map(|timing| timing.seconds / timing.weights * weights as f64)
    }

    /// Kernels that have not run yet are taken to cost the mean of those that have.
    fn seconds_per_weight(&self, kernels: &[Kernel]) -> f64 {
        self.seconds_for(kernels, 1).unwrap_or_else(|| {
            let all = lock(&self.0);
            let weights: f64 = all.values().map(|timing| timing.weights).sum();
            all.values().map(|timing| timing.seconds).sum::<f64>() / weights.max(1.0)
        })
    }
}

/// The weights of a queue that nobody has taken, and how long the CPU threads would need for them.
pub struct Forecast<'a> {
    cpu: &'a Pace,
    threads: usize,
    /// How many more times this much work will follow, in the model's later layers.
    repeats: f64,
    /// In the order of their first tasks.
    groups: Mutex<Vec<KernelGroup>>,
}

/// All the tasks that have the same kernels.
struct KernelGroup {
    kernels: Vec<Kernel>,
    weights: usize,
    left: usize,
}

impl<'a> Forecast<'a> {
    /// `tasks` gives the kernels and the number of weights of each.
    pub fn new(
        cpu: &'a Pace,
        threads: usize,
        repeats: f64,
        tasks: impl IntoIterator<Item = (Vec<Kernel>, usize)>,
    ) -> Self {
        let mut groups = Vec::<KernelGroup>::new();
        for (kernels, weights) in tasks {
            match groups.iter_mut().find(|group| group.kernels == kernels) {
                Some(group) => {
                    group.weights += weights;
                    group.left += weights;
                }
                None => groups.push(KernelGroup { kernels, weights, left: weights }),
            }
        }
        Self { cpu, threads, repeats, groups: Mutex::new(groups) }
    }

    pub fn note_taken(&self, kernels: &[Kernel], weights: usize) {
        if let Some(group) = lock(&self.groups).iter_mut().find(|group| group.kernels == kernels) {
            group.left -= weights;
        }
    }

    /// The kernels that the rest of the run will need, earliest first.
    pub fn kernels(&self) -> Vec<Kernel> {
        let groups = lock(&self.groups);
        let needed = groups.iter().filter(|group| group.left > 0 || self.repeats > 0.0);
        needed.flat_map(|group| group.kernels.iter().copied()).collect()
    }

    /// The CPU's time until the end of the run, or 0 while nothing has been measured.
    pub fn seconds_left(&self) -> f64 {
        self.seconds_with(self.repeats)
    }

    /// Whether the GPU's time for this piece exceeds both the CPU's time to empty the queue, and
    /// one CPU thread's time for a piece of `cpu_weights`.
    pub fn would_delay(
        &self,
        gpu: &Pace,
        kernels: &[Kernel],
        weights: usize,
        cpu_weights: usize,
    ) -> bool {
        let on_gpu = gpu.seconds_for(kernels, weights);
        let on_cpu = self.cpu.seconds_for(kernels, weights.min(cpu_weights));
        on_gpu.zip(on_cpu).is_some_and(|(gpu, cpu)| gpu > cpu.max(self.seconds_with(0.0)))
    }

    /// Σ (left + repeats · weights) · seconds per weight / threads, over the groups.
    fn seconds_with(&self, repeats: f64) -> f64 {
        let seconds = |group: &KernelGroup| {
            (group.left as f64 + repeats * group.weights as f64)
                * self.cpu.seconds_per_weight(&group.kernels)
        };
        lock(&self.groups).iter().map(seconds).sum::<f64>() / self.threads as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::chunk::Chunk;
    use crate::format::Format::{self, *};

    fn kernels(to: Format) -> Vec<Kernel> {
        vec![Kernel::for_chunk(&Chunk::new(&[], BF16, to, 256))]
    }

    #[test]
    fn each_format_counts_at_its_own_pace_once_that_is_known() {
        let cpu = Pace::default();
        let [cheap, dear] = [Q6_K, IQ2_XS].map(kernels);
        let tasks = [(cheap.clone(), 64), (dear.clone(), 96), (dear.clone(), 32)];
        let forecast = Forecast::new(&cpu, 4, 0.0, tasks);
        assert_eq!(forecast.seconds_left(), 0.0);

        forecast.note_taken(&cheap, 32);
        cpu.record(&cheap, 32, 8.0);
        assert_eq!(forecast.seconds_left(), (32.0 + 128.0) * 0.25 / 4.0);

        forecast.note_taken(&dear, 16);
        cpu.record(&dear, 16, 32.0);
        assert_eq!(forecast.seconds_left(), (32.0 * 0.25 + 112.0 * 2.0) / 4.0);

        forecast.note_taken(&cheap, 32);
        assert_eq!(forecast.kernels(), dear);
    }

    #[test]
    fn later_layers_count_even_when_this_one_is_taken() {
        let cpu = Pace::default();
        let kernels = kernels(Q4_K);
        let forecast = Forecast::new(&cpu, 2, 11.0, [(kernels.clone(), 64)]);
        forecast.note_taken(&kernels, 64);
        cpu.record(&kernels, 64, 1.0);
        assert_eq!(forecast.seconds_left(), 5.5);
        assert_eq!(forecast.kernels(), kernels);
    }

    #[test]
    fn a_slow_gpu_stops_before_the_end_and_a_fast_one_does_not() {
        let [cpu, slow, fast, unknown] = Default::default();
        let kernels = kernels(Q4_K);
        for (pace, seconds) in [(&cpu, 1.0), (&slow, 4.0), (&fast, 0.125)] {
            Pace::record(pace, &kernels, 8, seconds);
        }
        // Later layers do not count here, since each waits for the one before it.
        let forecast = Forecast::new(&cpu, 8, 100.0, [(kernels.clone(), 2048)]);
        let delays =
            || [&slow, &fast, &unknown].map(|it| forecast.would_delay(it, &kernels, 32, 8));
        assert_eq!(delays(), [false, false, false]);
        forecast.note_taken(&kernels, 2032);
        assert_eq!(delays(), [true, false, false]);
    }
}
