//! The tensors of an output that stand for one of the source's, and the tasks that fill them.

use std::sync::Arc;

use crate::engine::{Destination, Encoding, RowScales, Task};
use crate::format::{Field, Format, Order, Packing, Plane, RowScale};
use crate::io::Span;
use crate::tensor::Matrix;

/// The scales that no encoder can find by itself: one for each row, or one for all.
pub type GivenScales = Option<Arc<[RowScale]>>;

/// `Header` is what the container needs to know of a tensor to lay it out.
pub struct Stored<Header> {
    /// That of the source's tensor.
    pub name: String,
    pub matrix: Matrix,
    /// None if it is not quantized.
    pub format: Option<Format>,
    pub parts: Vec<Part<Header>>,
}

/// A tensor of the output.
pub struct Part<Header> {
    pub header: Header,
    pub content: Content,
    /// Settled when the files are laid out.
    pub destination: Destination,
}

pub enum Content {
    /// The source's bytes.
    Copy,
    /// The source's values in a float format. Even their own format finds any NaN among them.
    Cast(Format),
    Plane(Plane),
    /// Known while planning, and so written with the header.
    Bytes(Box<[u8]>),
    /// The scale that is given for the whole tensor, in a float format.
    TensorScale(Format),
    /// Scales that the engine measures, as F32: one for each row, or one that all share.
    RowScales {
        shared: bool,
    },
    /// No task fills it here, and it stays zero unless calibration does.
    Blank,
}

impl Content {
    pub fn rows_of(field: Field) -> Self {
        Self::Plane(Plane { field, packing: Packing::Flat(Order::RowMajor) })
    }
}

impl<Header> Part<Header> {
    pub fn new(header: Header, content: Content) -> Self {
        Self { header, content, destination: Destination::default() }
    }
}

impl<Header> Stored<Header> {
    /// `matrix` is its own, or what a method has made of that.
    pub fn tasks(&self, matrix: &Matrix, scales: GivenScales) -> Vec<Task> {
        let (mut tasks, mut planes) = (Vec::new(), Vec::new());
        let mut row_scales = scales.clone().map_or(RowScales::None, RowScales::Given);
        for &Part { ref content, destination, .. } in &self.parts {
            let copy = |span| Task::copy(self.name.clone(), span, destination);
            match *content {
                Content::Copy => tasks.push(copy(matrix.origin().clone())),
                Content::Cast(to) => {
                    let encoding = Encoding::blocks(to, None, destination);
                    tasks.push(Task::new(self.name.clone(), matrix.clone().recut(1), encoding));
                }
                Content::Plane(plane) => planes.push((plane, destination)),
                Content::TensorScale(to) => {
                    let bytes = scales.iter().map(|all| to.to_bytes(&[all[0].scale]));
                    tasks.extend(bytes.map(|bytes| copy(Span::owned(bytes))));
                }
                Content::RowScales { shared } => {
                    row_scales = RowScales::Measured { shared, destination }
                }
                Content::Bytes(_) | Content::Blank => {}
            }
        }
        planes.shrink_to_fit();
        let encoding = self.format.map(|to| Encoding::new(to, row_scales, planes));
        tasks.extend(encoding.map(|it| Task::new(self.name.clone(), matrix.clone(), it)));
        tasks
    }
}
