//! The weights and metadata of an ONNX model. A weight's format is inferred from its reader node.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::weight::{Weight, as_matrix};
use crate::container::onnx::scope::Scope;
use crate::container::onnx::{DataType, Graph, Node, Onnx, OnnxName, OnnxTensor, properties_of};
use crate::format::{Codebook, Minifloat, NBits};
use crate::tensor::{Coded, CodedField, Element, Matrix};

/// What quantizers add to the name of a weight, the longer ones first.
const SUFFIXES: [&str; 8] =
    ["_DQ_Q2", "_DQ_Q4", "_DQ_Q8", "_Q2", "_Q4", "_Q8", "_Bnb4", "_quantized"];

fn source_name(name: &str) -> &str {
    // ONNX Runtime's RTN, k-quant and GPTQ quantizers append the block size, as in `_Q4G32`.
    let without_group =
        name.trim_end_matches(|letter: char| letter.is_ascii_digit()).strip_suffix('G');
    let stem = |suffix| without_group.unwrap_or(name).strip_suffix(suffix);
    SUFFIXES.into_iter().find_map(stem).unwrap_or(name)
}

/// The name of the first named node to read each value.
pub fn reader_names(onnx: &Onnx) -> HashMap<&str, &str> {
    let nodes = onnx.model.graph.with_subgraphs().into_iter().flat_map(|graph| &graph.nodes);
    let mut names = HashMap::new();
    for node in nodes.filter(|node| !node.name.is_empty()) {
        for input in &node.inputs {
            names.entry(&**input).or_insert(&*node.name);
        }
    }
    names
}

pub fn metadata(onnx: &Onnx) -> Map<String, Value> {
    let model = &onnx.model;
    let opset = |domain: &str| format!("opset {domain}").trim_end().to_string();
    let nodes: usize = model.graph.with_subgraphs().iter().map(|graph| graph.nodes.len()).sum();
    let counts = [("ir_version".into(), model.ir_version.into()), ("nodes".into(), nodes.into())];
    let opsets = model.opsets.iter().map(|import| (opset(&import.domain), import.version.into()));
    let properties = properties_of(onnx).into_iter().map(|(key, text)| (key, text.into()));
    counts.into_iter().chain(opsets).chain(properties).collect()
}

pub fn weights(onnx: &Onnx) -> Vec<Weight> {
    let mut readers = Readers::default();
    readers.walk(&onnx.model.graph, None);
    let graphs = onnx.model.graph.with_subgraphs();
    let view = |(name, tensor): (&OnnxName, &OnnxTensor)| {
        let weight = match readers.coded.remove(&tensor.id) {
            Some(weight) => {
                Weight { name: name.to_string(), source_name: source_name(name).into(), ..weight }
            }
            None if readers.parts.contains(&tensor.id) => return None,
            None => plain(name, tensor),
        };
        Some(Weight { rows_are_inputs: readers.rows_are_inputs.get(&tensor.id).copied(), ..weight })
    };
    graphs.into_iter().flat_map(Graph::constants).filter_map(view).collect()
}

fn plain(name: &str, tensor: &OnnxTensor) -> Weight {
    let [rows, columns] = as_matrix(&tensor.shape);
    let values = tensor.data_type.precision().and_then(|precision| {
        Some(Matrix::stored(tensor.raw().ok()?, precision.format(), rows, columns))
    });
    let stem = name.strip_suffix("_as_F16").filter(|_| tensor.data_type == DataType::F16);
    Weight {
        source_name: stem.unwrap_or(name).into(),
        ..Weight::new(name, &tensor.shape, tensor.data_type, tensor.stored_len(), values)
    }
}

/// What the first node to read each tensor says about it, by the tensor's id.
#[derive(Default)]
struct Readers {
    coded: HashMap<usize, Weight>,
    /// Scales and zero points, which are counted with their codes.
    parts: HashSet<usize>,
    rows_are_inputs: HashMap<usize, bool>,
}

/// The tensors of a quantized weight.
#[derive(Clone, Copy)]
struct QuantizedParts<'a> {
    codes: &'a OnnxTensor,
    scales: &'a OnnxTensor,
    zero_points: Option<&'a OnnxTensor>,
}

impl Readers {
    fn walk(&mut self, graph: &Graph, parent: Option<&Scope>) {
        let scope = Scope::new(graph, parent);
        let subtracted: HashMap<_, _> =
            graph.nodes.iter().filter_map(|node| subtracted_constant(node, &scope)).collect();
        for node in &graph.nodes {
            node.subgraphs().for_each(|subgraph| self.walk(subgraph, Some(&scope)));
            let zero_point = node.outputs.first().and_then(|name| subtracted.get(&**name));
            self.read(node, &scope, zero_point.copied());
        }
    }

