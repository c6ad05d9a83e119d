//! The quantized forms of weights: each is encoded and stored once, however many nodes read it.

use std::collections::HashMap;
use std::sync::Arc;

use super::builder::Builder;
use crate::container::Fault;
use crate::container::onnx::scope::Weight;
use crate::container::onnx::{Data, DataType, Tensor};
use crate::engine::{Destination, Encoding, Task};
use crate::export::stored::{Content, GivenScales, Part, Stored};
use crate::export::summary::PlannedTensor;
use crate::format::{Code, Field, Format, Minifloat, NBits, Order, Packing, Plane, RowScale, Rtn};
use crate::io::Span;
use crate::tensor::Matrix;

/// A weight as a matrix whose blocks run along its rows: [N, K] for a MatMul.
#[derive(Clone, Copy)]
pub struct WeightRows<'a> {
    pub tensor: &'a Tensor,
    pub name: &'a str,
    pub rows: usize,
    pub columns: usize,
    pub order: Order,
}

impl<'a> WeightRows<'a> {
    /// Cuts a weight, as its node sees it, into `rows` rows. A Conv kernel's later axes are
    /// flattened into columns, and leading axes of 1 are ignored.
    pub fn rows_of(weight: Weight<'a>, rows: usize) -> Self {
        let order = if weight.transposed { Order::ColumnMajor } else { Order::RowMajor };
        Self {
            tensor: weight.tensor,
            name: weight.name,
            rows,
            columns: weight.tensor.element_count() / rows,
            order,
        }
    }
}

/// The names of the initializers that hold a weight.
#[derive(Clone)]
pub struct Operands {
    pub codes: String,
    pub shape: Vec<usize>,
    pub order: Order,
    pub scales: String,
    /// Empty if there are none.
    pub zero_points: String,
}

/// How the rows of an 8-bit weight get their scales.
pub enum Scaling {
    Measured { shared: bool },
    Given(Arc<[RowScale]>),
}

/// Identifies one quantized form of a tensor.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    tensor: usize,
    rows: usize,
    order: Order,
    format: Format,
    given_scales: Vec<u32>,
}

/// The index of a [`Data::Planned`], and an offset within it.
type Place = [usize; 2];

#[derive(Default)]
pub struct Store {
    stored: HashMap<Key, Operands>,
    /// Each weight with its given scales, if any.
    weights: Vec<(Stored<Place>, GivenScales)>,
    /// The F32 values that become F16, and the index of each one's [`Data::Planned`].
    halves: Vec<(Span, usize)>,
    planned_count: usize,
    /// What became of each weight, with the id of its source.
    pub report: Vec<(usize, PlannedTensor)>,
}

/// The initializers of one weight while they are being made.
struct Draft<'a> {
    lines: WeightRows<'a>,
    format: Format,
    parts: Vec<Part<Place>>,
    bytes: usize,
}

impl Store {
    /// MatMulNBits's B as [N, blocks, bytes], or with [`NBits::standard`] DequantizeLinear's input
    /// in the source's shape. `flat_rows` gives GatherBlockQuantized's [N, blocks · bytes] instead.
    pub fn nbits(
        &mut self,
        builder: &mut Builder,
        lines: WeightRows,
        nbits: NBits,
        scale_type: DataType,
        flat_rows: bool,
    ) -> Result<Operands, Fault> {
        let format = Format::NBits(nbits);
        let key = Key::new(&lines, format, &[]);
        if let Some(stored) = self.stored.get(&key) {
            return Ok(stored.clone());
        }
        let (rows, groups) = (lines.rows, lines.columns.div_ceil(nbits.group_len));
        let (packing, code_type, [code_shape, scale_shape, zero_point_shape]) = if nbits.standard {
            let shapes =
                [lines.columns, groups, groups].map(|columns| shape_in(lines.order, rows, columns));
            (Packing::Flat(lines.order), DataType::integer(nbits.bits, nbits.symmetric), shapes)
        } else {
            let bytes = nbits.code_bytes();
            let codes =
                if flat_rows { vec![rows, groups * bytes] } else { vec![rows, groups, bytes] };
            let zero_points = vec![rows, (groups * nbits.bits).div_ceil(8)];
            (Packing::PaddedRows, DataType::U8, [codes, vec![rows, groups], zero_points])
        };

        let mut draft = Draft { lines, format, parts: Vec::new(), bytes: 0 };
        let mut add = |field, suffix: &str, shape: &[usize], data_type| {
            let data = self.add_plane(&mut draft, Plane { field, packing });
            builder.tensor(format!("{}_{suffix}", lines.name), shape, data_type, data)
        };
        let stored = Operands {
            codes: add(Field::Codes, &format!("Q{}", nbits.bits), &code_shape, code_type),
            scales: add(Field::Scales, "scales", &scale_shape, scale_type),
            zero_points: match nbits.symmetric {
                true => String::new(),
                false => add(Field::ZeroPoints, "zero_points", &zero_point_shape, code_type),
            },
            shape: code_shape,
            order: lines.order,
        };
        self.finish(key, draft, None, stored)
    }

