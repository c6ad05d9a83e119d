//! Converts a graph from F32 to F16. Its inputs and outputs stay F32, and so do the operators that need it.
//!
//! Each value that was F32 is now in one precision, and a Cast is added where a reader wants the other.
//! What follows such an operator stays F32 too, up to the next product, as in PyTorch's autocast.
//! A constant stays F32 behind such a Cast, so that it can still be quantized from all its digits.

use std::collections::{HashMap, HashSet};

use super::builder::Builder;
use crate::container::Fault;
use crate::container::onnx::scope::constant_of;
use crate::container::onnx::{
    Data, DataType, Graph, MICROSOFT_DOMAIN, Model, Name, Node, Tensor, ValueInfo,
};
use crate::format::saturated_half;
use Precision::*;

/// Those that ONNX Runtime's converter leaves, those that have no F16 form at some opset, and Pow, whose
/// squares in a norm would overflow.
const IN_F32: &str = "Pow Range CumSum Min Max TopK Upsample RoiAlign NonMaxSuppression STFT DFT MelWeightMatrix \
    HannWindow HammingWindow BlackmanWindow RandomNormal RandomUniform RandomNormalLike RandomUniformLike \
    Multinomial Bernoulli EyeLike Celu QuantizeLinear DequantizeLinear DynamicQuantizeLinear MatMulBnb4 \
    GatherBlockQuantized MatMulNBits";

/// These are in F16 whatever they take in, and so are the operators of ONNX Runtime's own domain.
const IN_F16: &str = "MatMul Gemm Einsum Conv ConvTranspose LSTM GRU RNN Attention If Loop Scan \
    SequenceConstruct SequenceInsert SplitToSequence SequenceMap Optional";

/// Their int32 sums would overflow an F16.
const INTEGER_PRODUCTS: [&str; 4] =
    ["MatMulInteger", "ConvInteger", "QAttention", "DynamicQuantizeLSTM"];

/// These give integers or truth values, whatever they take in.
const NEVER_FLOAT: &str = "Shape Size ArgMax ArgMin NonZero Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf \
    SequenceLength OptionalHasElement NonMaxSuppression Multinomial QuantizeLinear";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Precision {
    Half,
    Single,
}

/// The values of one graph, by their names in the source.
struct Values<'a> {
    outer: Option<&'a Values<'a>>,
    /// None for one that was not F32.
    precisions: HashMap<&'a str, Option<Precision>>,
    /// The name that a value has in a precision, if that is not its own.
    names: HashMap<(&'a str, Precision), Name>,
    /// Those that an operator has computed in F32.
    wide: HashSet<&'a str>,
    declared: HashMap<&'a str, &'a ValueInfo>,
    nodes: Vec<Node>,
}

pub fn convert(model: &Model, builder: &mut Builder) -> Result<Graph, Fault> {
    if let Some(op) = INTEGER_PRODUCTS.iter().find(|op| model.has_op(op)) {
        return Err(format!("it is already quantized, and the sums of {op} do not fit F16; start from the original weights").into());
    }
    let is_container = |it: &&ValueInfo| it.element_type() == Some((DataType::F32, false));
    if let Some(ValueInfo { name, .. }) =
        model.graph.inputs.iter().chain(&model.graph.outputs).find(is_container)
    {
        return Err(format!(
            "its input or output '{name}' is a sequence or an optional, which no Cast can convert"
        )
        .into());
    }
    Ok(convert_graph(&model.graph, None, &[], builder)?.0)
}

