//! Compares a quantized model with its source, one tile at a time.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use rayon::prelude::*;
use serde::Serialize;

use super::weight::{Weight, bits_per_weight};
use super::{gguf, onnx, weights_of};
use crate::backend::cpu::Cpu;
use crate::container::Container;
use crate::container::gguf::Imatrix;
use crate::error::{Error, Result};
use crate::export::gguf::convert::ggml;
use crate::export::gguf::convert_tensors;
use crate::format::Format;
use crate::method::{Difference, Sums};
use crate::model::LayerName;
use crate::progress::{Meter, OnProgress, Stage};
use crate::tensor::{Matrix, Reader, Tile};

/// Rows and columns: whole blocks of any format either way, and 2 MiB as f32.
const TILE: [usize; 2] = [256, 2048];

/// Where both models store rows, a tile is whole rows, and few enough to stay in cache.
const CACHED_WEIGHTS: usize = 1 << 16;

const NOT_FINITE: &str = "it holds NaN or infinity";

/// How a quantized model differs from its source.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The quantized model's size on disk.
    pub bytes: u64,
    /// The mean over all its tensors, with scales included.
    pub bits_per_weight: f64,
    /// Over all matrices. Vectors are never quantized and can dominate Σx², so they are left out.
    pub overall: Difference,
    /// The worst comes first: by weighted error where there is one, or else by relative error.
    pub tensors: Vec<ComparedTensor>,
    /// Weights that could not be compared.
    pub skipped: Vec<Skipped>,
}

/// A weight that both models have.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ComparedTensor {
    /// Its name in the source, or its GGUF name if a checkpoint is compared with a GGUF file.
    /// Escape it before you display it.
    pub name: String,
    /// ONNX: the node that reads it. Exporters often give the weight itself only a number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Its dimensions in the source.
    pub shape: Vec<usize>,
    /// Its format in the quantized model.
    #[serde(rename = "type")]
    pub type_name: String,
    /// Its error.
    #[serde(flatten)]
    pub difference: Difference,
}

impl ComparedTensor {
    /// The first number in its name, or else in its node's: 3 for `blk.3.attn_q.weight`.
    pub fn layer(&self) -> Option<usize> {
        LayerName::of(&self.dotted_name()?).map(|name| name.index)
    }

    /// What it has in common with its like in other layers: `blk.*.attn_q` for `blk.3.attn_q.weight`.
    /// None if it is in no layer. Escape it before you display it.
    pub fn kind(&self) -> Option<String> {
        LayerName::of(&self.dotted_name()?).map(|name| format!("{}.*.{}", name.stack, name.rest))
    }

    /// Whichever of its two names has a layer. ONNX's exporters separate a node's parts by slashes.
    fn dotted_name(&self) -> Option<String> {
        let names = std::iter::once(&self.name).chain(&self.node);
        let mut dotted = names
            .map(|name| name.trim_start_matches('/').trim_end_matches(".weight").replace('/', "."));
        dotted.find(|name| LayerName::of(name).is_some())
    }
}

/// A weight that could not be compared.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Its name.
    pub name: String,
    /// Why not.
    pub reason: &'static str,
}

pub fn compare(
    source: &Container,
    quantized: &Container,
    imatrix: Option<&Path>,
    on_progress: OnProgress,
) -> Result<Comparison> {
    let sources = match (source, quantized) {
        (Container::Checkpoint(model), Container::Gguf(_)) => {
            gguf::weights(&convert_tensors(model)?)
        }
        (Container::Ggml(model), Container::Gguf(_)) => {
            gguf::weights(&ggml::convert_tensors(model)?)
        }
        (Container::Checkpoint(model), Container::Checkpoint(output)) => {
            super::checkpoint::weights_as_in(model, output)
        }
        (container, _) => weights_of(container),
    };
    let others = weights_of(quantized);
    let imatrix = imatrix.map(|path| open_imatrix(path, &sources)).transpose()?;
    let mut by_name = HashMap::new();
    others.iter().rev().for_each(|other| _ = by_name.insert(&other.source_name, other));
    // Only ONNX pads rows, in the tables of GatherBlockQuantized.
    let may_pad = matches!(quantized, Container::Onnx(_));

    let measure = |source: &Weight| {
        let other = by_name.get(&source.source_name).ok_or("the quantized model lacks it")?;
        let importance = imatrix.as_ref().and_then(|it| it.entries.get(&source.name));
        let sums = Pair::new(source, other, importance.map(|it| &**it), may_pad)?.measure()?;
        Ok((&other.type_name, sums))
    };
    let readable = sources.par_iter().filter(|source| source.values.is_some());
    let meter = Meter::new(on_progress, readable.clone().map(|it| it.bytes).sum());
    let reported = |source| {
        let result = measure(source);
        meter.advance(Stage::Comparing, source.bytes).map(|()| (source, result))
    };
    let results: Vec<_> = readable.map(reported).collect::<Result<_>>()?;

    let readers = match source {
        Container::Onnx(model) => onnx::reader_names(model),
        _ => HashMap::new(),
    };
    let (mut tensors, mut skipped, mut totals) = (Vec::new(), Vec::new(), Vec::new());
    for (source, result) in results {
        let (name, shape) = (source.source_name.clone(), source.shape.clone());
        match result {
            Ok((type_name, sums)) => {
                let (type_name, difference) = (type_name.clone(), sums.difference());
                let node = readers.get(&*name).map(|&node| node.into());
                tensors.push(ComparedTensor { name, node, shape, type_name, difference });
                totals.extend(source.is_matrix().then_some(sums));
            }
            // Leaving it out would give a broken model the figures of a good one.
            Err(NOT_FINITE) if source.values.as_ref().is_some_and(is_finite) => {
                let problem =
                    format!("tensor '{name}' holds NaN or infinity, and its source does not");
                return Err(Error::input(quantized.path(), problem).in_tensor(&name));
            }
            Err(reason) => skipped.push(Skipped { name, reason }),
        }
    }
    if totals.is_empty() {
        let problem = format!("it has no matrix to compare with {}", source.path().display());
        return Err(Error::input(quantized.path(), problem));
    }
    skipped.extend(missing_from_source(&sources, &others));
    let rank = |it: &ComparedTensor| it.difference.weighted.unwrap_or(it.difference.relative_rms);
    tensors.sort_by(|first, second| rank(second).total_cmp(&rank(first)));
    Ok(Comparison {
        bytes: quantized.bytes(),
        bits_per_weight: bits_per_weight(&others),
        overall: totals.into_iter().sum::<Sums>().difference(),
        tensors,
        skipped,
    })
}

