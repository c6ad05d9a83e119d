//! The part of a plan that waits for calibration, and the order in which it is done.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::{Effort, Options, some_of};
use crate::container::Container;
use crate::engine::{Demand, Later, Run, Stage, Task, Work, cores};
use crate::error::{Error, Result};
use crate::io::hash_of;
use crate::method::gptq::hessian_bytes;
use crate::method::{Calibration, Known, Recorded, Statistics, statistics_of};
use crate::runtime::{Pass, Text};

type MakeTasks = dyn Fn(&Statistics) -> Result<Vec<Task>> + Send + Sync;

/// Makes the tasks for a few tensors of one block.
pub struct Step {
    /// One of the tensors, which says what block that is.
    pub name: String,
    /// The weights whose statistics it reads, and whether it needs their moments.
    pub reads: Vec<(String, bool)>,
    /// How much of the source it stands for.
    pub bytes: u64,
    /// What its tasks hold in memory, besides the statistics.
    pub memory: u64,
    /// A hash of all that the tasks depend on, besides the statistics.
    pub fingerprint: u64,
    pub tasks: Box<MakeTasks>,
}

pub struct Schedule {
    calibration: Option<Calibration>,
    effort: Effort,
    /// By block, each with the number of files that come before its own.
    steps: BTreeMap<String, Vec<(Step, usize)>>,
}

impl Schedule {
    pub fn new(model: &Container, options: &Options) -> Result<Self> {
        // A GGUF plan reads its imatrix itself.
        let imatrix =
            options.imatrix.as_ref().filter(|_| matches!(model, Container::Checkpoint(_)));
        let usage = |problem: &str| Err(Error::Usage(problem.into()));
        let calibration = match (&options.calibration, &options.stats, imatrix) {
            (None, ..) if options.tokenizer.is_some() || options.chunks.is_some() => {
                return usage("--tokenizer and --chunks apply only with --calibration");
            }
            _ if options.chunks == Some(0) => return usage("--chunks is at least 1"),
            (None, None, None) => None,
            (Some(text), None, None) => {
                let text = Text::open(model, text, options.tokenizer.as_deref(), options.chunks)?;
                Some(Calibration::Text(text.into()))
            }
            (None, Some(stats), None) => Some(Calibration::Recorded(Recorded::open_stats(stats)?)),
            (None, None, Some(imatrix)) => {
                Some(Calibration::Recorded(Recorded::open_imatrix(imatrix)?))
            }
            (Some(_), Some(_), _) => return usage("--calibration and --stats cannot be combined"),
            _ => {
                return usage(
                    "for a checkpoint, --imatrix cannot be combined with --calibration or --stats",
                );
            }
        };
        Ok(Self { calibration, effort: options.effort, steps: BTreeMap::new() })
    }

    pub fn calibration(&self) -> Option<&Calibration> {
        self.calibration.as_ref()
    }

    pub fn add(&mut self, steps: Vec<Step>, files_before: usize) {
        for step in steps {
            self.steps.entry(block_of(&step.name).into()).or_default().push((step, files_before));
        }
    }

    /// Hands the steps to the engine, if there are any.
    pub fn attach_to(self, work: &mut Work, types: &str) -> Result<()> {
        let is_unused = self.all_steps().all(|step| step.reads.is_empty());
        if is_unused
            && matches!(&self.calibration, Some(Calibration::Recorded(it)) if it.is_imatrix())
        {
            return Err(Error::Usage(
                "of a checkpoint's types, only those with AWQ take an --imatrix".into(),
            ));
        } else if is_unused && self.calibration.is_some() {
            return Err(Error::Usage(format!(
                "{types} has no use for calibration; `requant types` shows which types do"
            )));
        }
        if let Some(Calibration::Recorded(recorded)) = &self.calibration {
            work.sources.push(recorded.source.clone());
        }
        work.later = (!self.steps.is_empty()).then(|| Box::new(self) as _);
        Ok(())
    }