    /// `subtracted` is the zero point in Sub(Cast(this node's output), zero point), if any.
    fn read<'a>(
        &mut self,
        node: &'a Node,
        scope: &Scope<'a>,
        subtracted: Option<&'a OnnxTensor>,
    ) -> Option<()> {
        let constant = |index| scope.constant(node.input(index)?);
        // By their places among the node's inputs.
        let parts = |codes, scales, zero_points| {
            Some(QuantizedParts {
                codes: constant(codes)?,
                scales: constant(scales)?,
                zero_points: constant(zero_points),
            })
        };
        match &*node.op {
            "MatMulNBits" => self.add_by_rows(parts(1, 2, 3)?, |parts| {
                row_blocks(node, parts, [count(node, "N")?, count(node, "K")?])
            }),
            "GatherBlockQuantized" => self.add_by_rows(parts(0, 2, 3)?, |parts| table(node, parts)),
            "MatMulBnb4" => self.add_by_rows(parts(1, 2, 3)?, |parts| bnb4(node, parts)),
            "DequantizeLinear" => self.add(parts(0, 1, 2)?, |parts| {
                linear(parts, node.int("axis").unwrap_or(1), count(node, "block_size"))
            }),
            "QLinearMatMul" => self.add(parts(3, 4, 5)?, |parts| linear(parts, 1, None)),
            "QAttention" => self.add(parts(1, 4, 7)?, |parts| linear(parts, 1, None)),
            "QLinearConv" => self.add(parts(3, 4, 5)?, |parts| linear(parts, 0, None)),
            "MatMul" | "Gemm" | "MatMulInteger" | "Gather" | "ConvInteger" => {
                let weight_input = if node.op == "Gather" { 0 } else { 1 };
                let operand = scope.operand(node.input(weight_input)?)?;
                let is_product = !matches!(&*node.op, "Gather" | "ConvInteger");
                let sees_inputs_first = is_product && node.int("transB").unwrap_or(0) == 0;
                let rows_are_inputs = sees_inputs_first ^ operand.transposed;
                if node.op != "ConvInteger" {
                    self.rows_are_inputs.entry(operand.tensor.id).or_insert(rows_are_inputs);
                }
                // Later nodes apply the scale, so it is found by `quantize_dynamic`'s naming.
                let stem = operand.name.strip_suffix("_quantized")?;
                let part = |suffix| scope.constant_named(&format!("{stem}_{suffix}"));
                let zero_points = match &*node.op {
                    "MatMulInteger" | "ConvInteger" => constant(3),
                    "Gather" => subtracted.or(part("zero_point")),
                    _ => part("zero_point"),
                };
                let scales = part("scale")?;
                self.add(QuantizedParts { codes: operand.tensor, scales, zero_points }, |parts| {
                    let output_axis = if rows_are_inputs { 1 } else { 0 };
                    linear(parts, output_axis, None)
                })
            }
            _ => None,
        }
    }

    fn add_by_rows(
        &mut self,
        parts: QuantizedParts,
        view: impl Fn(QuantizedParts) -> Option<Weight>,
    ) -> Option<()> {
        self.rows_are_inputs.entry(parts.codes.id).or_insert(false);
        self.add(parts, view)
    }

    fn add(
        &mut self,
        parts: QuantizedParts,
        view: impl Fn(QuantizedParts) -> Option<Weight>,
    ) -> Option<()> {
        if self.coded.contains_key(&parts.codes.id) {
            return None;
        }
        let weight = view(parts)?;
        let side = [parts.scales].into_iter().chain(parts.zero_points);
        let side_bytes: usize =
            side.filter(|tensor| self.parts.insert(tensor.id)).map(OnnxTensor::stored_len).sum();
        let bytes = (parts.codes.stored_len() + side_bytes) as u64;
        self.coded.insert(parts.codes.id, Weight { bytes, ..weight });
        Some(())
    }
}

/// For Sub(Cast(codes), zero point), the name of the codes and the zero point.
fn subtracted_constant<'a>(node: &'a Node, scope: &Scope<'a>) -> Option<(&'a str, &'a OnnxTensor)> {
    let floats = node.input(0).filter(|_| node.standard_op() == "Sub")?;
    let zero_point =
        scope.constant(node.input(1)?).filter(|constant| constant.element_count() == 1)?;
    Some((scope.producer(floats, "Cast")?.input(0)?, zero_point))
}

fn count(node: &Node, attribute: &str) -> Option<usize> {
    usize::try_from(node.int(attribute)?).ok().filter(|count| (1..1 << 40).contains(count))
}

fn element(data_type: DataType) -> Option<Element> {
    let bits = data_type.bits()?;
    Some(match data_type {
        DataType::E4M3 => Element::Level(Minifloat::E4M3.levels()),
        DataType::E5M2 => Element::Level(Minifloat::E5M2.levels()),
        _ if bits > 8 => Element::Float(data_type.precision()?),
        _ if data_type == DataType::integer(bits, true) => Element::twos_complement(bits),
        _ if data_type == DataType::integer(bits, false) => Element::counting_from(0, bits),
        _ => return None,
    })
}

