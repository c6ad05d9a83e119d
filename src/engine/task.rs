//! A task: one matrix, the formats to encode it in, and where each result goes.
use std::sync::Arc;

use crate::backend::chunk::Search;
use crate::backend::cpu::LANES;
use crate::backend::gptq::{self, GptqFactors};
use crate::format::{Format, Order, Packing, Plane, RowScale, SWIZZLE_ROWS};
use crate::io::Span;
use crate::tensor::Matrix;

/// A matrix to read, and the formats to encode it in.
#[derive(Clone)]
pub struct Task {
    /// The tensor, for messages.
    pub name: String,
    pub matrix: Matrix,
    /// At least one. All have the same plane order, and pad a row to the same length.
    pub encodings: Vec<Encoding>,
}

#[derive(Clone)]
pub struct Encoding {
    pub to: Format,
    pub importance: Option<Arc<[f32]>>,
    pub search: Search,
    /// If set, GPTQ replaces `search`, and takes the importance from these factors.
    pub gptq: Option<Arc<GptqFactors>>,
    pub row_scales: RowScales,
    pub planes: Vec<(Plane, Destination)>,
}

/// Scales that cover a whole row or tensor, which a kernel cannot compute from its chunk.
#[derive(Clone)]
pub enum RowScales {
    None,
    /// One for each row, or one for all.
    Given(Arc<[RowScale]>),
    /// Measured in a pass before any encoding: scale = absmax / highest code.
    Measured {
        /// One scale for all rows.
        shared: bool,
        /// Where they are stored, as f32.
        destination: Destination,
    },
}

#[derive(Clone, Copy, Default)]
pub struct Destination {
    /// An index into [`Work::files`](super::Work::files), or into the buffers of a sink in memory.
    pub file: usize,
    pub offset: u64,
}

impl Destination {
    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }
}

impl Encoding {
    pub fn new(to: Format, row_scales: RowScales, planes: Vec<(Plane, Destination)>) -> Self {
        Self { to, importance: None, search: Search::Reference, gptq: None, row_scales, planes }
    }

    /// Stores the blocks of `to` as they are. With the matrix's own format, this is a copy.
    pub fn blocks(to: Format, importance: Option<Arc<[f32]>>, destination: Destination) -> Self {
        Self { importance, ..Self::new(to, RowScales::None, vec![(Plane::BLOCKS, destination)]) }
    }

    pub fn search(&self) -> Search {
        if self.gptq.is_some() { Search::Gptq } else { self.search }
    }

    /// Whether a block's bytes depend on its own weights alone, so that a row may be cut between blocks.
    fn is_blockwise(&self) -> bool {
        let weighs_by_row = self.importance.is_some() && self.search.weighs_by_row(self.to);
        let finds_outer_scales =
            self.to.outer_span().is_some() && matches!(self.row_scales, RowScales::None);
        self.gptq.is_none() && !weighs_by_row && !finds_outer_scales
    }

    fn supports(&self, search: Search) -> bool {
        match search {
            Search::Fast => self.to.fast_search(self.importance.is_some()).is_some(),
            _ => self.to.gains_by_high_effort(),
        }
    }

    fn searches(&self) -> bool {
        self.search().is_high_effort() || self.to.searches(self.importance.is_some())
    }
}

impl Task {
    pub fn new(name: String, matrix: Matrix, encoding: Encoding) -> Self {
        Self { name, matrix, encodings: vec![encoding] }
    }

    /// Copies bytes, whatever they mean.
    pub fn copy(name: String, span: Span, destination: Destination) -> Self {
        Self::new(name, Matrix::of_bytes(span), Encoding::blocks(Format::U8, None, destination))
    }

    /// Floats are never copied: casting them to their own format also checks for NaN.
    pub fn is_copy(&self) -> bool {
        self.matrix.format == self.encodings[0].to && !self.matrix.format.is_float()
    }

    /// Whether the kernels can take the mapped bytes of its rows, with no copy in between.
    pub fn is_read_in_place(&self) -> bool {
        let matrix = &self.matrix;
        matrix.format.is_float()
            && matrix.columns.is_multiple_of(self.block_len())
            && matrix.mapped(0..0).is_some()
    }

    /// Whether it needs a pass of its own, to measure [`RowScales`].
    pub fn measures_scales(&self) -> bool {
        self.encodings
            .iter()
            .any(|encoding| matches!(encoding.row_scales, RowScales::Measured { .. }))
    }

    /// How many bytes of the source it reads, over all its passes.
    pub fn bytes_read(&self) -> u64 {
        let passes = if self.measures_scales() { 2 } else { 1 };
        passes * self.matrix.bytes() as u64
    }

    /// How many of its encodings search for their scales.
    pub fn search_count(&self) -> usize {
        if self.is_copy() {
            return 0;
        }
        self.encodings.iter().filter(|encoding| encoding.searches()).count()
    }

    pub fn needs_whole_rows(&self) -> bool {
        !self.encodings.iter().all(Encoding::is_blockwise)
    }

    pub fn has_gptq(&self) -> bool {
        self.encodings.iter().any(|encoding| encoding.gptq.is_some())
    }

    /// Uses `search` instead of the reference search in each format that supports it. Returns
    /// whether any encoding now uses it.
    pub fn prefer(&mut self, search: Search) -> bool {
        let is_copy = self.is_copy();
        let columns = self.matrix.columns;
        for encoding in &mut self.encodings {
            if is_copy || encoding.gptq.is_some() || !encoding.supports(search) {
                continue;
            }
            encoding.search = search;
            // Importance is padded with zeros, so all ones keeps a row's padding out of the fit.
            if !columns.is_multiple_of(encoding.to.geometry().sub_block_len) {
                encoding.importance.get_or_insert_with(|| vec![1.0; columns].into());
            }
        }
        self.encodings.iter().any(|encoding| encoding.search == search)
    }

    /// The longest block, which the others divide.
    pub fn block_len(&self) -> usize {
        self.encodings.iter().map(|encoding| encoding.to.geometry().block_len).max().unwrap_or(1)
    }

    /// A chunk's row count must be a multiple of this, except at the end of the matrix.
    pub fn row_step(&self) -> usize {
        let spans = self.encodings.iter().filter_map(|encoding| encoding.to.outer_span());
        let mut least = if self.has_gptq() { gptq::ROW_STEP } else { LANES };
        let mut planes = self.encodings.iter().flat_map(|encoding| &encoding.planes);
        if planes.any(|(plane, _)| plane.packing == Packing::Swizzled) {
            least = least.max(SWIZZLE_ROWS);
        }
        spans.map(|[height, _]| height).fold(least, usize::max)
    }

    pub fn output_order(&self) -> Order {
        let (plane, _) = self.encodings[0].planes[0];
        plane.order()
    }

    /// Renumbers its files, for when `count` other files are put before them.
    pub fn shift_files(&mut self, count: usize) {
        for encoding in &mut self.encodings {
            for (_, destination) in &mut encoding.planes {
                destination.file += count;
            }
            if let RowScales::Measured { destination, .. } = &mut encoding.row_scales {
                destination.file += count;
            }
        }
    }
}