    fn all_steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.values().flatten().map(|(step, _)| step)
    }

    /// Takes the bytes of `steps` off `bytes_left`, which counts those of all steps still to do.
    fn fill(
        &self,
        run: &mut Run,
        steps: &[(Step, usize)],
        statistics: &Statistics,
        pool: &rayon::ThreadPool,
        bytes_left: &mut u64,
    ) -> Result<()> {
        let mut batch = Work::default();
        // What several outputs make of one tensor is merged, as it is for planned tasks.
        for output in steps.chunk_by(|a, b| a.1 == b.1) {
            let mut tasks = Vec::new();
            for (step, _) in output {
                tasks.extend(pool.install(|| (step.tasks)(statistics))?);
            }
            tasks.iter_mut().for_each(|task| task.shift_files(output[0].1));
            self.effort.apply_to(&mut tasks);
            batch.absorb(Work { tasks, ..Work::default() });
        }
        let bytes: u64 = steps.iter().map(|(step, _)| step.bytes).sum();
        *bytes_left -= bytes;
        run.fill(&batch.tasks, *bytes_left as f64 / bytes.max(1) as f64)
    }

    fn run_over(&self, text: &Text, run: &mut Run, pool: &rayon::ThreadPool) -> Result<()> {
        let reads = self.all_steps().flat_map(|step| &step.reads);
        let with_hessian: HashSet<_> = reads.filter(|it| it.1).map(|it| it.0.as_str()).collect();
        let firsts = text
            .model
            .layers
            .iter()
            .map(|block| &block.attention_output)
            .chain([text.model.head()]);
        let stages: Vec<_> = firsts
            .map(|layer| self.steps.get(block_of(&layer.name)).map_or(&[][..], Vec::as_slice))
            .collect();
        let count = stages.iter().rposition(|steps| !steps.is_empty()).map_or(0, |last| last + 1);

        if stages.iter().map(|steps| steps.len()).sum::<usize>() != self.all_steps().count() {
            return Err(Error::Internal(
                "a calibrated tensor is in none of the model's blocks".into(),
            ));
        }
        let gpu = run.only_gpu();
        let (mut pass, mut reported) = (pool.install(|| Pass::new(text, gpu, count))?, 0);
        let mut bytes_left = self.bytes();
        for (index, steps) in stages[..count].iter().enumerate() {
            let end = self.bytes() * (index + 1) as u64 / count as u64;
            let (meter, stage_bytes) = (&run.meter, end - std::mem::replace(&mut reported, end));
            let calibrating = Stage::Calibrating { block: index + 1, blocks: count };
            let has_hessians = steps.iter().flat_map(|(step, _)| &step.reads).any(|it| it.1);
            meter.advance(calibrating, 0)?;
            let on_batch = |tokens: Range<usize>| {
                let [before, after] = [tokens.start, tokens.end]
                    .map(|it| stage_bytes * it as u64 / text.tokens.ids.len() as u64);
                let is_factoring = has_hessians && tokens.end == text.tokens.ids.len();
                meter.advance(
                    if is_factoring { Stage::Factoring } else { calibrating },
                    after - before,
                )
            };
            let statistics = pool.install(|| {
                statistics_of(pass.next(&|name| with_hessian.contains(name), &on_batch)?)
            })?;
            self.fill(run, steps, &statistics, pool, &mut bytes_left)?;
        }
        Ok(())
    }

    /// All the Hessians of a block are summed together, and stay until it is encoded.
    fn demand_of_block(&self, steps: &[(Step, usize)], threads: usize) -> Demand {
        let with_hessian = steps.iter().flat_map(|(step, _)| &step.reads).filter(|it| it.1);
        let hessians: BTreeMap<_, _> = with_hessian
            .filter_map(|(weight, _)| self.calibration.as_ref()?.hessian_of(weight))
            .collect();
        let sizes = hessians.values().map(|&columns| hessian_bytes(columns, threads));
        let bytes =
            sizes.chain(steps.iter().map(|(step, _)| step.memory)).fold(0, u64::saturating_add);
        match hessians.into_iter().max_by_key(|&(_, columns)| columns) {
            Some((widest, _)) => Demand {
                bytes,
                tensor: Some(widest.into()),
                remedy: "leave that tensor as it is with --tensor-type NAME=keep, or use an --imatrix from `requant calibrate`, which needs no Hessians",
            },
            None => Demand { bytes, tensor: None, remedy: "write fewer types at once" },
        }
    }

    fn read_for(&self, steps: &[(Step, usize)]) -> Result<Statistics> {
        let Some(Calibration::Recorded(recorded)) = &self.calibration else {
            return Ok(Statistics::new());
        };
        let mut wanted = BTreeMap::<_, bool>::new();
        for (name, needs_hessian) in steps.iter().flat_map(|(step, _)| &step.reads) {
            *wanted.entry(name).or_default() |= needs_hessian;
        }
        wanted
            .into_iter()
            .map(|(name, hessian)| Ok((name.clone(), Arc::new(recorded.read(name, hessian)?))))
            .collect()
    }
}

