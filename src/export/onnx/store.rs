//! The quantized forms of weights: each is encoded and stored once, however many nodes read it.

use std::collections::HashMap;
use std::sync::Arc;

use super::builder::Builder;
use crate::container::Fault;
use crate::container::onnx::scope::GraphWeight;
use crate::container::onnx::{DataType, OnnxName, OnnxTensor, TensorData};
use crate::engine::{Destination, Encoding, Task};
use crate::export::stored::{GivenScales, Stored, StoredPart};
use crate::format::{
    Code, Content, Field, Format, Minifloat, NBits, Order, Packing, Plane, RowScale, Rtn,
};
use crate::io::Span;
use crate::tensor::Matrix;

/// A weight as a matrix whose blocks run along its rows: [N, K] for a MatMul.
#[derive(Clone, Copy)]
pub struct WeightRows<'a> {
    pub tensor: &'a OnnxTensor,
    pub name: &'a str,
    pub rows: usize,
    pub columns: usize,
    pub order: Order,
    /// For an LSTM's weight, the number of directions, which is 1 or 2. Zero for any other weight.
    pub directions: u8,
}

impl<'a> WeightRows<'a> {
    /// Cuts a weight, as its node sees it, into `rows` rows. A Conv kernel's later axes are
    /// flattened into columns, and leading axes of 1 are ignored.
    pub fn rows_of(weight: GraphWeight<'a>, rows: usize) -> Self {
        let order = if weight.transposed { Order::ColumnMajor } else { Order::RowMajor };
        Self {
            tensor: weight.tensor,
            name: weight.name,
            rows,
            columns: weight.tensor.element_count() / rows,
            order,
            directions: 0,
        }
    }
}

/// The names of the initializers that hold a weight.
pub struct InitializerNames {
    pub codes: OnnxName,
    pub shape: Vec<usize>,
    pub order: Order,
    /// `scales` and the next field are empty if the weight has no such tensor.
    pub scales: OnnxName,
    pub zero_points: OnnxName,
}

/// How the rows of an 8-bit weight get their scales.
pub enum RowScaling {
    Measured { shared: bool },
    Given(Arc<[RowScale]>),
}

/// Identifies one quantized form of a tensor, so that each form is stored once.
#[derive(PartialEq, Eq, Hash)]
struct FormKey {
    tensor: usize,
    rows: usize,
    order: Order,
    format: Format,
    directions: u8,
    given_scales: Box<[u32]>,
}

/// An initializer that is to be made.
struct Operand<'a> {
    /// Its name is the weight's name with this suffix.
    suffix: &'a str,
    shape: &'a [usize],
    data_type: DataType,
    filling: Filling,
}

#[derive(Clone, Copy)]
enum Filling {
    Plane(Plane),
    RowScales { shared: bool },
}

#[derive(Default)]
pub struct Store {
    /// For each form that is stored, its index in `weights`.
    known: HashMap<FormKey, usize>,
    pub weights: Vec<Encoded>,
    pub halves: Vec<HalvedConstant>,
}

/// An F32 constant that becomes F16.
pub struct HalvedConstant {
    pub source: OnnxTensor,
    values: Span,
    /// The `index` of its [`TensorData::Planned`].
    index: usize,
}

pub struct Encoded {
    /// The [`OnnxTensor::id`] of its source.
    pub id: usize,
    pub name: OnnxName,
    /// The name of the initializer that has its codes.
    pub codes: OnnxName,
    pub bytes: usize,
    pub format: Format,
    pub source_format: Format,
    values: Span,
    rows: usize,
    columns: usize,
    order: Order,
    /// An LSTM's weight has a matrix for each direction, and each is transposed by itself.
    directions: u8,
    /// The index of the weight's first initializer in the builder. Its other initializers follow,
    /// and each one's [`TensorData::Planned`] holds its own index.
    first_part: usize,
    parts: [Option<Filling>; 3],
    scales: GivenScales,
}

