//! Assembles each shader's source from the files in `shaders/`.

use super::generated::{decoder_prelude, prelude};
use super::launch::Operation;
use crate::backend::chunk::{Chunk, Search};
use crate::backend::gptq::PANEL;
use crate::format::{BlockGeometry, Format};

/// The formats that a shader can read.
pub const SOURCES: [Format; 3] = [Format::F32, Format::F16, Format::BF16];

/// The most invocations that every device allows in a workgroup.
const LARGEST_WORKGROUP: usize = 256;

/// The invocations that share a row in GPTQ.
const ROW_MEMBERS: usize = 32;

/// What a workgroup's blocks may take of the 16 KiB of workgroup memory that every device has.
const PACKED_BYTES: usize = 11 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// The known-answer test of `exact.wgsl`.
    Arithmetic,
    /// A step in running a model.
    Model(Operation),
    /// GPTQ's matmul E B, which carries the errors of earlier panels into the next.
    Carry,
    Encode {
        from: Format,
        format: Format,
        weighted: bool,
        search: Search,
    },
}

macro_rules! files {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("../../../shaders/", $name, ".wgsl"))),+)
    };
}

impl Kernel {
    pub fn for_chunk(chunk: &Chunk) -> Self {
        let uses_importance = chunk.to.uses_importance() || chunk.search.is_high_effort();
        let weighted =
            chunk.search == Search::Gptq || (chunk.importance.is_some() && uses_importance);
        Self::Encode { from: chunk.from, format: chunk.to, weighted, search: chunk.search }
    }

    /// The encoders from BF16, except high effort with an imatrix, whose search GPTQ covers.
    pub fn all() -> impl Iterator<Item = Self> {
        Format::targets().flat_map(|format| {
            let variants = [
                (true, false, Search::Reference),
                (format.uses_importance(), true, Search::Reference),
                (format.fast_search(false).is_some(), false, Search::Fast),
                (format.fast_search(true).is_some(), true, Search::Fast),
                (format.gains_by_high_effort(), false, Search::High),
                (format.has_gptq() && !matches!(format, Format::NBits(_)), true, Search::Gptq),
            ];
            variants.into_iter().filter(|it| it.0).map(move |(_, weighted, search)| Self::Encode {
                from: Format::BF16,
                format,
                weighted,
                search,
            })
        })
    }

    /// The same encoder for another source format.
    #[cfg(test)]
    pub fn reading(mut self, source: Format) -> Self {
        if let Self::Encode { from, .. } = &mut self {
            *from = source;
        }
        self
    }

    /// How the shader cuts up a row. One invocation takes one of these sub-blocks.
    pub fn layout(self) -> BlockGeometry {
        match self {
            Self::Arithmetic | Self::Model(_) | Self::Carry => {
                BlockGeometry { block_len: 4, sub_block_len: 4, block_bytes: 36 }
            }
            Self::Encode { format, .. } if format.is_float() => {
                BlockGeometry { block_len: 8, sub_block_len: 8, block_bytes: format.bytes_for(8) }
            }
            Self::Encode { format, search, .. } if search.is_high_effort() => format.layout(),
            // More than 32 weights would not stay in registers.
            Self::Encode { format, .. } => BlockGeometry {
                sub_block_len: format.layout().sub_block_len.min(32),
                ..format.layout()
            },
        }
    }

    pub fn invocations_per_block(self) -> usize {
        let BlockGeometry { block_len, sub_block_len, .. } = self.layout();
        match self {
            Self::Encode { search: Search::Gptq, .. } => ROW_MEMBERS * block_len / PANEL,
            _ => block_len / sub_block_len,
        }
    }

    /// Blocks in a workgroup: a multiple of four, so that blocks of any size fill whole words.
    pub fn workgroup_blocks(self) -> usize {
        // The i-quant search also keeps its grid points in workgroup memory.
        let is_lattice = matches!(self, Self::Encode { format, search, .. } if format.lattice().is_some() && search != Search::Gptq);
        let invocations = if is_lattice { 64 } else { LARGEST_WORKGROUP };
        let fitting = 1 << (PACKED_BYTES / self.layout().block_bytes).ilog2();
        (invocations / self.invocations_per_block()).min(fitting)
    }

