//! Which shaders there are, and how each spreads its work over a workgroup.

use std::ops::RangeInclusive;

use super::launch::Operation;
use crate::backend::chunk::{Chunk, Search};
use crate::backend::gptq::PANEL;
use crate::format::{BlockGeometry, Code, Format};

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

impl Kernel {
    pub fn for_chunk(chunk: &Chunk) -> Self {
        let uses_importance = chunk.to.uses_importance() || chunk.search.is_high_effort();
        let weighted =
            chunk.search == Search::Gptq || (chunk.importance.is_some() && uses_importance);
        Self::Encode { from: chunk.from, format: chunk.to, weighted, search: chunk.search }
    }

    /// The encoders from BF16, except high effort with an imatrix where GPTQ covers that search.
    pub fn all() -> impl Iterator<Item = Self> {
        Format::targets().flat_map(|format| {
            let variants = [
                (true, false, Search::Reference),
                (format.uses_importance(), true, Search::Reference),
                (format.fast_search(false).is_some(), false, Search::Fast),
                (format.fast_search(true).is_some(), true, Search::Fast),
                (format.gains_by_high_effort(), false, Search::High),
                (format.gains_by_high_effort() && !format.has_gptq(), true, Search::High),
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

    /// The steps that it tries, if it is the kernel of `formats/scale_search`.
    pub fn scale_steps(self) -> Option<RangeInclusive<i32>> {
        match self {
            Self::Encode { format: Format::Rtn(rtn), search: Search::High, .. } => {
                rtn.scale_steps()
            }
            Self::Encode { format: Format::Rtn(rtn), .. } if rtn.code == Code::LloydMax => {
                Some(0..=0)
            }
            _ => None,
        }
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
    pub fn geometry(self) -> BlockGeometry {
        match self {
            Self::Arithmetic | Self::Model(_) | Self::Carry => {
                BlockGeometry { block_len: 4, sub_block_len: 4, block_bytes: 36 }
            }
            Self::Encode { format, .. } if format.is_float() => {
                BlockGeometry { block_len: 8, sub_block_len: 8, block_bytes: format.bytes_for(8) }
            }
            Self::Encode { format, search, .. } if search.is_high_effort() => format.geometry(),
            // More than 32 weights would not stay in registers.
            Self::Encode { format, .. } => BlockGeometry {
                sub_block_len: format.geometry().sub_block_len.min(32),
                ..format.geometry()
            },
        }
    }

    pub fn invocations_per_block(self) -> usize {
        let BlockGeometry { block_len, sub_block_len, .. } = self.geometry();
        match self {
            Self::Encode { search: Search::Gptq, .. } => ROW_MEMBERS * block_len / PANEL,
            _ => block_len / sub_block_len,
        }
    }

    /// Blocks in a workgroup: a multiple of four, so that blocks of any size fill whole words.
    pub fn workgroup_blocks(self) -> usize {
        // The i-quant search takes so many registers that a small workgroup is easier to place.
        let is_lattice = matches!(self, Self::Encode { format, search, .. } if format.lattice().is_some() && search != Search::Gptq);
        let invocations = if is_lattice { 64 } else { LARGEST_WORKGROUP };
        let fitting = 1 << (PACKED_BYTES / self.geometry().block_bytes).ilog2();
        (invocations / self.invocations_per_block()).min(fitting)
    }
}
