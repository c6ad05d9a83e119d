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

#[derive(Clone, Copy)]
enum SkipReason {
    MissingFromSource,
    MissingFromQuantized,
    NoDecoder,
    ShapesDiffer,
    NotFinite,
}

impl Skipped {
    fn new(name: String, reason: SkipReason) -> Self {
        let reason = match reason {
            SkipReason::MissingFromSource => "the source lacks it",
            SkipReason::MissingFromQuantized => "the quantized model lacks it",
            SkipReason::NoDecoder => "its format has no decoder",
            SkipReason::ShapesDiffer => "its shapes differ",
            SkipReason::NotFinite => "it holds NaN or infinity",
        };
        Self { name, reason }
    }
}

pub fn compare(
    source: &Container,
    quantized: &Container,
    imatrix: Option<&Path>,
    on_progress: OnProgress,
) -> Result<Comparison> {
    let sources = match (source, quantized) {
        (Container::Checkpoint(model), Container::Gguf(file)) => {
            gguf::weights(&convert_tensors(model, file)?)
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
    // In reverse, so that the first of two with one name counts.
    let by_name: HashMap<_, _> =
        others.iter().rev().map(|other| (&other.source_name, other)).collect();
    // Only ONNX pads rows, in the tables of GatherBlockQuantized.
    let may_pad = matches!(quantized, Container::Onnx(_));

    let measure = |source: &Weight| {
        let other = by_name.get(&source.source_name).ok_or(SkipReason::MissingFromQuantized)?;
        let importance = imatrix.as_ref().and_then(|imatrix| imatrix.entries.get(&source.name));
        let sums =
            Pair::new(source, other, importance.map(|values| &**values), may_pad)?.measure()?;
        Ok((&other.type_name, sums))
    };
    let readable = sources.par_iter().filter(|source| source.values.is_some());
    let meter = Meter::new(on_progress, readable.clone().map(|source| source.bytes).sum());
    let reported = |source| {
        let result = measure(source);
        meter.advance(Stage::Comparing, source.bytes).map(|()| (source, result))
    };
    let results: Vec<_> = readable.map(reported).collect::<Result<_>>()?;

    let readers = match source {
        Container::Onnx(model) => onnx::reader_names(model),
        _ => HashMap::new(),
    };
    let mut tensors = Vec::new();
    let mut skipped = Vec::new();
    let mut totals = Vec::new();
    for (source, result) in results {
        let name = source.source_name.clone();
        let shape = source.shape.clone();
        match result {
            Ok((type_name, sums)) => {
                let type_name = type_name.clone();
                let difference = sums.difference();
                let node = readers.get(&*name).map(|&node| node.into());
                tensors.push(ComparedTensor { name, node, shape, type_name, difference });
                if source.is_matrix() {
                    totals.push(sums);
                }
            }
            // Leaving it out would give a broken model the figures of a good one.
            Err(SkipReason::NotFinite) if source.values.as_ref().is_some_and(is_finite) => {
                let problem =
                    format!("tensor '{name}' holds NaN or infinity, and its source does not");
                return Err(Error::input(quantized.path(), problem).in_tensor(&name));
            }
            Err(reason) => skipped.push(Skipped::new(name, reason)),
        }
    }
    if totals.is_empty() {
        let problem = format!("it has no matrix to compare with {}", source.path().display());
        return Err(Error::input(quantized.path(), problem));
    }
    skipped.extend(missing_from_source(&sources, &others));
    let rank = |ComparedTensor { difference, .. }: &ComparedTensor| {
        difference.weighted.unwrap_or(difference.relative_rms)
    };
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
    // An entry has a value for each column of each expert.
    let mut lengths = HashMap::new();
    for Weight { name, shape, .. } in sources {
        if let Some(columns) = shape.first() {
            lengths.insert(name, columns * shape.get(2).unwrap_or(&1));
        }
    }
    imatrix.entries.retain(|name, values| lengths.get(name) == Some(&values.len()));
    if imatrix.entries.is_empty() {
        return Err(Error::input(path, "it was made for another model: no entry fits a tensor"));
    }
    Ok(imatrix)
}

fn missing_from_source(sources: &[Weight], others: &[Weight]) -> impl Iterator<Item = Skipped> {
    let known: HashSet<_> = sources.iter().map(|source| &source.source_name).collect();
    let new =
        others.iter().filter(move |other| other.is_matrix() && !known.contains(&other.source_name));
    new.map(|other| Skipped::new(other.name.clone(), SkipReason::MissingFromSource))
}

/// One weight, in the source and in the quantized model.
struct Pair<'a> {
    source: &'a Matrix,
    /// With its rows and columns as the source has them.
    other: Matrix,
    importance: Option<ColumnImportance<'a>>,
}

#[derive(Clone, Copy)]
struct ColumnImportance<'a> {
    /// One for each column of each expert.
    values: &'a [f32],
    rows_per_expert: usize,
}

impl<'a> Pair<'a> {
    fn new(
        source: &'a Weight,
        other: &'a Weight,
        importance: Option<&'a [f32]>,
        may_pad: bool,
    ) -> Result<Self, SkipReason> {
        let is_transposed = source.is_transpose_of(other);
        let rows_per_expert = source.shape.get(1).copied();
        let source = source.values.as_ref().ok_or(SkipReason::NoDecoder)?;
        let other = other.values.as_ref().ok_or(SkipReason::NoDecoder)?;
        let importance = match (importance, rows_per_expert) {
            (Some(values), Some(rows_per_expert))
                if values.len().is_multiple_of(source.columns) =>
            {
                Some(ColumnImportance { values, rows_per_expert })
            }
            _ => None,
        };
        let (rows, columns) = if is_transposed {
            (source.columns, source.rows)
        } else {
            (source.rows, source.columns)
        };
        let is_padded = may_pad && other.is_coded() && other.columns > columns;
        if rows != other.rows || (columns != other.columns && !is_padded) {
            return Err(SkipReason::ShapesDiffer);
        }
        let other = if is_transposed { other.clone().transposed() } else { other.clone() };
        Ok(Self { source, other, importance })
    }

    fn measure(&self) -> Result<Sums, SkipReason> {
        let &Matrix { rows, columns, .. } = self.source;
        let by_rows = [self.source, &self.other].iter().all(|matrix| matrix.mapped(0..0).is_some());
        let [height, width] = match CACHED_WEIGHTS / columns.max(1) {
            height @ 1.. if by_rows => [height, columns.max(1)],
            _ => TILE,
        };
        let cpu = Cpu::detect();
        let across = columns.div_ceil(width);
        let tile = |index: usize| {
            let row = index / across * height;
            let column = index % across * width;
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
    ) -> Result<Sums, SkipReason> {
        let width = tile.columns.len();
        let importance = |row: usize| {
            let ColumnImportance { values, rows_per_expert } = self.importance?;
            let expert_start = row / rows_per_expert * self.source.columns % values.len();
            Some(&values[expert_start..][tile.columns.clone()])
        };
        let sums = first.lend(self.source, &tile, Format::F32, |source| {
            second.lend(&self.other, &tile, Format::F32, |other| {
                let [source, other] =
                    [source, other].map(|bytes| bytemuck::cast_slice(bytes).chunks(width));
                let rows = source.zip(other).zip(tile.rows.clone());
                rows.map(|((source, other), row)| Sums::of_row(cpu, source, other, importance(row)))
                    .sum()
            })
        });
        sums.flatten().ok().filter(Sums::are_finite).ok_or(SkipReason::NotFinite)
    }
}
