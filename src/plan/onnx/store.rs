//! The quantized forms of weights: each is encoded and stored once, however many nodes read it.

use std::collections::HashMap;
use std::sync::Arc;

use super::builder::Builder;
use crate::container::Fault;
use crate::container::onnx::scope::Weight;
use crate::container::onnx::{Data, DataType, Tensor};
use crate::engine::{Destination, Encoding, RowScales, Task};
use crate::format::{Code, Field, Format, Minifloat, NBits, Order, Packing, Plane, RowScale, Rtn};
use crate::plan::PlannedTensor;
use crate::tensor::Matrix;

/// A weight as a matrix whose rows are the direction in which scales are shared.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub tensor: &'a Tensor,
    pub name: &'a str,
    pub rows: usize,
    pub columns: usize,
    pub order: Order,
}

impl<'a> Lines<'a> {
    /// The rows of a weight as its node sees it. All axes after the first count as one, except
    /// that axes of length one may come before a matrix.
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
pub struct Stored {
    pub codes: String,
    pub shape: Vec<usize>,
    pub order: Order,
    pub scales: String,
    /// Empty if there are none.
    pub zero_points: String,
}

/// How the rows of [`Format::Int8`] get their scales.
pub enum Scaling {
    Measured { shared: bool },
    Given(Arc<[RowScale]>),
}

/// What tells two forms of one tensor apart.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    tensor: usize,
    rows: usize,
    order: Order,
    format: Format,
    given_scales: Vec<u32>,
}

#[derive(Default)]
pub struct Store {
    stored: HashMap<Key, Stored>,
    /// Until the model is laid out, a destination's `file` is the number of a planned tensor.
    pub tasks: Vec<Task>,
    planned_count: usize,
    /// What became of each weight, with the id of its source.
    pub report: Vec<(usize, PlannedTensor)>,
}

/// The initializers of one weight while they are being made.
struct Draft<'a> {
    lines: Lines<'a>,
    format: Format,
    planes: Vec<(Plane, Destination)>,
    bytes: usize,
}

impl Store {
    /// Blocks as MatMulNBits holds them or, for a standard format, in the shape of the source.
    /// `flat_rows` merges the last two axes of the former, as GatherBlockQuantized wants.
    pub fn nbits(
        &mut self,
        builder: &mut Builder,
        lines: Lines,
        nbits: NBits,
        scale_type: DataType,
        flat_rows: bool,
    ) -> Result<Stored, Fault> {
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

        let mut draft = Draft { lines, format, planes: Vec::new(), bytes: 0 };
        let mut add = |field, suffix: &str, shape: &[usize], data_type| {
            let data = self.add_plane(&mut draft, Plane { field, packing });
            builder.tensor(format!("{}_{suffix}", lines.name), shape, data_type, data)
        };
        let stored = Stored {
            codes: add(Field::Codes, &format!("Q{}", nbits.bits), &code_shape, code_type),
            scales: add(Field::Scales, "scales", &scale_shape, scale_type),
            zero_points: match nbits.symmetric {
                true => String::new(),
                false => add(Field::ZeroPoints, "zero_points", &zero_point_shape, code_type),
            },
            shape: code_shape,
            order: lines.order,
        };
        self.finish(key, draft, RowScales::None, stored)
    }

    /// Blocks as MatMulBnb4 holds them.
    pub fn levels(
        &mut self,
        builder: &mut Builder,
        lines: Lines,
        rtn: Rtn,
        scale_type: DataType,
    ) -> Result<Stored, Fault> {
        let format = Format::Rtn(rtn);
        let key = Key::new(&lines, format, &[]);
        if let Some(stored) = self.stored.get(&key) {
            return Ok(stored.clone());
        }
        let mut draft = Draft { lines, format, planes: Vec::new(), bytes: 0 };
        let count = lines.rows * lines.columns;
        let mut add = |field, suffix: &str, len: usize, data_type| {
            let data = self
                .add_plane(&mut draft, Plane { field, packing: Packing::Flat(Order::RowMajor) });
            builder.tensor(format!("{}_{suffix}", lines.name), &[len], data_type, data)
        };
        let stored = Stored {
            codes: add(Field::Codes, "Bnb4", count / 2, DataType::U8),
            scales: add(Field::Scales, "absmax", count / rtn.group_len(), scale_type),
            zero_points: String::new(),
            shape: vec![count / 2],
            order: lines.order,
        };
        self.finish(key, draft, RowScales::None, stored)
    }

    /// One byte for each weight. A form that is already stored in the other order is reused, and
    /// the caller transposes it.
    pub fn scaled(
        &mut self,
        builder: &mut Builder,
        lines: Lines,
        format: Format,
        scaling: Scaling,
        order: Order,
        shape: &[usize],
    ) -> Result<Stored, Fault> {
        let key = Key::new(
            &lines,
            format,
            if let Scaling::Given(scales) = &scaling { scales } else { &[] },
        );
        if let Some(stored) = self.stored.get(&key) {
            return Ok(stored.clone());
        }
        let mut draft = Draft { lines, format, planes: Vec::new(), bytes: 0 };
        let data = self
            .add_plane(&mut draft, Plane { field: Field::Codes, packing: Packing::Flat(order) });
        let code_type = match format {
            Format::Rtn(Rtn { code: Code::Float(Minifloat::E4M3), .. }) => DataType::E4M3,
            Format::Rtn(_) => DataType::E5M2,
            _ => DataType::integer(8, matches!(format, Format::Int8 { signed: true, .. })),
        };
        let codes = builder.tensor(format!("{}_quantized", lines.name), shape, code_type, data);

        let (row_scales, scales) = match scaling {
            Scaling::Given(scales) => (RowScales::Given(scales), String::new()),
            Scaling::Measured { shared } => {
                let shape = if shared { vec![] } else { vec![lines.rows] };
                let (data, destination) =
                    self.reserve(&mut draft, 4 * shape.iter().product::<usize>());
                let name =
                    builder.tensor(format!("{}_scale", lines.name), &shape, DataType::F32, data);
                (RowScales::Measured { shared, destination }, name)
            }
        };
        let stored =
            Stored { codes, shape: shape.into(), order, scales, zero_points: String::new() };
        self.finish(key, draft, row_scales, stored)
    }

    fn reserve(&mut self, draft: &mut Draft, len: usize) -> (Data, Destination) {
        let index = self.planned_count;
        self.planned_count += 1;
        draft.bytes += len;
        (Data::Planned { index, len }, Destination { file: index, offset: 0 })
    }

    fn add_plane(&mut self, draft: &mut Draft, plane: Plane) -> Data {
        let (data, destination) =
            self.reserve(draft, plane.bytes(draft.format, draft.lines.rows, draft.lines.columns));
        draft.planes.push((plane, destination));
        data
    }

    fn finish(
        &mut self,
        key: Key,
        draft: Draft,
        row_scales: RowScales,
        stored: Stored,
    ) -> Result<Stored, Fault> {
        let Draft {
            lines: Lines { tensor, name, rows, columns, order },
            format: to,
            planes,
            bytes,
        } = draft;
        let format =
            tensor.data_type.format().ok_or(Fault::of_tensor(name, "has no readable type"))?;
        let matrix = match order {
            Order::RowMajor => Matrix::stored(tensor.raw()?, format, rows, columns),
            Order::ColumnMajor => Matrix::stored(tensor.raw()?, format, columns, rows).transposed(),
        };
        self.tasks.push(Task::new(name.into(), matrix, Encoding::new(to, row_scales, planes)));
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
    fn new(lines: &Lines, format: Format, given_scales: &[RowScale]) -> Self {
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
