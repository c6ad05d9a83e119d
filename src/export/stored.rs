//! The output tensors that hold one tensor of the source, such as its codes and scales, and the
//! tasks that fill them.

use std::sync::Arc;

use crate::engine::{Destination, Encoding, RowScales, Task};
use crate::format::{Content, Format, RowScale};
use crate::io::Span;
use crate::tensor::Matrix;

/// Scales that are computed in advance, because an encoder sees only part of a tensor: one for each
/// row, or one for the whole tensor.
pub type GivenScales = Option<Arc<[RowScale]>>;

/// One tensor of the source, as an output stores it. `Header` is what the container needs to know
/// of each part to lay it out.
pub struct Stored<Header> {
    /// Its name in the source.
    pub name: String,
    pub matrix: Matrix,
    /// The quantized format, or None if the tensor is not quantized.
    pub format: Option<Format>,
    pub parts: Vec<StoredPart<Header>>,
}

/// A tensor of the output, such as the codes or the scales of a weight.
pub struct StoredPart<Header> {
    pub header: Header,
    pub content: Content,
    /// The part's place in a file, which is set when the files are laid out.
    pub destination: Destination,
}

impl<Header> Stored<Header> {
    /// Returns the tasks that fill the parts. `matrix` is the tensor's own values, or what a method
    /// such as AWQ has made of them.
    pub fn tasks(&self, matrix: &Matrix, scales: GivenScales) -> Vec<Task> {
        let mut tasks = Vec::new();
        let mut planes = Vec::new();
        let mut row_scales = scales.clone().map_or(RowScales::None, RowScales::Given);
        for part in &self.parts {
            let destination = part.destination;
            let copy = |span| Task::copy(self.name.clone(), span, destination);
            match part.content {
                Content::Copy => tasks.push(copy(matrix.origin().clone())),
                Content::Cast(to) => {
                    let encoding = Encoding::blocks(to, None, destination);
                    tasks.push(Task::new(self.name.clone(), matrix.clone().recut(1), encoding));
                }
                Content::Plane(plane) => planes.push((plane, destination)),
                Content::TensorScale(to) => {
                    if let Some(scales) = &scales {
                        tasks.push(copy(Span::owned(to.to_bytes(&[scales[0].scale]))));
                    }
                }
                Content::InverseTensorScale => {
                    if let Some(scales) = &scales {
                        tasks.push(copy(Span::owned(
                            Format::F32.to_bytes(&[1.0 / scales[0].scale]),
                        )));
                    }
                }
                Content::RowScales { shared } => {
                    row_scales = RowScales::Measured { shared, destination };
                }
                Content::Bytes(_) | Content::Blank => {}
            }
        }
        if let Some(to) = self.format {
            planes.shrink_to_fit();
            let encoding = Encoding::new(to, row_scales, planes);
            tasks.push(Task::new(self.name.clone(), matrix.clone(), encoding));
        }
        tasks
    }
}
