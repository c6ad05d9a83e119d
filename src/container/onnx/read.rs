//! Parses a model. The field numbers are those of `onnx.proto`.

use std::ops::Range;
use std::sync::Arc;

use super::external::{DataFiles, Reference};
use super::*;
use crate::container::protobuf::WireValue::{Bytes, Fixed32, Varint};
use crate::container::protobuf::{Wire, WireField};
use crate::container::{Fault, Problem};
use crate::error::Result;

/// Protobuf's own readers stop at 100 nested messages, and each nested graph takes three.
const DEEPEST_GRAPH: usize = 32;
/// A parsed message takes far more memory than its bytes do, so both are bounded.
const MOST_MESSAGES: usize = 1 << 22;
const MOST_FIELDS: usize = 1 << 25;
const MOST_ELEMENTS: usize = 1 << 48;

/// A protobuf has no magic number, but every writer starts a model with its IR version.
pub fn looks_like_onnx(bytes: &[u8]) -> bool {
    matches!(bytes, [0x08] | [0x08, 1..=0x7f, ..])
}

pub fn read(file: Arc<Source>) -> Result<Onnx> {
    let data_files = DataFiles::new(file.path());
    let mut parser =
        Parser { file: &file, data_files, depth: 0, messages: 0, fields: 0, released: 0 };
    let model = parser.model().map_err(|fault| fault.in_file(file.path()))?;
    let data_files = parser.data_files.sources();
    Ok(Onnx { file, data_files, model })
}

struct Parser<'a> {
    file: &'a Arc<Source>,
    data_files: DataFiles<'a>,
    depth: usize,
    messages: usize,
    fields: usize,
    /// The mapped pages before this offset have been released.
    released: usize,
}

/// Whether a field was parsed. If not, its bytes are kept to be written back.
type IsParsed = Result<bool, Fault>;

