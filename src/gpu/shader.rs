//! Puts the text of each shader together from its parts.

use super::generated::prelude;
use crate::chunk::{Chunk, Search};
use crate::format::Format;

/// The formats that a shader can read. It knows each by its position here.
pub const SOURCES: [Format; 3] = [Format::F32, Format::F16, Format::BF16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// The known-answer test of `exact.wgsl`.
    Arithmetic,
    /// The matrix product of calibration.
    Product,
    Encode {
        format: Format,
        weighted: bool,
        search: Search,
    },
}

macro_rules! files {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("../../shaders/", $name, ".wgsl"))),+)
    };
}

impl Kernel {
    pub fn for_chunk(chunk: &Chunk) -> Self {
        let weighted =
            chunk.importance.is_some() && (chunk.to.uses_importance() || chunk.search.is_wide());
        Self::Encode { format: chunk.to, weighted, search: chunk.search }
    }

    /// Every encoder, but for the wide search with an importance, which feedback has too.
    pub fn all() -> impl Iterator<Item = Self> {
        Format::targets().flat_map(|format| {
            let variants = [
                (true, false, Search::Reference),
                (format.uses_importance(), true, Search::Reference),
                (format.gains_by_wide_search(), false, Search::Wide),
                (
                    format.levels().is_some() && !matches!(format, Format::Grouped(_)),
                    true,
                    Search::Feedback,
                ),
            ];
            variants.into_iter().filter(|it| it.0).map(move |(_, weighted, search)| Self::Encode {
                format,
                weighted,
                search,
            })
        })
    }

    /// How many values one invocation reads, and how many bytes it writes.
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::Arithmetic | Self::Product => (2, 36),
            Self::Encode { format, .. } => {
                let len = if format.is_float() { 32 } else { format.layout().block_len };
                (len, format.bytes_for(len))
            }
        }
    }

    /// Blocks in a workgroup: a multiple of four, so that blocks of any size fill whole words, and
    /// few enough for the 16 KiB of workgroup memory that every device has.
    pub fn workgroup_blocks(self) -> usize {
        if self.block().1 < 250 { 64 } else { 32 }
    }

    pub fn source(self) -> String {
        let search = match self {
            Self::Product => return files!("bindings", "product").into(),
            Self::Encode { search: Search::Wide | Search::Feedback, .. } => {
                files!("search/line", "search/factors", "formats/wide")
            }
            _ => "",
        };
        [
            &prelude(self),
            files!("exact", "lanes", "uneven", "bindings", "block"),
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
            Q8_0 => files!("formats/q8_0"),
            Q4_0 | Q4_1 | Q5_0 | Q5_1 => files!(
                "search/weights", "search/symmetric", "search/affine", "formats/q45"
            ),
            Q2_K => files!(
                "search/weights", "search/affine", "search/descent", "search/positive",
                "search/affine_block", "formats/q2_k"
            ),
            Q3_K => files!("search/weights", "search/symmetric", "search/descent", "formats/q3_k"),
            Q4_K | Q5_K => files!(
                "search/weights", "search/affine", "search/descent", "search/positive",
                "search/affine_block", "formats/q45_k"
            ),
            Q6_K => files!("search/weights", "search/symmetric", "formats/q6_k"),
            IQ4_NL | IQ4_XS => files!("search/weights", "search/levels", "formats/iq4"),
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => {
                files!("search/lattice", "formats/lattice")
            }
            TQ1_0 | TQ2_0 => files!("formats/ternary"),
            Q1_0 => files!("formats/q1_0"),
            MXFP4 | NVFP4 => files!("formats/fp4"),
            Grouped(_) => files!("formats/grouped"),
            Rounded(_) => files!("minifloat", "formats/rounded"),
            Scaled { .. } => files!("formats/scaled"),
            _ => unreachable!("{format} is not among the targets"),
        }
    }
}
