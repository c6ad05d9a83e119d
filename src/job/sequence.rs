//! The loop of [`Effort::Best`]: each group of modules is fitted to what the quantized model gives it,
//! and then becomes part of that model.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::slice;

use super::layers::{Loop, pool};
use crate::backend::cpu::Cpu;
use crate::backend::gptq::ROW_STEP;
use crate::backend::gpu::Gpu;
use crate::engine::{Destination, Encoding, Memory, Sink, Task};
use crate::error::Result;
use crate::export::Step;
use crate::format::{Format, Plane};
use crate::io::{Source, Span};
use crate::method::{FEW_TOKENS, Fit, Statistics, Subject, overflow, statistics_of};
use crate::model::{Half, Module, Modules, Role, Transformer};
use crate::progress::Stage;
use crate::recipe::Effort;
use crate::runtime::{Tandem, Text};
use crate::tensor::Matrix;

/// How many weights are in memory as floats while they are encoded.
const SLAB_WEIGHTS: usize = 1 << 24;

/// What this loop holds beside the Hessians: two copies of a slab, and the student's blocks for a
/// layer or for the head. No format has more than 9 bits a weight.
pub fn sequence_bytes(model: &Transformer) -> u64 {
    let of_layer = |layer: &Modules| layer.iter().map(|module| module.weights.weights()).sum();
    let head = model.head().weights.weights();
    let most_weights = model.layers.iter().map(of_layer).fold(head, usize::max);
    (2 * size_of::<f32>() * most_weights.min(SLAB_WEIGHTS) + most_weights * 9 / 8) as u64
}

/// The tasks of one layer of one output.
#[derive(Default)]
struct Waiting {
    /// Those that GPTQ can serve, by the name of their weight.
    for_gptq: BTreeMap<String, Task>,
    others: Vec<(String, Task)>,
    /// The experts that have too few tokens to be fitted.
    pooled: BTreeSet<usize>,
}

impl Loop<'_, '_> {
    /// Each output has a student of its own.
    pub fn in_sequence(&mut self, text: &Text, gpu: Option<&Gpu>) -> Result<()> {
        let layers = self.schedule.by_layer(&text.model)?;
        let outputs: BTreeSet<_> = layers.iter().copied().flatten().map(|it| it.1).collect();
        for output in outputs {
            let mut pooled = 0;
            let mut tandem = self.pool.install(|| Tandem::new(&text.model, &text.tokens, gpu))?;
            for (index, steps) in layers.iter().enumerate() {
                let steps = steps.iter().filter(|it| it.1 == output).map(|it| &it.0);
                let (mut waiting, mut statistics) =
                    (Waiting::new(steps, output)?, Statistics::new());
                let stage = Stage::Calibrating { layer: index + 1, layers: layers.len() };
                let Some(layer) = text.model.layers.get(index) else {
                    self.fit(
                        &mut tandem,
                        None,
                        slice::from_ref(text.model.head()),
                        0,
                        &mut waiting,
                        stage,
                    )?;
                    self.fill_others(waiting, &statistics, stage)?;
                    break;
                };
                for half in Half::BOTH {
                    // The heads of latent attention are too many to run the model for each.
                    for group in layer
                        .groups_in(half)
                        .filter(|it| it[0].stacked.is_none() || it[0].is_experts())
                    {
                        for member in 0..group[0].stacked.unwrap_or(1) {
                            self.fit(&mut tandem, Some(half), group, member, &mut waiting, stage)?;
                        }
                    }
                    let meter = self.meter;
                    let mut observed =
                        self.pool.install(|| tandem.advance(half, &|| meter.advance(stage, 0)))?;
                    pool(&mut observed);
                    statistics.extend(statistics_of(observed)?);
                }
                pooled += waiting.pooled.len();
                self.fill_others(waiting, &statistics, stage)?;
            }
            self.pooled = self.pooled.max(pooled);
        }
        Ok(())
    }

