//! Runs a network over all the tokens one block at a time, and measures what its layers take in.

use std::ops::Range;
use std::sync::Arc;

use faer::MatRef;
use rayon::prelude::*;

use super::attention::{Angles, attend};
use super::inputs::Observer;
use super::network::{Block, Linear, Network, Norm};
use super::product::Multiplier;
use super::{Statistics, Text};
use crate::backend::gpu::Gpu;
use crate::error::{Error, Result};

/// Enough tokens to keep many threads busy, and few enough that their activations stay small.
pub const BATCH_CHUNKS: usize = 4;

/// Told which tokens have just passed the block. An error stops the pass.
type OnBatch<'a> = &'a (dyn Fn(Range<usize>) -> Result<()> + Sync);

pub struct Pass<'a> {
    layers: Layers<'a>,
    /// What enters the next block, with a row for each token.
    hidden: Vec<f32>,
    /// The blocks that are still to run, where the head counts as one more.
    stages: Range<usize>,
}

struct Layers<'a> {
    network: &'a Network,
    multiplier: Multiplier<'a>,
    chunk_len: usize,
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
        Text { network, tokens, .. }: &'a Text,
        gpu: Option<&'a Gpu>,
        stages: usize,
    ) -> Result<Self> {
        let (multiplier, width) = (Multiplier::new(gpu)?, network.width());
        let mut hidden = Vec::new();
        hidden.try_reserve_exact(tokens.ids.len() * width).map_err(|_| {
            Error::Usage("there is not enough memory for so much text; pass fewer --chunks".into())
        })?;
        hidden.resize(tokens.ids.len() * width, 0.0);
        let positions =
            network.positions.as_ref().map(|it| it.rows(0..tokens.chunk_len)).transpose()?;
        hidden.par_chunks_mut(width).zip(&tokens.ids).enumerate().try_for_each(
            |(index, (row, &id))| {
                row.copy_from_slice(&network.embedding.rows(id as usize..id as usize + 1)?);
                let position =
                    positions.iter().flat_map(|all| &all[index % tokens.chunk_len * width..]);
                row.iter_mut().zip(position).for_each(|(value, position)| *value += position);
                Ok::<_, Error>(())
            },
        )?;
        let angles = network.rope.as_ref().map(|rope| Angles::new(rope, tokens.chunk_len));
        Ok(Self {
            layers: Layers { network, multiplier, chunk_len: tokens.chunk_len, angles },
            hidden,
            stages: 0..stages,
        })
    }

    /// The statistics of the next block, and after the last those of the head.
    pub fn next(
        &mut self,
        wants_hessian: &(dyn Fn(&str) -> bool + Sync),
        on_batch: OnBatch,
    ) -> Result<Statistics> {
        let (layers, network) = (&self.layers, self.layers.network);
        let block = self.stages.next().and_then(|index| network.blocks.get(index));
        let groups =
            block.map_or(vec![std::slice::from_ref(&network.head)], |block| block.groups().into());
        let observer = |group: &&[Linear]| {
            Observer::new(group[0].weights.columns, group.iter().any(|it| wants_hessian(&it.name)))
        };
        let mut observers: Vec<_> = groups.iter().map(observer).collect();

        let (batch_len, mut buffers) = (BATCH_CHUNKS * layers.chunk_len, Buffers::default());
        for (batch, first) in
            self.hidden.chunks_mut(batch_len * network.width()).zip((0..).step_by(batch_len))
        {
            if let Some(block) = block {
                layers.attend(block, batch, &mut buffers, &mut observers[..2])?;
                layers.feed_forward(block, batch, &mut buffers, &mut observers[2..])?;
                if !self.stages.is_empty() {
                    layers.multiplier.add_output(&block.ffn_output, &buffers.outputs[0], batch)?;
                }
            } else {
                layers.normalize(&network.final_norm, batch, &mut buffers.input);
                observers[0].add(&layers.multiplier, &buffers.input)?;
            }
            on_batch(first..first + batch.len() / network.width())?;
        }
        drop(buffers);

        let mut statistics = Statistics::new();
        for (group, observer) in groups.into_iter().zip(observers) {
            let overflow = || {
                let problem =
                    format!("the inputs of tensor '{}' overflow as the model runs", group[0].name);
                Error::input(group[0].weights.source().path(), problem).in_tensor(&group[0].name)
            };
            let inputs = Arc::new(observer.finish().ok_or_else(overflow)?);
            statistics.extend(group.iter().map(|layer| (layer.name.clone(), inputs.clone())));
        }
        Ok(statistics)
    }
}