fn is_finite(matrix: &Matrix) -> bool {
    let mut bands =
        (0..matrix.rows).step_by(TILE[0]).map(|top| top..matrix.rows.min(top + TILE[0]));
    bands.all(|rows| matrix.read(&Tile { rows, columns: 0..matrix.columns }).is_ok())
}

fn open_imatrix(path: &Path, sources: &[Weight]) -> Result<Imatrix> {
    let mut imatrix = Imatrix::open(path)?;
    let lengths: HashMap<_, _> = sources
        .iter()
        .filter_map(|it| Some((&it.name, it.shape.first()? * it.shape.get(2).unwrap_or(&1))))
        .collect();
    imatrix.entries.retain(|name, values| lengths.get(name) == Some(&values.len()));
    if imatrix.entries.is_empty() {
        return Err(Error::input(path, "it was made for another model: no entry fits a tensor"));
    }
    Ok(imatrix)
}

fn missing_from_source(sources: &[Weight], others: &[Weight]) -> impl Iterator<Item = Skipped> {
    let known: HashSet<_> = sources.iter().map(|source| &source.source_name).collect();
    let new = others.iter().filter(move |it| it.is_matrix() && !known.contains(&it.source_name));
    new.map(|other| Skipped { name: other.name.clone(), reason: "the source lacks it" })
}

/// One weight, in the source and in the quantized model.
struct Pair<'a> {
    source: &'a Matrix,
    /// With its rows and columns as the source has them.
    other: Matrix,
    /// The imatrix entry, with a value for each column of each expert, and the rows per expert.
    importance: Option<(&'a [f32], usize)>,
}

impl<'a> Pair<'a> {
    fn new(
        source: &'a Weight,
        other: &'a Weight,
        importance: Option<&'a [f32]>,
        may_pad: bool,
    ) -> Result<Self, &'static str> {
        let is_transposed =
            source.rows_are_inputs.zip(other.rows_are_inputs).is_some_and(|(a, b)| a != b);
        let importance = importance.zip(source.shape.get(1).copied());
        let (source, other) =
            source.values.as_ref().zip(other.values.as_ref()).ok_or("its format has no decoder")?;
        let importance =
            importance.filter(|(values, _)| values.len().is_multiple_of(source.columns));
        let (rows, columns) = if is_transposed {
            (source.columns, source.rows)
        } else {
            (source.rows, source.columns)
        };
        let is_padded = may_pad && other.is_coded() && other.columns > columns;
        if rows != other.rows || (columns != other.columns && !is_padded) {
            return Err("its shapes differ");
        }
        let other = if is_transposed { other.clone().transposed() } else { other.clone() };
        Ok(Self { source, other, importance })
    }

    fn measure(&self) -> Result<Sums, &'static str> {
        let &Matrix { rows, columns, .. } = self.source;
        let by_rows = [self.source, &self.other].iter().all(|it| it.mapped(0..0).is_some());
        let [height, width] = match CACHED_WEIGHTS / columns.max(1) {
            height @ 1.. if by_rows => [height, columns.max(1)],
            _ => TILE,
        };
        let (cpu, across) = (Cpu::detect(), columns.div_ceil(width));
        let tile = |index: usize| {
            let (row, column) = (index / across * height, index % across * width);
            Tile { rows: row..rows.min(row + height), columns: column..columns.min(column + width) }
        };
        let tiles = (0..rows.div_ceil(height) * across).into_par_iter().map(tile);
        // Added in order, so that the result does not depend on the threads.
        let sums: Vec<_> = tiles
            .map_init(
                || [(); 2].map(|()| Reader::new(cpu)),
                |readers, tile| self.measure_tile(cpu, readers, tile),
            )
            .collect::<Result<_, _>>()?;
        Ok(sums.into_iter().sum())
    }

    fn measure_tile(
        &self,
        cpu: Cpu,
        [first, second]: &mut [Reader; 2],
        tile: Tile,
    ) -> Result<Sums, &'static str> {
        let width = tile.columns.len();
        let importance = |row: usize| {
            let (values, expert_rows) = self.importance?;
            Some(
                &values[row / expert_rows * self.source.columns % values.len()..]
                    [tile.columns.clone()],
            )
        };
        let sums = first.lend(self.source, &tile, Format::F32, |source| {
            second.lend(&self.other, &tile, Format::F32, |other| {
                let [source, other] =
                    [source, other].map(|it| bytemuck::cast_slice(it).chunks(width));
                let rows = source.zip(other).zip(tile.rows.clone());
                rows.map(|((source, other), row)| Sums::of_row(cpu, source, other, importance(row)))
                    .sum()
            })
        });
        sums.flatten().ok().filter(Sums::are_finite).ok_or(NOT_FINITE)
    }
}
