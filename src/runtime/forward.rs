//! Runs a model over all the tokens one layer at a time, and observes what its modules take in.

use std::ops::Range;

use faer::MatRef;
use rayon::prelude::*;

use super::Text;
use super::attention::{Angles, attend};
use super::observer::Observer;
use super::product::Multiplier;
use crate::backend::gpu::Gpu;
use crate::error::terms::CHUNKS;
use crate::error::{Error, Result};
use crate::model::{Activation, Module, Modules, Norm, Role, Transformer};

/// Enough tokens to keep many threads busy, and few enough that their activations stay small.
pub const BATCH_SEQUENCES: usize = 4;

/// Told which tokens have just passed the layer. An error stops the pass.
type OnBatch<'a> = &'a (dyn Fn(Range<usize>) -> Result<()> + Sync);

pub struct Pass<'a> {
    operations: Operations<'a>,
    /// What enters the next layer, with a row for each token.
    hidden: Vec<f32>,
    /// The layers that are still to run, where the head counts as one more.
    stages: Range<usize>,
}

struct Operations<'a> {
    model: &'a Transformer,
    multiplier: Multiplier<'a>,
    sequence_len: usize,
    angles: Option<Angles>,
}

/// The activations of a batch, kept from one to the next.
#[derive(Default)]
struct Buffers {
    input: Vec<f32>,
    outputs: [Vec<f32>; 3],
}

impl<'a> Pass<'a> {
    pub fn new(
        Text { model, tokens, .. }: &'a Text,
        gpu: Option<&'a Gpu>,
        stages: usize,
    ) -> Result<Self> {
        let (multiplier, width) = (Multiplier::new(gpu)?, model.width());
        let (sequence_len, mut hidden) = (tokens.sequence_len, Vec::new());
        hidden.try_reserve_exact(tokens.ids.len() * width).map_err(|_| {
            Error::Usage(format!(
                "there is not enough memory for so much text; pass fewer {CHUNKS}"
            ))
        })?;
        hidden.resize(tokens.ids.len() * width, 0.0);
        let positions =
            model.outer.get(Role::Positions).map(|it| it.read_rows(0..sequence_len)).transpose()?;
        let embed = |(index, (row, &id)): (usize, (&mut [f32], &u32))| -> Result<()> {
            row.copy_from_slice(&model.embedding().read_rows(id as usize..id as usize + 1)?);
            let position = positions.iter().flat_map(|all| &all[index % sequence_len * width..]);
            row.iter_mut().zip(position).for_each(|(value, position)| *value += position);
            Ok(())
        };
        hidden.par_chunks_mut(width).zip(&tokens.ids).enumerate().try_for_each(embed)?;
        let angles =
            model.hyperparameters.rope.as_ref().map(|rope| Angles::new(rope, sequence_len));
        let operations = Operations { model, multiplier, sequence_len, angles };
        Ok(Self { operations, hidden, stages: 0..stages })
    }

    /// Runs the next layer, and after the last the head. Each group of modules that share their
    /// input comes with its observer.
    pub fn next(
        &mut self,
        wants_hessian: &(dyn Fn(&str) -> bool + Sync),
        on_batch: OnBatch,
    ) -> Result<Vec<(&'a [Module], Observer)>> {
        let (operations, model) = (&self.operations, self.operations.model);
        let layer = self.stages.next().and_then(|index| model.layers.get(index));
        let groups =
            layer.map_or(vec![std::slice::from_ref(model.head())], |layer| layer.groups().into());
        let observer = |group: &&[Module]| {
            Observer::new(group[0].weights.columns, group.iter().any(|it| wants_hessian(&it.name)))
        };
        let mut observers: Vec<_> = groups.iter().map(observer).collect();

        let (batch_len, mut buffers) =
            (BATCH_SEQUENCES * operations.sequence_len, Buffers::default());
        for (batch, first) in
            self.hidden.chunks_mut(batch_len * model.width()).zip((0..).step_by(batch_len))
        {
            if let Some(layer) = layer {
                operations.attend(layer, batch, &mut buffers, &mut observers[..2])?;
                operations.feed_forward(layer, batch, &mut buffers, &mut observers[2..])?;
                if !self.stages.is_empty() {
                    let (down, x) = (&layer[Role::Down], &buffers.outputs[0]);
                    operations.multiplier.add_output(down, x, batch)?;
                }
            } else {
                operations.normalize(&model.outer[Role::FinalNorm], batch, &mut buffers.input)?;
                observers[0].add(&operations.multiplier, &buffers.input)?;
            }
            on_batch(first..first + batch.len() / model.width())?;
        }
        Ok(groups.into_iter().zip(observers).collect())
    }
}