impl Store {
    /// Stores a weight in blocks, as MatMulNBits's B of [N, blocks, bytes]. With
    /// [`NBits::standard`] it is DequantizeLinear's input in the source's shape instead, and with
    /// `flat_rows` it is GatherBlockQuantized's [N, blocks · bytes].
    pub fn nbits(
        &mut self,
        builder: &mut Builder,
        lines: WeightRows,
        nbits: NBits,
        scale_type: DataType,
        flat_rows: bool,
    ) -> Result<InitializerNames, Fault> {
        let rows = lines.rows;
        let groups = lines.columns.div_ceil(nbits.group_len);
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
        let plane = |field| Filling::Plane(Plane { field, packing });
        let suffix = format!("Q{}", nbits.bits);
        let mut operands = vec![
            Operand {
                suffix: &suffix,
                shape: &code_shape,
                data_type: code_type,
                filling: plane(Field::Codes),
            },
            Operand {
                suffix: "scales",
                shape: &scale_shape,
                data_type: scale_type,
                filling: plane(Field::Scales),
            },
        ];
        if !nbits.symmetric {
            operands.push(Operand {
                suffix: "zero_points",
                shape: &zero_point_shape,
                data_type: code_type,
                filling: plane(Field::ZeroPoints),
            });
        }
        self.encode(builder, lines, Format::NBits(nbits), None, operands)
    }

    /// Stores a weight as MatMulBnb4's inputs: two codes in each byte, and an absmax for each
    /// block.
    pub fn bnb4(
        &mut self,
        builder: &mut Builder,
        lines: WeightRows,
        rtn: Rtn,
        scale_type: DataType,
    ) -> Result<InitializerNames, Fault> {
        let count = lines.rows * lines.columns;
        let plane =
            |field| Filling::Plane(Plane { field, packing: Packing::Flat(Order::RowMajor) });
        let bytes = [count / 2];
        let blocks = [count / rtn.group_len()];
        let operands = vec![
            Operand {
                suffix: "Bnb4",
                shape: &bytes,
                data_type: DataType::U8,
                filling: plane(Field::Codes),
            },
            Operand {
                suffix: "absmax",
                shape: &blocks,
                data_type: scale_type,
                filling: plane(Field::Scales),
            },
        ];
        self.encode(builder, lines, Format::Rtn(rtn), None, operands)
    }

    /// Stores a weight as int8, uint8 or fp8 codes. If its transpose is already stored, that copy
    /// is returned, and the caller transposes it.
    pub fn eight_bit(
        &mut self,
        builder: &mut Builder,
        lines: WeightRows,
        format: Format,
        scaling: RowScaling,
        order: Order,
        shape: &[usize],
    ) -> Result<InitializerNames, Fault> {
        let code_type = match format {
            Format::Rtn(Rtn { code: Code::Float(Minifloat::E4M3), .. }) => DataType::E4M3,
            Format::Rtn(_) => DataType::E5M2,
            _ => DataType::integer(8, matches!(format, Format::Int8 { signed: true, .. })),
        };
        let codes = Filling::Plane(Plane { field: Field::Codes, packing: Packing::Flat(order) });
        let mut operands =
            vec![Operand { suffix: "quantized", shape, data_type: code_type, filling: codes }];
        let directions = usize::from(lines.directions);
        let mut scale_shape = Vec::new();
        let given = match scaling {
            RowScaling::Given(scales) => Some(scales),
            RowScaling::Measured { shared } => {
                if directions > 0 {
                    scale_shape.push(directions);
                }
                if !shared {
                    scale_shape.push(lines.rows / directions.max(1));
                }
                operands.push(Operand {
                    suffix: "scale",
                    shape: &scale_shape,
                    data_type: DataType::F32,
                    filling: Filling::RowScales { shared },
                });
                None
            }
        };
        self.encode(builder, lines, format, given, operands)
    }