    fn fit(
        &mut self,
        tandem: &mut Tandem,
        half: Option<Half>,
        group: &[Module],
        member: usize,
        waiting: &mut Waiting,
        stage: Stage,
    ) -> Result<()> {
        let modules: Vec<_> = group.iter().map(|it| it.matrix(member)).collect();
        let names: BTreeSet<_> = modules.iter().map(|it| &it.name).collect();
        let tasks: Vec<_> =
            names.into_iter().filter_map(|it| waiting.for_gptq.remove_entry(it)).collect();
        if !tasks.is_empty()
            && group[0].is_experts()
            && self.pool.install(|| tandem.tokens_of_expert(member))? < FEW_TOKENS
        {
            waiting.pooled.insert(member);
            waiting.others.extend(tasks);
            return Ok(());
        }
        // A checkpoint's tensor may have its rows in another order than a module, or be several.
        let is_alike = |it: &Module| {
            tasks.iter().all(|(name, task)| *name != it.name || task.matrix == it.weights)
        };
        let is_written = tasks.iter().all(|it| is_written(self.sink, &it.1));
        let fit = if is_written && modules.iter().all(is_alike) {
            None
        } else {
            let meter = self.meter;
            let drift = self
                .pool
                .install(|| tandem.drift(half, group, member, &|| meter.advance(stage, 0)))?;
            meter.advance(Stage::Factoring, 0)?;
            let subjects: Vec<_> =
                tasks.iter().map(|(name, task)| subject(name, &task.matrix, task)).collect();
            let fit = self
                .pool
                .install(|| Fit::new(drift, &subjects, group[0].role != Role::Embedding))?;
            Some(fit.ok_or_else(|| overflow(&group[0]))?)
        };

        for (name, task) in &tasks {
            let blocks = match &fit {
                Some(fit) if !is_written => {
                    self.encode(fit, subject(name, &task.matrix, task), task)?
                }
                _ => read_back(self.sink, task)?,
            };
            write(self.sink, task, &blocks)?;
            let own = as_matrix(blocks, &task.matrix, task);
            for module in modules.iter().filter(|it| it.name == *name) {
                let weights = match &fit {
                    Some(fit) if !is_alike(module) => as_matrix(
                        self.encode(fit, subject(name, &module.weights, task), task)?,
                        &module.weights,
                        task,
                    ),
                    _ => own.clone(),
                };
                tandem.replace(module, weights);
            }
            self.meter.advance(stage, task.matrix.bytes() as u64)?;
        }
        Ok(())
    }

    /// The blocks of a matrix, as `task` would encode it.
    fn encode(
        &mut self,
        fit: &Fit,
        Subject { name, matrix, to }: Subject,
        task: &Task,
    ) -> Result<Vec<u8>> {
        let (memory, &Matrix { rows, columns, .. }) = (Memory::<1>::new(), matrix);
        let height = (SLAB_WEIGHTS / columns).next_multiple_of(ROW_STEP).max(ROW_STEP);
        for top in (0..rows).step_by(height) {
            let slab = matrix.slice(top..rows.min(top + height));
            let target = slab.with_values(
                &self.pool.install(|| Result::Ok(fit.target(slab.read_all(name)?, top)))?,
            );
            // The engine would give a small matrix to one thread.
            let step =
                slab.rows.div_ceil(self.pool.current_num_threads()).next_multiple_of(ROW_STEP);
            let part = |first: usize| {
                let place =
                    Destination::default().after((top + first) * to.bytes_for(padded(columns, to)));
                let encoding =
                    Encoding { gptq: Some(fit.gptq.clone()), ..Encoding::blocks(to, None, place) };
                Task::new(
                    task.name.clone(),
                    target.slice(first..slab.rows.min(first + step)),
                    encoding,
                )
            };
            self.fill(
                &Vec::from_iter((0..slab.rows).step_by(step).map(part)),
                &memory,
                slab.bytes() as u64,
            )?;
        }
        let [mut blocks] = memory.into_buffers();
        if !fit.order.is_sorted() {
            self.pool.install(|| Cpu::restore_order(to, &fit.order, &mut blocks));
        }
        Ok(blocks)
    }