fn field(tensor: &OnnxTensor, shared: [usize; 2], columns: usize) -> Option<CodedField> {
    let row_len = columns.div_ceil(shared[1]);
    Some(CodedField::new(tensor.raw().ok()?, element(tensor.data_type)?, shared, row_len))
}

fn view(shape: &[usize], type_name: impl ToString, coded: Coded) -> Option<Weight> {
    Some(Weight::new("", shape, type_name, 0, Some(Matrix::coded(coded)?)))
}

/// MatMulNBits's layout: rows of codes are padded to whole blocks, and zero points to whole bytes.
fn row_blocks(
    node: &Node,
    parts: QuantizedParts,
    size @ [_, columns]: [usize; 2],
) -> Option<Weight> {
    let bits = Some(count(node, "bits").unwrap_or(4)).filter(|bits| [2, 4, 8].contains(bits))?;
    let group_len = count(node, "block_size")?;
    let symmetric = parts.zero_points.is_none();
    let groups = columns.div_ceil(group_len);
    let packed = |tensor: &OnnxTensor, least, shared, row_len| {
        Some(CodedField::new(
            tensor.raw().ok()?,
            Element::counting_from(least, bits),
            shared,
            row_len,
        ))
    };
    let least = if symmetric { -1 << (bits - 1) } else { 0 };
    let codes = packed(parts.codes, least, [1, 1], groups * group_len)?;
    let scale = parts.scales.data_type.precision()?;
    let shared = [1, group_len];
    let mut coded = Coded::new(size, codes, field(parts.scales, shared, columns)?, scale);
    if let Some(zero_points) = parts.zero_points {
        coded.zero_points = Some(match zero_points.data_type {
            DataType::U8 => packed(zero_points, 0, shared, groups.next_multiple_of(8 / bits))?,
            _ => field(zero_points, shared, columns)?,
        });
    }
    view(&size, NBits { bits, group_len, symmetric, scale, standard: false }, coded)
}

/// GatherBlockQuantized's table, which as uint8 has MatMulNBits's layout.
fn table(node: &Node, parts: QuantizedParts) -> Option<Weight> {
    if parts.codes.data_type != DataType::U8 {
        return linear(parts, node.int("quantize_axis").unwrap_or(1), count(node, "block_size"));
    }
    let [rows, bytes] = as_matrix(&parts.codes.shape);
    row_blocks(node, parts, [rows, bytes * 8 / count(node, "bits").unwrap_or(4)])
}

fn bnb4(node: &Node, parts: QuantizedParts) -> Option<Weight> {
    let codebook = if node.int("quant_type")? == 0 { Codebook::Fp4 } else { Codebook::Nf4 };
    let size @ [_, columns] = [count(node, "N")?, count(node, "K")?];
    let precision = parts.scales.data_type.precision()?;
    let codes = CodedField::flat(
        parts.codes.raw().ok()?,
        Element::HighFirst(codebook.levels()),
        columns,
        1,
    );
    let run = count(node, "block_size")?;
    let scales =
        CodedField::flat(parts.scales.raw().ok()?, Element::Float(precision), columns, run);
    view(&size, codebook.name(), Coded::new(size, codes, scales, precision))
}

/// DequantizeLinear's layouts: per tensor, per axis, or blocked along `axis`.
fn linear(parts: QuantizedParts, axis: i64, block_len: Option<usize>) -> Option<Weight> {
    let QuantizedParts { codes, scales, zero_points } = parts;
    let size @ [rows, columns] = as_matrix(&codes.shape);
    let rank = codes.shape.len();
    let shared = match (axis.checked_rem_euclid(rank as i64)?, block_len) {
        _ if codes.element_count() == 0 => return None,
        _ if scales.element_count() == 1 => size,
        (0, None) if rank > 1 => [1, columns],
        (1, None) if rank == 2 => [rows, 1],
        (0, Some(len)) if rank == 2 => [len, 1],
        (1, Some(len)) if rank == 2 => [1, len],
        _ => return None,
    };
    let precision = scales.data_type.precision()?;
    let mut coded = Coded::new(
        size,
        field(codes, [1, 1], columns)?,
        field(scales, shared, columns)?,
        precision,
    );
    if let Some(zero_points) = zero_points {
        let shared = if zero_points.element_count() == 1 { size } else { shared };
        coded.zero_points = Some(field(zero_points, shared, columns)?);
    }
    let blocks = block_len.map(|len| format!("-{len}")).unwrap_or_default();
    view(&codes.shape, format!("{}{blocks}", codes.data_type), coded)
}