impl Later for Schedule {
    fn bytes(&self) -> u64 {
        self.all_steps().map(|step| step.bytes).sum()
    }

    fn fingerprint(&self) -> u64 {
        let steps: Vec<_> = self.all_steps().map(|step| step.fingerprint).collect();
        hash_of((&self.calibration, self.effort, steps))
    }

    fn demand(&self, threads: usize) -> Demand {
        let threads = threads.min(cores());
        let blocks = self.steps.values().map(|steps| self.demand_of_block(steps, threads));
        let block = blocks.max_by_key(|demand| demand.bytes).unwrap_or_default();
        let Some(Calibration::Text(text)) = &self.calibration else { return block };
        let for_text = text.hidden_bytes() + text.batch_bytes(threads);
        let bytes = block.bytes.saturating_add(for_text);
        match block.bytes > for_text {
            true => Demand { bytes, ..block },
            false => Demand { bytes, tensor: None, remedy: "pass fewer --chunks" },
        }
    }

    fn run(&self, run: &mut Run) -> Result<()> {
        // Idle threads of a pool spin, so more of them than cores take time from the rest.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(run.threads().min(cores())).build();
        let pool = pool.map_err(Error::no_thread)?;
        if let Some(Calibration::Text(text)) = &self.calibration {
            return self.run_over(text, run, &pool);
        }
        let mut bytes_left = self.bytes();
        self.steps.values().try_for_each(|steps| {
            if steps.iter().flat_map(|(step, _)| &step.reads).any(|it| it.1) {
                run.meter.advance(Stage::Factoring, 0)?;
            }
            let statistics = pool.install(|| self.read_for(steps))?;
            self.fill(run, steps, &statistics, &pool, &mut bytes_left)?;
            run.meter.advance(Stage::Encoding, steps.iter().map(|(step, _)| step.bytes).sum())
        })
    }
}

/// A name as far as its first number, which is the same for all the tensors of a block.
pub fn block_of(name: &str) -> &str {
    let mut ends = name.match_indices('.').map(|(dot, _)| &name[..dot]);
    ends.find(|start| start.rsplit('.').next().is_some_and(|last| last.parse::<usize>().is_ok()))
        .unwrap_or(name)
}

/// For the weights that get error feedback, each with its number of columns.
pub fn warning_if_scarce(weights: &[(String, usize, Known)]) -> Option<String> {
    let scarce: Vec<_> =
        weights.iter().filter(|(_, columns, known)| known.tokens < *columns).collect();
    let (_, widest, known) = scarce.iter().max_by_key(|it| it.1)?;
    let names: Vec<_> = scarce.iter().map(|it| it.0.clone()).collect();
    Some(format!(
        "{} tokens are few for {}, which have up to {widest} inputs; their feedback is damped, and more text would gain more",
        known.tokens,
        some_of(&names)
    ))
}
