//! A file of statistics, matched to the model that it is used for.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::entry::{StatsEntry, entries_of, reorder_columns};
use super::names::{GgufName, gguf_names_of, is_gguf_name, module_of};
use crate::calibrate::input::{Demand, Input, WeightName};
use crate::calibrate::statistics::Statistics;
use crate::container::Container;
use crate::container::gguf::Imatrix;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::structure::RowLayout;
use crate::model::{Arrangement, InputId, LayerName, Role};
use crate::runtime::open_model;

/// A statistics file or an imatrix. Each entry counts as a group of its own, since a file does not
/// say which modules share their input.
pub struct Recorded {
    pub source: Arc<Source>,
    entries: Vec<RecordedEntry>,
    by_module: HashMap<String, usize>,
    by_gguf_name: HashMap<GgufName, usize>,
    /// Whether the model is a GGUF file without `output.weight`, whose embedding is also its LM
    /// head.
    has_tied_head: bool,
}

struct RecordedEntry {
    /// The layer's index, counted across all of the model's stacks, such as an encoder and a
    /// decoder. A module outside every stack counts as a layer by itself.
    layer: usize,
    expert: Option<usize>,
    /// For each column of the model's weight, the matching column in the file. None if the order is
    /// the same.
    column_order: Option<Arc<[usize]>>,
    values: RecordedValues,
}

enum RecordedValues {
    Stats(Box<StatsEntry>),
    /// The mean squares, expert after expert.
    Imatrix(Vec<f32>),
}

impl Recorded {
    pub fn stats(path: &Path, model: &Container) -> Result<Self> {
        let source = Arc::new(Source::open(path)?);
        let entries = entries_of(&source)?.into_iter();
        let named =
            entries.map(|entry| (entry.module.clone(), RecordedValues::Stats(entry.into())));
        Ok(Self::new(source, named, model))
    }

    pub fn imatrix(path: &Path, model: &Container) -> Result<Self> {
        let entries = Imatrix::open(path)?.entries.into_iter();
        let named = entries
            .map(|(name, values)| (module_of(&name).into(), RecordedValues::Imatrix(values)));
        Ok(Self::new(Arc::new(Source::open(path)?), named, model))
    }

    fn new(
        source: Arc<Source>,
        modules: impl Iterator<Item = (String, RecordedValues)>,
        model: &Container,
    ) -> Self {
        let head = Role::Output.gguf_name(None);
        let has_tied_head = match model {
            Container::Gguf(gguf) => gguf.tensors.iter().all(|tensor| tensor.name() != head),
            _ => false,
        };
        let mut recorded = Self {
            source,
            has_tied_head,
            entries: Vec::new(),
            by_module: HashMap::new(),
            by_gguf_name: HashMap::new(),
        };
        let mut layers = HashMap::new();
        let value_heads = LazyCell::new(|| order_of_value_heads(model));
        let is_for_gguf = matches!(model, Container::Gguf(_));

        for (module, values) in modules {
            let layer_name = LayerName::of(&module).map(|name| (name.stack.to_owned(), name.index));
            let next_layer = layers.len();
            let layer =
                *layers.entry(layer_name.unwrap_or((module.clone(), 0))).or_insert(next_layer);

            let mut gguf_names = gguf_names_of(&module);
            let mut column_order = None;
            let delta_output = Role::DeltaOutput.gguf_name(None);
            let is_delta_output =
                gguf_names.iter().any(|name| name.tensor.ends_with(&delta_output));
            if is_delta_output && is_gguf_name(&module) != is_for_gguf {
                column_order = value_heads.clone();
                if column_order.is_none() {
                    gguf_names.clear();
                }
            }

            let index = recorded.entries.len();
            let expert = gguf_names.first().and_then(|name| name.expert);
            recorded.entries.push(RecordedEntry { layer, expert, column_order, values });
            recorded.by_gguf_name.extend(gguf_names.into_iter().map(|name| (name, index)));
            recorded.by_module.insert(module, index);
        }
        recorded
    }