/// A subgraph has its own inputs and outputs in F16. `given` tells which of its inputs are floats, where
/// they have no type. The result tells the same of its outputs.
fn convert_graph<'a>(
    original: &'a Graph,
    outer: Option<&'a Values<'a>>,
    given: &[bool],
    builder: &mut Builder,
) -> Result<(Graph, Vec<bool>), Fault> {
    let (mut graph, at_ends) = (original.shell(), if outer.is_some() { Half } else { Single });
    let declared = original.value_infos.iter().chain(&original.inputs).chain(&original.outputs);
    let declared = declared.map(|it| (&*it.name, it)).collect();
    let mut values = Values {
        outer,
        precisions: HashMap::new(),
        names: HashMap::new(),
        wide: HashSet::new(),
        declared,
        nodes: Vec::new(),
    };
    for (index, input) in original.inputs.iter().enumerate() {
        let is_float =
            values.is_declared_float(&input.name).unwrap_or(given.get(index) == Some(&true));
        values.precisions.insert(&input.name, is_float.then_some(at_ends));
    }
    let sparse = original.sparse_initializers.iter().flat_map(|it| &it.values);
    for tensor in original.initializers.iter().chain(sparse) {
        values
            .precisions
            .insert(&tensor.name, (tensor.data_type == DataType::F32).then_some(Single));
    }

    let outputs: HashSet<_> = original.outputs.iter().map(|it| &*it.name).collect();
    for node in &original.nodes {
        let (mut converted, precisions) = values.convert_node(node, builder)?;
        let mut ends = Vec::new();
        for ((name, own), precision) in
            node.outputs.iter().zip(&mut converted.outputs).zip(precisions)
        {
            values.precisions.insert(name, precision);
            values
                .wide
                .extend((precision == Some(Single) && node.op != "Constant").then_some(&**name));
            // An output of the model keeps its name for its F32 form.
            if outer.is_none() && precision == Some(Half) && outputs.contains(&**name) {
                *own = builder.unique(format!("{name}_fp16"));
                values
                    .names
                    .extend([((&**name, Half), own.clone()), ((name, Single), name.clone())]);
                ends.push(cast(own, name.clone(), Single));
            }
        }
        values.nodes.extend([converted].into_iter().chain(ends));
    }

    let are_floats =
        original.outputs.iter().map(|it| values.precision(&it.name).is_some()).collect();
    if outer.is_some() {
        for (output, original) in graph.outputs.iter_mut().zip(&original.outputs) {
            output.name = values.name_in(&original.name, Half, builder);
        }
        graph.inputs.iter_mut().chain(&mut graph.outputs).for_each(ValueInfo::halve);
    }
    let is_half = |it: &&mut ValueInfo| {
        values.precision(&it.name) == Some(Half) && !values.names.contains_key(&(&*it.name, Half))
    };
    graph.value_infos.iter_mut().filter(is_half).for_each(ValueInfo::halve);
    (graph.nodes, graph.initializers) = (values.nodes, original.initializers.clone());
    Ok((graph, are_floats))
}

impl<'a> Values<'a> {
    fn owner(&self, name: &str) -> Option<&Self> {
        std::iter::successors(Some(self), |it| it.outer).find(|it| it.precisions.contains_key(name))
    }

    fn precision(&self, name: &str) -> Option<Precision> {
        self.owner(name)?.precisions[name]
    }

    fn is_declared_float(&self, name: &str) -> Option<bool> {
        Some(self.declared.get(name)?.element_type()?.0 == DataType::F32)
    }

    /// The value in this precision, through a Cast if need be.
    fn name_in(&mut self, name: &'a str, wanted: Precision, builder: &mut Builder) -> Name {
        let Some(own) = self.precision(name) else { return name.into() };
        let known = |precision| {
            let mut graphs = [self, self.owner(name)?].into_iter();
            graphs.find_map(|it| it.names.get(&(name, precision))).cloned()
        };
        let source = known(own).unwrap_or(name.into());
        if let Some(found) = known(wanted).or((own == wanted).then(|| source.clone())) {
            return found;
        }
        let converted =
            builder.unique(format!("{name}_as_{}", if wanted == Half { "fp16" } else { "fp32" }));
        self.nodes.push(cast(&source, converted.clone(), wanted));
        self.names.insert((name, wanted), converted.clone());
        converted
    }

