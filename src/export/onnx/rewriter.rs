//! The state of a model's rewriting, and the steps that several kinds of node share.

use std::collections::HashMap;

use super::builder::Builder;
use super::saturation::SymmetricCodes;
use super::store::{InitializerNames, RowScaling, Store, WeightRows};
use crate::container::Fault;
use crate::container::onnx::{DataType, Node, OnnxName};
use crate::export::summary::LeftAlone;
use crate::format::{Format, NBits, Order};
use crate::recipe::onnx::OnnxSettings;

/// Why a node is not replaced. A refusal that is not fatal has to be returned before any new node
/// is built.
pub enum NodeRefusal {
    /// It has no weight, like a MatMul of two activations, so it is not reported as left alone.
    NoWeight,
    Because(String),
    /// The model is damaged.
    Fatal(Fault),
}

impl From<&str> for NodeRefusal {
    fn from(reason: &str) -> Self {
        Self::Because(reason.into())
    }
}

pub struct Rewriter<'a> {
    pub settings: &'a OnnxSettings<'a>,
    pub opset: i64,
    pub builder: Builder,
    pub store: Store,
    pub replaced_count: usize,
    /// Whether `Options::signed_weights` has kept int8 weights whose products can saturate.
    pub can_saturate: bool,
    pub left_alone: Vec<LeftAlone>,
    /// Why a tensor was left as it is, by its id.
    pub reasons: HashMap<usize, String>,
    /// The outputs of each DynamicQuantizeLinear in the current graph, by its input.
    pub activations: HashMap<OnnxName, [OnnxName; 3]>,
}

impl Rewriter<'_> {
    pub fn needs_opset(&self, version: i64, purpose: &str) -> Result<(), NodeRefusal> {
        if self.opset < version {
            Err(NodeRefusal::Because(format!("{purpose} needs opset {version}")))
        } else {
            Ok(())
        }
    }

    /// Chooses int8 or uint8 codes for a weight. `meets_uint8` says that it may be multiplied with
    /// uint8 activations.
    pub fn symmetric_codes(&self, meets_uint8: bool) -> SymmetricCodes {
        let options = self.settings.options;
        let is_unsigned = meets_uint8 && !options.reduce_range && !options.signed_weights;
        SymmetricCodes::new(options.reduce_range, is_unsigned)
    }

    /// Records that uint8 activations are multiplied with these codes, for the warning about saturation.
    pub fn note_uint8_product(&mut self, codes: SymmetricCodes) {
        self.can_saturate |= codes.can_saturate();
    }

    /// Quantizes an activation at run time, and returns the names of its codes, scale and zero
    /// point. All the nodes in a graph that read it share these.
    pub fn quantize_activation(&mut self, input: &str, data_type: DataType) -> [OnnxName; 3] {
        let builder = &mut self.builder;
        let quantize = || {
            let input = builder.cast(input.into(), data_type, DataType::F32);
            builder.add_with_outputs(Node::new("DynamicQuantizeLinear", &[&input]))
        };
        self.activations.entry(input.into()).or_insert_with(quantize).clone()
    }

    pub fn nbits(&self, bits: usize, data_type: DataType) -> Result<NBits, NodeRefusal> {
        let group_len = self.settings.block_size;
        let options = self.settings.options;
        let scale = data_type.precision().ok_or(NodeRefusal::NoWeight)?;
        Ok(NBits { bits, group_len, symmetric: options.symmetric, scale, standard: options.qdq })
    }

    /// Returns the name of the weight's codes in this `shape`. It adds a Reshape if they were
    /// stored in another shape for an earlier node.
    pub fn reshaped(&mut self, stored: &InitializerNames, shape: &[usize]) -> OnnxName {
        if stored.shape == shape {
            return stored.codes.clone();
        }
        let shape: Vec<_> = shape.iter().map(|&len| len as i64).collect();
        let shape = self.builder.integers("shape", &shape);
        self.builder.op("Reshape", &[&stored.codes, &shape])
    }

    /// Stores a weight in eight bits, with a scale for each of its `rows` or one that they share.
    pub fn store_eight_bit(
        &mut self,
        rows: WeightRows,
        format: Format,
        shared: bool,
        order: Order,
        shape: &[usize],
    ) -> Result<InitializerNames, NodeRefusal> {
        let scaling = RowScaling::Measured { shared };
        let stored = self.store.eight_bit(&mut self.builder, rows, format, scaling, order, shape);
        stored.map_err(NodeRefusal::Fatal)
    }
}