impl Layers<'_> {
    fn attend(
        &self,
        block: &Block,
        hidden: &mut [f32],
        buffers: &mut Buffers,
        observers: &mut [Observer],
    ) -> Result<()> {
        let (heads, tokens) = (self.network.heads, hidden.len() / self.network.width());
        self.project(
            &block.attention_norm,
            &block.attention_inputs,
            hidden,
            buffers,
            &mut observers[0],
        )?;
        let widths = heads.widths();
        for (index, x) in buffers.outputs[..2].iter_mut().enumerate() {
            if let Some(norms) = &block.head_norms {
                x.par_chunks_mut(heads.len)
                    .for_each(|head| self.normalize_row(&norms[index], head));
            }
            self.angles.iter().for_each(|angles| angles.rotate(x, widths[index], heads.len));
        }
        let parts = std::array::from_fn(|index| match block.attention_inputs.len() {
            1 => {
                let fused = MatRef::from_row_major_slice(
                    &buffers.outputs[0],
                    tokens,
                    widths.iter().sum::<usize>(),
                );
                fused.subcols(widths[..index].iter().sum(), widths[index])
            }
            _ => MatRef::from_row_major_slice(&buffers.outputs[index], tokens, widths[index]),
        });
        buffers.input.resize(tokens * widths[0], 0.0);
        attend(self.multiplier.cpu, heads, self.chunk_len, parts, &mut buffers.input);
        observers[1].add(&self.multiplier, &buffers.input)?;
        self.multiplier.add_output(&block.attention_output, &buffers.input, hidden)
    }

    /// Leaves the input of the last layer in the first buffer.
    fn feed_forward(
        &self,
        block: &Block,
        hidden: &[f32],
        buffers: &mut Buffers,
        observers: &mut [Observer],
    ) -> Result<()> {
        self.project(&block.ffn_norm, &block.ffn_inputs, hidden, buffers, &mut observers[0])?;
        let (cpu, width, [first, up, _]) =
            (self.multiplier.cpu, block.ffn_output.weights.columns, &mut buffers.outputs);
        if block.ffn_inputs.len() == 1 {
            first.par_chunks_mut(width).for_each(|row| cpu.gelu(row));
        } else {
            first.par_chunks_mut(width).zip(up.par_chunks(width)).for_each(|(gates, up)| {
                cpu.silu(gates);
                gates.iter_mut().zip(up).for_each(|(gate, up)| *gate *= up);
            });
        }
        observers[1].add(&self.multiplier, first)
    }

    /// Leaves the output of each of `layers` in the buffer of the same index.
    fn project(
        &self,
        norm: &Norm,
        layers: &[Linear],
        hidden: &[f32],
        buffers: &mut Buffers,
        observer: &mut Observer,
    ) -> Result<()> {
        self.normalize(norm, hidden, &mut buffers.input);
        observer.add(&self.multiplier, &buffers.input)?;
        layers.iter().zip(&mut buffers.outputs).try_for_each(|(layer, output)| {
            output.clear();
            output.par_extend(rayon::iter::repeat_n(
                0.0,
                hidden.len() / layer.weights.columns * layer.weights.rows,
            ));
            self.multiplier.add_output(layer, &buffers.input, output)
        })
    }

    fn normalize(&self, norm: &Norm, x: &[f32], output: &mut Vec<f32>) {
        output.resize(x.len(), 0.0);
        output.par_chunks_mut(norm.gains.len()).zip(x.par_chunks(norm.gains.len())).for_each(
            |(output, row)| {
                output.copy_from_slice(row);
                self.normalize_row(norm, output);
            },
        );
    }

    /// A norm with a bias is a layer norm, and one without takes the root mean square.
    fn normalize_row(&self, Norm { gains, bias, .. }: &Norm, row: &mut [f32]) {
        let centre = if bias.is_some() { mean(row, |x| x) } else { 0.0 };
        let scale = (mean(row, |x| (x - centre).powi(2)) + self.network.epsilon).sqrt().recip();
        row.iter_mut().zip(gains).for_each(|(x, gain)| *x = (*x - centre) * scale * gain);
        bias.iter().for_each(|bias| row.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias));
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