impl Parser<'_> {
    /// Calls `take` on each field of a message, and returns the fields that it did not parse.
    fn message(
        &mut self,
        range: Range<usize>,
        mut take: impl FnMut(&mut Self, &WireField) -> IsParsed,
    ) -> Result<Unknown, Fault> {
        self.messages += 1;
        let mut wire = Wire::new(self.file, range);
        let mut unknown = Vec::new();
        while let Some(field) = wire.field()? {
            self.fields += 1;
            if self.messages > MOST_MESSAGES || self.fields > MOST_FIELDS {
                return Err(format!(
                    "it exceeds the limit of {MOST_MESSAGES} messages or {MOST_FIELDS} fields"
                )
                .into());
            }
            if !take(self, &field)? {
                self.keep(&mut unknown, &field);
            }
        }
        Ok(unknown.into())
    }

    fn keep(&self, spans: &mut Vec<Span>, field: &WireField) {
        match spans.last_mut() {
            Some(last) if last.range.end == field.range.start => last.range.end = field.range.end,
            _ => spans.push(self.span(&field.range)),
        }
    }

    fn span(&self, range: &Range<usize>) -> Span {
        Span { source: self.file.clone(), range: range.clone() }
    }

    fn text(&self, range: &Range<usize>) -> Result<OnnxName, Problem> {
        let text = str::from_utf8(&self.file[range.clone()]);
        text.map(Into::into).map_err(|_| format!("the name at byte {} is not UTF-8", range.start))
    }

    fn model(&mut self) -> Result<OnnxModel, Fault> {
        let mut model = OnnxModel::default();
        let mut graphs = 0;
        model.unknown = self.message(0..self.file.len(), |parser, field| {
            match (field.number, &field.value) {
                (1, Varint(version)) => model.ir_version = *version,
                (7, Bytes(range)) => (model.graph, graphs) = (parser.graph(range)?, graphs + 1),
                (8, Bytes(range)) => model.opsets.push(parser.opset(range)?),
                (25, Bytes(range)) => model.functions.push(parser.function(range)?),
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        if graphs != 1 || model.opsets.is_empty() {
            return Err(
                "the file is truncated or damaged: a model needs one graph and an opset".into()
            );
        }
        Ok(model)
    }

    fn opset(&mut self, range: &Range<usize>) -> Result<Opset, Fault> {
        let mut opset = Opset::default();
        opset.unknown = self.message(range.clone(), |parser, field| {
            match (field.number, &field.value) {
                (1, Bytes(range)) => opset.domain = parser.text(range)?,
                (2, Varint(version)) => opset.version = *version,
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        Ok(opset)
    }

    fn function(&mut self, range: &Range<usize>) -> Result<Function, Fault> {
        let mut nodes = Vec::new();
        let unknown = self.message(range.clone(), |parser, field| {
            let (7, Bytes(range)) = (field.number, &field.value) else { return Ok(false) };
            nodes.push(parser.node(range)?);
            Ok(true)
        })?;
        Ok(Function { nodes, unknown })
    }

    fn graph(&mut self, range: &Range<usize>) -> Result<Graph, Fault> {
        self.depth += 1;
        if self.depth > DEEPEST_GRAPH {
            return Err(format!("its graphs nest more than {DEEPEST_GRAPH} deep").into());
        }
        let mut graph = Graph::default();
        graph.unknown = self.message(range.clone(), |parser, field| {
            match (field.number, &field.value) {
                (1, Bytes(range)) => graph.nodes.push(parser.node(range)?),
                (5, Bytes(range)) => graph.initializers.push(parser.tensor(range)?),
                (11, Bytes(range)) => graph.inputs.push(parser.value_info(range)?),
                (12, Bytes(range)) => graph.outputs.push(parser.value_info(range)?),
                (13, Bytes(range)) => graph.value_infos.push(parser.value_info(range)?),
                (15, Bytes(range)) => graph.sparse_initializers.push(parser.sparse_tensor(range)?),
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        self.depth -= 1;
        Ok(graph)
    }

    fn value_info(&mut self, range: &Range<usize>) -> Result<ValueInfo, Fault> {
        let mut name = OnnxName::default();
        let unknown = self.message(range.clone(), |parser, field| {
            let (1, Bytes(range)) = (field.number, &field.value) else { return Ok(false) };
            name = parser.text(range)?;
            Ok(true)
        })?;
        Ok(ValueInfo { name, unknown })
    }

    fn node(&mut self, range: &Range<usize>) -> Result<Node, Fault> {
        let mut node = Node::default();
        node.unknown = self.message(range.clone(), |parser, field| {
            match (field.number, &field.value) {
                (1, Bytes(range)) => node.inputs.push(parser.text(range)?),
                (2, Bytes(range)) => node.outputs.push(parser.text(range)?),
                (3, Bytes(range)) => node.name = parser.text(range)?,
                (4, Bytes(range)) => node.op = parser.text(range)?,
                (5, Bytes(range)) => node.attributes.push(parser.attribute(range)?),
                (7, Bytes(range)) => node.domain = parser.text(range)?,
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        node.inputs.shrink_to_fit();
        node.outputs.shrink_to_fit();
        Ok(node)
    }

    fn attribute(&mut self, range: &Range<usize>) -> Result<Attribute, Fault> {
        let mut name = OnnxName::default();
        let mut fields = Fields::default();
        let mut is_scalar = true;
        fields.unknown = self.message(range.clone(), |parser, field| {
            is_scalar &= [1, 3, 20].contains(&field.number);
            match (field.number, &field.value) {
                (1, Bytes(range)) => name = parser.text(range)?,
                (2, Fixed32(bytes)) => fields.float = Some(f32::from_le_bytes(*bytes)),
                (3, Varint(value)) => fields.int = Some(*value),
                (5, Bytes(range)) => fields.tensor = Some(parser.tensor(range)?.into()),
                (6, Bytes(range)) => fields.graph = Some(parser.graph(range)?.into()),
                (8, _) => parser.integers(field, &mut fields.ints)?,
                (10, Bytes(range)) => fields.tensors.push(parser.tensor(range)?),
                (11, Bytes(range)) => fields.graphs.push(parser.graph(range)?),
                (20, Varint(kind)) => fields.kind = Some(*kind),
                (22, Bytes(range)) => {
                    fields.sparse_tensor = Some(parser.sparse_tensor(range)?.into())
                }
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        if name == "value_float" {
            let data = TensorData::owned(fields.float.unwrap_or(0.0).to_le_bytes().into());
            fields.float_tensor =
                Some(OnnxTensor::new(OnnxName::default(), &[], DataType::F32, data).into());
        }
        let is_int = is_scalar && fields.kind == Some(INT) && fields.unknown.is_empty();
        let value = fields
            .int
            .filter(|_| is_int)
            .map_or_else(|| AttributeValue::Other(fields.into()), AttributeValue::Int);
        Ok(Attribute { name, value })
    }

    fn integers(&mut self, field: &WireField, values: &mut Vec<i64>) -> Result<(), Problem> {
        // Each byte of a packed field may be an element, so each counts against the field limit.
        self.fields += field.range.len();
        if self.fields > MOST_FIELDS {
            return Err(format!("it exceeds the limit of {MOST_FIELDS} fields"));
        }
        field.value.for_each_integer(self.file, |value| values.push(value))
    }

    fn sparse_tensor(&mut self, range: &Range<usize>) -> Result<SparseTensor, Fault> {
        let mut sparse = SparseTensor::default();
        sparse.unknown = self.message(range.clone(), |parser, field| {
            match (field.number, &field.value) {
                (1, Bytes(range)) => sparse.values = Some(parser.tensor(range)?),
                (2, Bytes(range)) => sparse.indices = Some(parser.tensor(range)?),
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        Ok(sparse)
    }

    fn tensor(&mut self, range: &Range<usize>) -> Result<OnnxTensor, Fault> {
        let mut tensor = OnnxTensor { id: range.start, ..OnnxTensor::default() };
        let mut dimensions = Vec::new();
        let mut typed = Vec::new();
        let mut raw = None;
        let mut reference = Reference::default();
        let mut is_external = false;
        tensor.unknown = self.message(range.clone(), |parser, field| {
            match (field.number, &field.value) {
                (1, _) => parser.integers(field, &mut dimensions)?,
                (2, Varint(code)) => tensor.data_type = DataType(*code),
                (4..=7 | 10 | 11, _) => parser.keep(&mut typed, field),
                (8, Bytes(range)) => tensor.name = parser.text(range)?,
                (9, Bytes(range)) => raw = Some(parser.span(range)),
                (13, Bytes(range)) => parser.external_entry(range, &mut reference)?,
                (14, Varint(location)) => is_external = *location == 1,
                _ => return Ok(false),
            }
            Ok(true)
        })?;

        let name = &tensor.name;
        tensor.shape = dimensions.iter().map(|&len| len as usize).collect();
        // A zero counts as one, or it would hide absurd dimensions beside it.
        if tensor.shape.iter().fold(1, |product: usize, &len| product.saturating_mul(len.max(1)))
            > MOST_ELEMENTS
        {
            return Err(Fault::of_tensor(
                name,
                format!("claims the impossible shape {dimensions:?}"),
            ));
        }
        if is_external {
            let resolved = self.data_files.resolve(&reference, tensor.raw_len());
            raw = Some(resolved.map_err(|problem| {
                Fault::naming(name, format!("the external data of tensor '{name}' {problem}"))
            })?);
        }
        if raw.as_ref().zip(tensor.raw_len()).is_some_and(|(raw, len)| raw.range.len() != len) {
            return Err(Fault::of_tensor(name, "does not hold the values that its shape claims"));
        }
        tensor.data = raw.map_or(TensorData::Typed(typed.into()), TensorData::Raw);

        // Reading a few bytes of each tensor maps the pages around them, which adds up.
        if range.end > self.released + (8 << 20) {
            self.file.release(self.released..range.end);
            self.released = range.end;
        }
        Ok(tensor)
    }

    fn external_entry(
        &mut self,
        range: &Range<usize>,
        reference: &mut Reference,
    ) -> Result<(), Fault> {
        let (mut key, mut value) = <(OnnxName, OnnxName)>::default();
        self.message(range.clone(), |parser, field| {
            match (field.number, &field.value) {
                (1, Bytes(range)) => key = parser.text(range)?,
                (2, Bytes(range)) => value = parser.text(range)?,
                _ => return Ok(false),
            }
            Ok(true)
        })?;
        match &*key {
            "location" => reference.location = value.into(),
            "offset" => reference.offset = Some(value.into()),
            "length" => reference.length = Some(value.into()),
            _ => {}
        }
        Ok(())
    }
}