    pub fn source(self) -> String {
        let search = match self {
            Self::Model(operation) => return operation.source(),
            Self::Carry => {
                return files!("exact", "bindings", "gptq/strip", "gptq/carry").into();
            }
            Self::Encode { search: Search::Gptq, format, .. } if format.lattice().is_some() => {
                files!("gptq/strip", "gptq/panel", "gptq/lattice")
            }
            Self::Encode { search: Search::Gptq, .. } => {
                files!("search/line", "search/factors", "gptq/strip", "gptq/panel", "gptq/levels")
            }
            Self::Encode { search: Search::High, .. } => {
                files!("search/line", "search/factors", "formats/high_effort")
            }
            Self::Encode { search: Search::Fast, .. } => files!("search/fast", "formats/fast"),
            _ => "",
        };
        [
            &prelude(self),
            files!("exact", "lanes", "uneven", "bindings", "input", "output", "block", "exchange"),
            self.own_files(),
            search,
        ]
        .concat()
    }

    #[rustfmt::skip]
    fn own_files(self) -> &'static str {
        use Format::*;
        let Self::Encode { format, .. } = self else { return files!("self_test") };
        match format {
            F32 | F16 | BF16 => files!("cast"),
            Q8_0 => files!("codes", "formats/q8_0"),
            Q4_0 | Q4_1 | Q5_0 | Q5_1 => files!(
                "search/weights", "search/symmetric", "search/affine", "codes", "formats/q45"
            ),
            Q2_K => files!(
                "search/weights", "search/affine", "search/descent", "search/positive",
                "search/affine_block", "codes", "formats/q2_k"
            ),
            Q3_K => files!(
                "search/weights", "search/symmetric", "search/descent", "codes", "formats/q3_k"
            ),
            Q4_K | Q5_K => files!(
                "search/weights", "search/affine", "search/descent", "search/positive",
                "search/affine_block", "codes", "formats/q45_k"
            ),
            Q6_K => files!("search/weights", "search/symmetric", "codes", "formats/q6_k"),
            IQ4_NL | IQ4_XS => files!("search/weights", "search/levels", "codes", "formats/iq4"),
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => {
                files!("search/lattice", "formats/lattice")
            }
            TQ1_0 | TQ2_0 => files!("codes", "formats/ternary"),
            Q1_0 => files!("formats/q1_0"),
            Q2_0 => files!("codes", "formats/q2_0"),
            MXFP4 | NVFP4 => files!("codes", "formats/fp4"),
            NBits(_) => files!("codes", "formats/nbits"),
            Rtn(_) => files!("minifloat", "codes", "formats/rtn"),
            Int8 { .. } => files!("codes", "formats/int8"),
            _ => unreachable!("{format} is not among the targets"),
        }
    }
}

impl Operation {
    fn source(self) -> String {
        let own = match self {
            Self::Copy => files!("model/copy"),
            Self::Decode(format) => &(decoder_prelude(format) + files!("model/decode")),
            Self::Product => files!("model/product"),
            Self::Map => files!("model/map"),
            Self::Combine => files!("model/combine"),
            Self::Shuffle => files!("model/shuffle"),
            Self::Standardize => files!("model/standardize"),
            Self::Softmax => files!("model/softmax"),
            Self::Rotate => files!("model/rotate"),
            Self::Convolve => files!("model/convolve"),
            Self::DeltaRule => files!("model/delta_rule"),
            Self::FakeQuant => files!("model/fake_quant"),
            Self::Summarize => files!("model/summarize"),
        };
        let lanes = format!("const LANES = {}u;\n", self.lanes());
        [&lanes, files!("model/common"), own].concat()
    }
}
