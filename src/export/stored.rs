//! The tensors of an output that stand for one of the source's, and the tasks that fill them.

use std::sync::Arc;

use crate::engine::{Destination, Encoding, RowScales, Task};
use crate::format::{Content, Format, RowScale};
use crate::io::Span;
use crate::tensor::Matrix;

/// The scales that no encoder can find by itself: one for each row, or one for all.
pub type GivenScales = Option<Arc<[RowScale]>>;

/// One tensor of the source, as an output stores it. `Header` is what the container needs to know
/// of each part to lay it out.
pub struct Stored<Header> {
    /// Its name in the source.
    pub name: String,
    pub matrix: Matrix,
    /// None if it is not quantized.
    pub format: Option<Format>,
    pub parts: Vec<StoredPart<Header>>,
}

/// A tensor of the output, such as the codes or the scales of a weight.
pub struct StoredPart<Header> {
    pub header: Header,
    pub content: Content,
    /// Settled when the files are laid out.
    pub destination: Destination,
}

impl<Header> Stored<Header> {
    /// `matrix` is its own, or what a method such as AWQ has made of that.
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