    /// Also gives the precision of each output.
    fn convert_node(
        &mut self,
        original: &'a Node,
        builder: &mut Builder,
    ) -> Result<(Node, Vec<Option<Precision>>), Fault> {
        let is_known = !original.standard_op().is_empty() || original.domain == MICROSOFT_DOMAIN;
        let (op, mut node) = (if is_known { &*original.op } else { "" }, original.clone());
        let is_wide = |name: &Name| self.owner(name).is_some_and(|it| it.wide.contains(&**name));
        let follows_wide = original.inputs.iter().any(is_wide)
            && !is_among(op, IN_F16)
            && original.domain != MICROSOFT_DOMAIN;
        let own = if !is_known || is_among(op, IN_F32) || op == "Constant" || follows_wide {
            Single
        } else {
            Half
        };
        let floats: Vec<_> =
            original.inputs.iter().map(|it| self.precision(it).is_some()).collect();
        for (index, (input, name)) in node.inputs.iter_mut().zip(&original.inputs).enumerate() {
            let wanted = match (op, index) {
                ("Resize" | "GroupNorm" | "SkipGroupNorm", 1 | 2) => Single,
                ("Shape" | "Size" | "Cast", _) => self.precision(name).unwrap_or(own),
                _ => own,
            };
            *input = self.name_in(name, wanted, builder);
        }

        let mut of_subgraph = None;
        for (subgraph, original) in node.subgraphs_mut().zip(original.subgraphs()) {
            let are_floats;
            (*subgraph, are_floats) = convert_graph(original, Some(self), &floats, builder)?;
            // A Loop's body gives its condition first.
            of_subgraph =
                Some(are_floats[usize::from(op == "Loop").min(are_floats.len())..].to_vec());
        }
        let mut precisions = Vec::new();
        for (index, name) in original.outputs.iter().enumerate() {
            let inferred = match &of_subgraph {
                Some(floats) => floats.get(index).copied(),
                None => is_known.then(|| is_float(original, index, &floats)),
            };
            let unknown = || {
                format!(
                    "the type of '{name}', from a {} node, is not stated; run onnx.shape_inference on the model first",
                    original.op
                )
            };
            let is_float = self.is_declared_float(name).or(inferred).ok_or_else(unknown)?;
            // A norm's mean and deviation are F32 whatever it takes in.
            let is_statistic = op.ends_with("LayerNormalization")
                && !op.starts_with("Embed")
                && matches!(index, 1 | 2);
            precisions.push(is_float.then_some(if is_statistic { Single } else { own }));
        }
        Ok((
            if precisions.first() == Some(&Some(Half)) { with_half_attributes(node) } else { node },
            precisions,
        ))
    }
}

/// Whether an output is F32, given which inputs are.
fn is_float(node: &Node, output: usize, inputs: &[bool]) -> bool {
    let input = |index: usize| inputs.get(index) == Some(&true);
    let stated = |name| node.int(name).map(|it| DataType(it) == DataType::F32);
    let is_f32 = |tensor: &Tensor| tensor.data_type == DataType::F32;
    match (&*node.op, output) {
        (op, _) if is_among(op, NEVER_FLOAT) => false,
        ("TopK" | "MaxPool" | "Dropout" | "Unique", 1..) | ("EmbedLayerNormalization", 1) => false,
        ("DynamicQuantizeLinear", _) => output == 1,
        ("Where" | "CastLike" | "DequantizeLinear", _) => input(1),
        ("OneHot" | "GatherBlockQuantized" | "EmbedLayerNormalization", _) => input(2),
        ("Cast", _) => stated("to") == Some(true),
        ("Constant", _) => {
            constant_of(node).map_or(node.attribute("value_floats").is_some(), is_f32)
        }
        ("ConstantOfShape", _) => {
            node.attribute("value").and_then(|it| it.as_tensor()).is_none_or(is_f32)
        }
        ("RandomNormal" | "RandomUniform" | "SequenceEmpty", _) => stated("dtype").unwrap_or(true),
        ("HannWindow" | "HammingWindow" | "BlackmanWindow" | "MelWeightMatrix", _) => {
            stated("output_datatype").unwrap_or(true)
        }
        _ => stated("dtype").unwrap_or(input(0)),
    }
}

/// For the operators that make floats out of no float.
fn with_half_attributes(node: Node) -> Node {
    match node.standard_op() {
        "Cast" => node.with_int("to", DataType::F16.0),
        "SequenceEmpty" => node.with_int("dtype", DataType::F16.0),
        "ConstantOfShape" => {
            let value =
                node.attribute("value").and_then(|it| it.as_tensor()?.numbers()?.first().copied());
            let data = Data::owned(saturated_half(value.unwrap_or(0.0)).to_le_bytes().into());
            node.with_tensor("value", Tensor::new(Name::default(), &[1], DataType::F16, data))
        }
        _ => node,
    }
}

fn cast(input: &str, output: Name, to: Precision) -> Node {
    let mut node = Node::new("Cast", &[input])
        .with_int("to", if to == Half { DataType::F16 } else { DataType::F32 }.0);
    node.outputs.push(output);
    node
}

fn is_among(op: &str, list: &str) -> bool {
    list.split_whitespace().any(|it| it == op)
}
