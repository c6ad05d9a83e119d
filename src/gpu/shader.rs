//! Puts the text of each shader together from its parts.

use crate::chunk::Chunk;
use crate::format::{Format, Precision};

/// The formats that a shader can read. It knows each by its position here.
pub const SOURCES: [Format; 3] = [Format::F32, Format::F16, Format::BF16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// The known-answer test of `exact.wgsl`.
    Arithmetic,
    Encode {
        format: Format,
        weighted: bool,
    },
}

macro_rules! files {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("../../shaders/", $name, ".wgsl"))),+)
    };
}

impl Kernel {
    pub fn for_chunk(chunk: &Chunk) -> Self {
        let weighted = chunk.importance.is_some() && chunk.to.uses_importance();
        Self::Encode { format: chunk.to, weighted }
    }

    /// Every encoder.
    pub fn all() -> impl Iterator<Item = Self> {
        Format::targets().flat_map(|format| {
            let variants: &[bool] =
                if format.uses_importance() { &[false, true] } else { &[false] };
            variants.iter().map(move |&weighted| Self::Encode { format, weighted })
        })
    }

    /// How many values one invocation reads, and how many bytes it writes.
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::Arithmetic => (2, 36),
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
        [&self.constants(), files!("exact", "lanes", "block"), self.own_files()].concat()
    }

    /// What the shader needs to know from the table of formats.
    fn constants(self) -> String {
        let (block_len, block_bytes) = self.block();
        let (format, weighted) = match self {
            Self::Arithmetic => (Format::F32, false),
            Self::Encode { format, weighted } => (format, weighted),
        };
        let sub_block_len = format.layout().sub_block_len;
        let mut constants = vec![
            format!("WORKGROUP_BLOCKS = {}u", self.workgroup_blocks()),
            format!("BLOCK_LEN = {block_len}u"),
            format!("SUB_BLOCK_LEN = {sub_block_len}u"),
            format!("BLOCK_BYTES = {block_bytes}u"),
            format!("WEIGHTED = {weighted}"),
            format!(
                "ROW_INPUTS = {}u",
                if matches!(format, Format::Scaled { .. }) { 2 } else { 1 }
            ),
        ];
        constants
            .extend(SOURCES.iter().zip(0..).map(|(name, id)| format!("SOURCE_{name} = {id}u")));
        match format {
            Format::Grouped(grouped) => constants.extend([
                format!("BITS = {}u", grouped.bits),
                format!("SYMMETRIC = {}", grouped.symmetric),
                format!("STANDARD = {}", grouped.standard),
                format!("SCALE_F16 = {}", grouped.scale == Precision::F16),
                format!("SCALE_BF16 = {}", grouped.scale == Precision::BF16),
            ]),
            Format::Scaled { low, high, .. } => {
                constants.extend([format!("LOW = {low}f"), format!("HIGH = {high}f")])
            }
            _ => constants.extend(
                Format::GGUF_TARGETS.map(|name| format!("FORMAT_{name} = {}", name == format)),
            ),
        }
        // naga tells two aliases of one array type apart, yet a search may be run on either.
        let scales =
            if sub_block_len.pow(2) == block_len { "SubBlock" } else { "array<f32, SUB_BLOCKS>" };
        format!("const {};\nalias Scales = {scales};\n", constants.join(";\nconst "))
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
            Grouped(_) => files!("formats/grouped"),
            Scaled { .. } => files!("formats/scaled"),
            _ => unreachable!("{format} is not among the targets"),
        }
    }
}