impl Operations<'_> {
    fn attend(
        &self,
        layer: &Modules,
        hidden: &mut [f32],
        buffers: &mut Buffers,
        observers: &mut [Observer],
    ) -> Result<()> {
        let (heads, tokens) =
            (self.model.hyperparameters.heads(), hidden.len() / self.model.width());
        let [inputs, ..] = layer.groups();
        self.project(&layer[Role::AttentionNorm], inputs, hidden, buffers, &mut observers[0])?;
        let widths = heads.widths();
        for (index, x) in buffers.outputs[..2].iter_mut().enumerate() {
            if let Some(norm) = layer.get([Role::QueryNorm, Role::KeyNorm][index]) {
                let normalize = self.normalizer(norm)?;
                x.par_chunks_mut(heads.len).for_each(&normalize);
            }
            self.angles.iter().for_each(|angles| angles.rotate(x, widths[index], heads.len));
        }
        let parts = std::array::from_fn(|index| match inputs[0].role {
            Role::Qkv => {
                let width = widths.iter().sum::<usize>();
                let fused = MatRef::from_row_major_slice(&buffers.outputs[0], tokens, width);
                fused.subcols(widths[..index].iter().sum(), widths[index])
            }
            _ => MatRef::from_row_major_slice(&buffers.outputs[index], tokens, widths[index]),
        });
        buffers.input.resize(tokens * widths[0], 0.0);
        attend(self.multiplier.cpu, heads, self.sequence_len, parts, &mut buffers.input);
        observers[1].add(&self.multiplier, &buffers.input)?;
        self.multiplier.add_output(&layer[Role::AttentionOutput], &buffers.input, hidden)
    }

    /// Leaves the input of the down projection in the first buffer.
    fn feed_forward(
        &self,
        layer: &Modules,
        hidden: &[f32],
        buffers: &mut Buffers,
        observers: &mut [Observer],
    ) -> Result<()> {
        let [.., inputs, _] = layer.groups();
        self.project(&layer[Role::FfnNorm], inputs, hidden, buffers, &mut observers[0])?;
        let (cpu, width, [first, up, _]) =
            (self.multiplier.cpu, layer[Role::Down].weights.columns, &mut buffers.outputs);
        if self.model.family.activation == Activation::Gelu {
            first.par_chunks_mut(width).for_each(|row| cpu.gelu(row));
        } else {
            first.par_chunks_mut(width).zip(up.par_chunks(width)).for_each(|(gates, up)| {
                cpu.silu(gates);
                gates.iter_mut().zip(up).for_each(|(gate, up)| *gate *= up);
            });
        }
        observers[1].add(&self.multiplier, first)
    }

    /// Leaves the output of each of `modules` in the buffer of the same index.
    fn project(
        &self,
        norm: &Module,
        modules: &[Module],
        hidden: &[f32],
        buffers: &mut Buffers,
        observer: &mut Observer,
    ) -> Result<()> {
        self.normalize(norm, hidden, &mut buffers.input)?;
        observer.add(&self.multiplier, &buffers.input)?;
        modules.iter().zip(&mut buffers.outputs).try_for_each(|(module, output)| {
            let len = hidden.len() / module.weights.columns * module.weights.rows;
            output.clear();
            output.par_extend(rayon::iter::repeat_n(0.0, len));
            self.multiplier.add_output(module, &buffers.input, output)
        })
    }

    fn normalize(&self, norm: &Module, x: &[f32], output: &mut Vec<f32>) -> Result<()> {
        let (normalize, width) = (self.normalizer(norm)?, norm.weights.columns);
        output.resize(x.len(), 0.0);
        output.par_chunks_mut(width).zip(x.par_chunks(width)).for_each(|(output, row)| {
            output.copy_from_slice(row);
            normalize(output);
        });
        Ok(())
    }

    /// The function that applies a norm to one row.
    fn normalizer(&self, norm: &Module) -> Result<impl Fn(&mut [f32]) + Sync> {
        let (gains, bias) = (norm.read_rows(0..1)?, norm.read_bias()?.unwrap_or_default());
        let (kind, epsilon) = (self.model.family.norm, self.model.hyperparameters.epsilon);
        Ok(move |row: &mut [f32]| {
            let centre = if kind == Norm::Layer { mean(row, |x| x) } else { 0.0 };
            let scale = (mean(row, |x| (x - centre).powi(2)) + epsilon).sqrt().recip();
            row.iter_mut().zip(&gains).for_each(|(x, gain)| *x = (*x - centre) * scale * gain);
            row.iter_mut().zip(&bias).for_each(|(x, bias)| *x += bias);
        })
    }
}

/// Sums in several lanes, which a compiler may not do of its own accord.
fn mean(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    vectors
        .iter()
        .for_each(|vector| sums.iter_mut().zip(vector).for_each(|(sum, &x)| *sum += term(x)));
    sums.into_iter().chain(rest.iter().map(|&x| term(x))).sum::<f32>() / values.len() as f32
}