    /// What is left gets the high-effort search, with the source's mean squares.
    fn fill_others(
        &mut self,
        waiting: Waiting,
        statistics: &Statistics,
        stage: Stage,
    ) -> Result<()> {
        let weigh = |(name, mut task): (String, Task)| {
            task.encodings[0].importance = statistics.get(&name).map(|it| it.mean_squares.clone());
            task
        };
        let mut tasks: Vec<_> =
            waiting.others.into_iter().chain(waiting.for_gptq).map(weigh).collect();
        Effort::Best.apply_to(&mut tasks);
        let bytes = tasks.iter().map(|it| it.matrix.bytes() as u64).sum();
        self.fill(&tasks, self.sink, bytes)?;
        self.meter.advance(stage, bytes)
    }
}

impl Waiting {
    /// The steps make their tasks with empty statistics, which leaves them for this loop to complete.
    fn new<'a>(steps: impl Iterator<Item = &'a Step>, files_before: usize) -> Result<Self> {
        let mut waiting = Self::default();
        for step in steps {
            let tasks = (step.tasks)(
                &step.reads.iter().map(|it| (it.0.clone(), Default::default())).collect(),
            )?;
            let is_alone = tasks.len() == 1;
            for mut task in tasks {
                task.shift_files(files_before);
                // A member of a stack is a step of its own, and its task has the name of the stack.
                let read = step.reads.iter().find(|it| is_alone || it.0 == task.name);
                match read.filter(|_| task.encodings[0].to.has_gptq()) {
                    Some((weight, true)) => drop(waiting.for_gptq.insert(weight.clone(), task)),
                    Some((weight, false)) => waiting.others.push((weight.clone(), task)),
                    None => waiting.others.push((String::new(), task)),
                }
            }
        }
        Ok(waiting)
    }
}

fn subject<'a>(name: &'a str, matrix: &'a Matrix, task: &Task) -> Subject<'a> {
    Subject { name, matrix, to: task.encodings[0].to }
}

fn padded(columns: usize, to: Format) -> usize {
    columns.next_multiple_of(to.geometry().block_len)
}

/// The `blocks` that `task`'s format has made of a matrix.
fn as_matrix(blocks: Vec<u8>, of: &Matrix, task: &Task) -> Matrix {
    let (to, span) = (task.encodings[0].to, Span::whole(Source::owned(of.source().path(), blocks)));
    let stored = Matrix::stored(span, to, of.rows, padded(of.columns, to));
    if stored.columns == of.columns {
        stored
    } else {
        stored.with_columns((0..of.columns).collect())
    }
}

/// Each plane of a task, with its file and its bytes there.
fn planes(
    Task { matrix, encodings, .. }: &Task,
) -> impl Iterator<Item = (Plane, usize, Range<u64>)> {
    encodings[0].planes.iter().map(|&(plane, place)| {
        let end = place.after(plane.bytes(encodings[0].to, matrix.rows, matrix.columns));
        (plane, place.file, place.offset..end.offset)
    })
}

fn is_written(sink: &dyn Sink, task: &Task) -> bool {
    planes(task).all(|(_, file, range)| sink.has(file, range))
}

fn write(sink: &dyn Sink, task: &Task, blocks: &[u8]) -> Result<()> {
    let (Encoding { to, planes, .. }, mut buffer) = (&task.encodings[0], Vec::new());
    planes.iter().try_for_each(|&(plane, place)| {
        sink.write(place, plane.extract(*to, blocks, task.matrix.columns, &mut buffer))
    })
}

fn read_back(sink: &dyn Sink, task: &Task) -> Result<Vec<u8>> {
    let (to, Matrix { rows, columns, .. }) = (task.encodings[0].to, &task.matrix);
    let mut blocks = vec![0; to.bytes_for(rows * padded(*columns, to))];
    for (plane, file, range) in planes(task) {
        plane.restore(to, &sink.read(file, range)?, *columns, &mut blocks);
    }
    Ok(blocks)
}