    /// MatMulBnb4's inputs: two codes to a byte, and an absmax for each block.
    pub fn bnb4(
        &mut self,
        builder: &mut Builder,
        lines: WeightRows,
        rtn: Rtn,
        scale_type: DataType,
    ) -> Result<Operands, Fault> {
        let format = Format::Rtn(rtn);
        let key = Key::new(&lines, format, &[]);
        if let Some(stored) = self.stored.get(&key) {
            return Ok(stored.clone());
        }
        let mut draft = Draft { lines, format, parts: Vec::new(), bytes: 0 };
        let count = lines.rows * lines.columns;
        let mut add = |field, suffix: &str, len: usize, data_type| {
            let data = self
                .add_plane(&mut draft, Plane { field, packing: Packing::Flat(Order::RowMajor) });
            builder.tensor(format!("{}_{suffix}", lines.name), &[len], data_type, data)
        };
        let stored = Operands {
            codes: add(Field::Codes, "Bnb4", count / 2, DataType::U8),
            scales: add(Field::Scales, "absmax", count / rtn.group_len(), scale_type),
            zero_points: String::new(),
            shape: vec![count / 2],
            order: lines.order,
        };
        self.finish(key, draft, None, stored)
    }

    /// int8, uint8 or fp8 codes. If they are already stored in the other order, that copy is
    /// returned, and the caller transposes it.
    pub fn eight_bit(
        &mut self,
        builder: &mut Builder,
        lines: WeightRows,
        format: Format,
        scaling: Scaling,
        order: Order,
        shape: &[usize],
    ) -> Result<Operands, Fault> {
        let key = Key::new(
            &lines,
            format,
            if let Scaling::Given(scales) = &scaling { scales } else { &[] },
        );
        if let Some(stored) = self.stored.get(&key) {
            return Ok(stored.clone());
        }
        let mut draft = Draft { lines, format, parts: Vec::new(), bytes: 0 };
        let data = self
            .add_plane(&mut draft, Plane { field: Field::Codes, packing: Packing::Flat(order) });
        let code_type = match format {
            Format::Rtn(Rtn { code: Code::Float(Minifloat::E4M3), .. }) => DataType::E4M3,
            Format::Rtn(_) => DataType::E5M2,
            _ => DataType::integer(8, matches!(format, Format::Int8 { signed: true, .. })),
        };
        let codes = builder.tensor(format!("{}_quantized", lines.name), shape, code_type, data);

        let (row_scales, scales) = match scaling {
            Scaling::Given(scales) => (Some(scales), String::new()),
            Scaling::Measured { shared } => {
                let shape = if shared { vec![] } else { vec![lines.rows] };
                let len = 4 * shape.iter().product::<usize>();
                let data = self.add_part(&mut draft, Content::RowScales { shared }, len);
                let name =
                    builder.tensor(format!("{}_scale", lines.name), &shape, DataType::F32, data);
                (None, name)
            }
        };
        let stored =
            Operands { codes, shape: shape.into(), order, scales, zero_points: String::new() };
        self.finish(key, draft, row_scales, stored)
    }

    /// An LSTM's weight of [directions, N, K] as codes of [directions, K, N].
    pub fn by_direction(
        &mut self,
        builder: &mut Builder,
        weight: Weight,
        format: Format,
        shared: bool,
    ) -> Result<Operands, Fault> {
        let (Weight { tensor, name, .. }, shape) = (weight, &weight.tensor.shape);
        let [directions, rows, columns] = [shape[0], shape[1], shape[2]];
        // No other reader has it in no rows.
        let key = Key {
            tensor: tensor.id,
            rows: 0,
            order: Order::ColumnMajor,
            format,
            given_scales: Vec::new(),
        };
        if let Some(stored) = self.stored.get(&key) {
            return Ok(stored.clone());
        }
        let lines = WeightRows::rows_of(weight, directions * rows);
        let (mut draft, scale_shape) = (
            Draft { lines, format, parts: Vec::new(), bytes: 0 },
            &shape[..if shared { 1 } else { 2 }],
        );
        let (plane, scale_bytes) = (
            Plane { field: Field::Codes, packing: Packing::Flat(Order::ColumnMajor) },
            4 * scale_shape.iter().product::<usize>(),
        );
        let (codes, scales) = (
            self.add_plane(&mut draft, plane),
            self.add_part(&mut draft, Content::RowScales { shared }, scale_bytes),
        );
        let code_type = DataType::integer(8, matches!(format, Format::Int8 { signed: true, .. }));
        let shape = vec![directions, columns, rows];
        let codes = builder.tensor(format!("{name}_quantized"), &shape, code_type, codes);
        let scales = builder.tensor(format!("{name}_scale"), scale_shape, DataType::F32, scales);
        let stored = Operands {
            codes,
            shape,
            order: Order::ColumnMajor,
            scales,
            zero_points: String::new(),
        };
        let stored = self.finish(key, draft, None, stored)?;

        // Each direction is transposed by itself.
        let Some((Stored { matrix, parts, .. }, _)) = self.weights.pop() else { return Ok(stored) };
        for direction in 0..directions {
            let parts = vec![
                Part::new([parts[0].header[0], direction * rows * columns], Content::Plane(plane)),
                Part::new(
                    [parts[1].header[0], direction * scale_bytes / directions],
                    Content::RowScales { shared },
                ),
            ];
            let matrix = matrix.slice(direction * rows..(direction + 1) * rows);
            self.weights
                .push((Stored { name: name.into(), matrix, format: Some(format), parts }, None));
        }
        Ok(stored)
    }