    pub fn is_imatrix(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.values, RecordedValues::Imatrix(_)))
    }

    pub fn input_of(&self, weight: WeightName, columns: usize) -> Result<Option<Input>> {
        let Some((index, expert)) = self.find(weight) else { return Ok(None) };
        let entry = &self.entries[index];
        let id = InputId { layer: entry.layer, group: index, member: expert };
        let mut input = Input { id, columns, tokens: 0, has_hessian: false, timesteps: 0 };
        let fits = match (&entry.values, expert) {
            (RecordedValues::Imatrix(values), None) => values.len() == columns,
            (RecordedValues::Imatrix(values), Some(expert)) => {
                values.len().is_multiple_of(columns) && expert * columns < values.len()
            }
            (RecordedValues::Stats(stats), _) => {
                input.tokens = stats.tokens()?;
                input.has_hessian = stats.has_hessian();
                input.timesteps = stats.timesteps();
                stats.fits(columns)
            }
        };
        if !fits || entry.column_order.as_ref().is_some_and(|order| order.len() != columns) {
            let name = weight.tensor;
            let problem =
                format!("what it has for tensor '{name}' does not fit its {columns} columns");
            return Err(Error::input(self.source.path(), problem).in_tensor(name));
        }
        Ok(Some(input))
    }

    /// Finds the index of the weight's entry and, for an expert's weight, the expert's number.
    fn find(&self, weight: WeightName) -> Option<(usize, Option<usize>)> {
        let module = module_of(weight.tensor);
        let own_name = match weight.member {
            Some(expert) => format!("{module}.{expert}"),
            None => module.into(),
        };
        if let Some(&index) = self.by_module.get(&own_name) {
            return Some((index, weight.member.or(self.entries[index].expert)));
        }
        if self.has_tied_head && weight.tensor == Role::Embedding.gguf_name(None) {
            let head = GgufName { tensor: Role::Output.gguf_name(None), expert: None };
            return Some((*self.by_gguf_name.get(&head)?, None));
        }
        gguf_names_of(module).into_iter().find_map(|GgufName { tensor, expert }| {
            let expert = weight.member.or(expert);
            let of_all_experts =
                self.by_gguf_name.get(&GgufName { tensor: tensor.clone(), expert: None });
            let is_imatrix =
                |&&index: &&usize| matches!(self.entries[index].values, RecordedValues::Imatrix(_));
            let index = self.by_gguf_name.get(&GgufName { tensor, expert });
            Some((*index.or(of_all_experts.filter(is_imatrix))?, expert))
        })
    }

    /// Reads the statistics of an input that [`Self::input_of`] has returned.
    pub fn read(&self, demand: Demand) -> Result<Statistics> {
        let Input { id, columns, .. } = demand.input;
        let entry = &self.entries[id.group];
        let order = entry.column_order.clone().unwrap_or_else(|| (0..columns).collect());
        match &entry.values {
            RecordedValues::Stats(stats) => stats.read(demand, &order),
            RecordedValues::Imatrix(values) => {
                let own = &values[id.member.unwrap_or(0) * columns..][..columns];
                Ok(Statistics {
                    mean_squares: reorder_columns(own, &order).into(),
                    ..Statistics::default()
                })
            }
        }
    }
}

/// Maps the columns of DeltaNet's `out_proj` between GGUF and a checkpoint, which may order the V
/// heads differently. Entry i is where column i of `model` lies in the other kind of file. Returns
/// None if the model has no `ssm_out`, or requant does not know its architecture.
fn order_of_value_heads(model: &Container) -> Option<Arc<[usize]>> {
    let transformer = open_model(model, Arrangement::Gguf).ok()?;
    // Mamba-2's `out_proj` has the same name in GGUF, and its columns never move.
    if let Some(heads) = transformer.hyperparameters.mamba_heads {
        return Some((0..heads.inner_width()).collect());
    }
    let heads = transformer.hyperparameters.delta_heads?;
    if !transformer.family.has_row_layout(RowLayout::GroupedValueHeads) {
        return Some((0..heads.values * heads.len).collect());
    }
    let in_checkpoint = heads.grouped_order(heads.len);
    if matches!(model, Container::Gguf(_)) {
        return Some(in_checkpoint.into());
    }
    let mut in_gguf = Vec::from_iter(0..in_checkpoint.len());
    in_gguf.sort_by_key(|&column| in_checkpoint[column]);
    Some(in_gguf.into())
}