    fn encode(
        &mut self,
        builder: &mut Builder,
        lines: WeightRows,
        format: Format,
        scales: GivenScales,
        operands: Vec<Operand>,
    ) -> Result<InitializerNames, Fault> {
        let WeightRows { tensor, name, rows, columns, order, directions } = lines;
        let given_scales = bytemuck::cast_slice(scales.as_deref().unwrap_or_default()).into();
        let key = FormKey { tensor: tensor.id, rows, order, format, directions, given_scales };
        let index = *self.known.entry(key).or_insert(self.weights.len());
        if index == self.weights.len() {
            let first_part = builder.initializers.len();
            let mut bytes = 0;
            for (index, Operand { suffix, shape, data_type, filling }) in
                (first_part..).zip(&operands)
            {
                let len = match filling {
                    Filling::Plane(plane) => plane.bytes(format, rows, columns),
                    Filling::RowScales { .. } => size_of::<f32>() * shape.iter().product::<usize>(),
                };
                builder.tensor(
                    format!("{name}_{suffix}"),
                    shape,
                    *data_type,
                    TensorData::Planned { index, len },
                );
                bytes += len;
            }
            self.weights.push(Encoded {
                id: tensor.id,
                name: name.into(),
                codes: builder.initializers[first_part].name.clone(),
                bytes,
                format,
                source_format: tensor
                    .data_type
                    .format()
                    .ok_or(Fault::of_tensor(name, "has no readable type"))?,
                values: tensor.raw()?,
                rows,
                columns,
                order,
                directions,
                first_part,
                parts: [0, 1, 2].map(|at| operands.get(at).map(|operand| operand.filling)),
                scales,
            });
        }

        let Encoded { first_part, parts, .. } = &self.weights[index];
        let tensors = &builder.initializers[*first_part..][..parts.iter().flatten().count()];
        let [codes, scales, zero_points] =
            [0, 1, 2].map(|at| tensors.get(at).map(|part| part.name.clone()).unwrap_or_default());
        let order = match parts[0] {
            Some(Filling::Plane(Plane { packing: Packing::Flat(order), .. })) => order,
            _ => Order::RowMajor,
        };
        Ok(InitializerNames { codes, shape: tensors[0].shape.to_vec(), order, scales, zero_points })
    }

    /// Stores an F32 constant as F16, and returns the new constant's name.
    pub fn half(
        &mut self,
        builder: &mut Builder,
        name: &str,
        tensor: &OnnxTensor,
    ) -> Result<OnnxName, Fault> {
        let values = tensor.raw()?;
        Ok(builder.once(format!("F16 of {} {name}", tensor.id), |builder| {
            let index = builder.initializers.len();
            let len = 2 * tensor.element_count();
            let mut source = tensor.clone();
            source.name = name.into();
            self.halves.push(HalvedConstant { source, values, index });
            builder.tensor(
                format!("{name}_as_F16"),
                &tensor.shape,
                DataType::F16,
                TensorData::Planned { index, len },
            )
        }))
    }

    /// Frees the index of stored forms, once no more weights will come.
    pub fn close(&mut self) {
        self.known = HashMap::new();
    }

    /// `place_of` maps the index of a [`TensorData::Planned`] to its place in the output files, if it has any bytes there.
    pub fn tasks(&self, place_of: impl Fn(usize) -> Option<Destination>) -> Vec<Task> {
        let half = |HalvedConstant { values, index, .. }: &HalvedConstant| {
            let encoding = Encoding::blocks(Format::I16, None, place_of(*index)?);
            (!values.range.is_empty()).then(|| {
                Task::new(String::new(), Matrix::saturated_halves(values.clone()), encoding)
            })
        };
        let weights = self.weights.iter().flat_map(|weight| weight.tasks(&place_of));
        weights.chain(self.halves.iter().filter_map(half)).collect()
    }
}

impl Encoded {
    fn tasks(&self, place_of: impl Fn(usize) -> Option<Destination>) -> Vec<Task> {
        let count = usize::from(self.directions).max(1);
        let rows = self.rows / count;
        let columns = self.columns;
        let stored =
            |rows, columns| Matrix::stored(self.values.clone(), self.source_format, rows, columns);
        let whole = match self.order {
            Order::RowMajor => stored(self.rows, columns),
            Order::ColumnMajor => stored(columns, self.rows).transposed(),
        };
        let of_direction = |direction: usize| {
            let part = |(index, &filling): (usize, &Filling)| {
                let (content, len) = match filling {
                    Filling::Plane(plane) => (Content::Plane(plane), rows * columns),
                    Filling::RowScales { shared } => (
                        Content::RowScales { shared },
                        size_of::<f32>() * if shared { 1 } else { rows },
                    ),
                };
                let place = place_of(index).expect("a weight's parts are in the model");
                StoredPart { header: (), content, destination: place.after(direction * len) }
            };
            let parts = (self.first_part..).zip(self.parts.iter().flatten()).map(part).collect();
            let matrix = match count {
                1 => whole.clone(),
                _ => whole.slice(direction * rows..(direction + 1) * rows),
            };
            let stored =
                Stored { name: self.name.to_string(), matrix, format: Some(self.format), parts };
            stored.tasks(&stored.matrix, self.scales.clone())
        };
        (0..count).flat_map(of_direction).collect()
    }
}

pub fn shape_in(order: Order, rows: usize, columns: usize) -> Vec<usize> {
    match order {
        Order::RowMajor => vec![rows, columns],
        Order::ColumnMajor => vec![columns, rows],
    }
}