    /// The name of an F32 constant's values as F16.
    pub fn half(
        &mut self,
        builder: &mut Builder,
        name: &str,
        tensor: &Tensor,
    ) -> Result<String, Fault> {
        let values = tensor.raw()?;
        Ok(builder.once(format!("F16 of {} {name}", tensor.id), |builder| {
            let (index, len) = (self.planned_count, 2 * tensor.element_count());
            self.planned_count += 1;
            self.halves.push((values, index));
            let half = builder.tensor(
                format!("{name}_as_F16"),
                &tensor.shape,
                DataType::F16,
                Data::Planned { index, len },
            );
            let (from, to, reason) = ("F32".into(), "F16".into(), "cast".into());
            let (name, shape) = (name.into(), tensor.shape.clone());
            self.report.push((
                tensor.id,
                PlannedTensor {
                    name,
                    shape,
                    from,
                    to,
                    quantized: false,
                    bytes: len as u64,
                    reason,
                },
            ));
            half
        }))
    }

    /// Frees what only the rewrite has needed.
    pub fn keep_only_tasks(&mut self) {
        (self.stored, self.report) = Default::default();
    }

    /// `place_of` maps the index of a [`Data::Planned`] to its place in the output files, if it has any bytes there.
    pub fn into_tasks(self, place_of: impl Fn(usize) -> Option<Destination>) -> Vec<Task> {
        let Self { weights, halves, .. } = self;
        let tasks = |(mut stored, scales): (Stored<Place>, _)| {
            for Part { header: [index, offset], destination, .. } in &mut stored.parts {
                *destination =
                    place_of(*index).expect("a weight's parts are in the model").after(*offset);
            }
            stored.tasks(&stored.matrix, scales)
        };
        let half = |(values, index): (Span, usize)| {
            let encoding = Encoding::blocks(Format::I16, None, place_of(index)?);
            (!values.range.is_empty())
                .then(|| Task::new(String::new(), Matrix::saturated_halves(values), encoding))
        };
        weights.into_iter().flat_map(tasks).chain(halves.into_iter().filter_map(half)).collect()
    }

    fn add_part(&mut self, draft: &mut Draft, content: Content, len: usize) -> Data {
        let index = self.planned_count;
        self.planned_count += 1;
        draft.bytes += len;
        draft.parts.push(Part::new([index, 0], content));
        Data::Planned { index, len }
    }

    fn add_plane(&mut self, draft: &mut Draft, plane: Plane) -> Data {
        let len = plane.bytes(draft.format, draft.lines.rows, draft.lines.columns);
        self.add_part(draft, Content::Plane(plane), len)
    }

    fn finish(
        &mut self,
        key: Key,
        draft: Draft,
        row_scales: GivenScales,
        stored: Operands,
    ) -> Result<Operands, Fault> {
        let Draft {
            lines: WeightRows { tensor, name, rows, columns, order },
            format: to,
            mut parts,
            bytes,
        } = draft;
        let format =
            tensor.data_type.format().ok_or(Fault::of_tensor(name, "has no readable type"))?;
        let matrix = match order {
            Order::RowMajor => Matrix::stored(tensor.raw()?, format, rows, columns),
            Order::ColumnMajor => Matrix::stored(tensor.raw()?, format, columns, rows).transposed(),
        };
        parts.shrink_to_fit();
        self.weights
            .push((Stored { name: name.into(), matrix, format: Some(to), parts }, row_scales));
        let planned = PlannedTensor {
            name: name.into(),
            shape: tensor.shape.clone(),
            from: tensor.data_type.to_string(),
            to: to.to_string(),
            quantized: true,
            bytes: bytes as u64,
            reason: format!("stored as {}", stored.codes),
        };
        self.report.push((tensor.id, planned));
        self.stored.insert(key, stored.clone());
        Ok(stored)
    }
}

impl Key {
    fn new(lines: &WeightRows, format: Format, given_scales: &[RowScale]) -> Self {
        let given_scales = bytemuck::cast_slice(given_scales).into();
        Self { tensor: lines.tensor.id, rows: lines.rows, order: lines.order, format, given_scales }
    }
}

pub fn shape_in(order: Order, rows: usize, columns: usize) -> Vec<usize> {
    match order {
        Order::RowMajor => vec![rows, columns],
        Order::ColumnMajor => vec![columns, rows],
    }
}
