//! The ladder of efforts, and the search that each one means for a kernel.

use super::chunk::Search;

/// How much work goes into the scales of a format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Effort {
    /// The search of the replaced tool, and so its bytes.
    #[default]
    Reference,
    /// A longer search, for the formats where it makes a better model.
    High,
    /// A shorter search in integers, for about the quality of the reference at several times its
    /// speed. The output matrix, formats that only round, and the lattices stay as they are.
    Fast,
    /// Calibrates each layer on what the quantized layers before it give, for GGUF and the GPTQ types
    /// of checkpoints. Without [`Options::calibration`](crate::Options::calibration) it uses a built-in text.
    Best,
}

impl Effort {
    pub(crate) fn search(self) -> Search {
        match self {
            Self::Fast => Search::Fast,
            Self::Reference => Search::Reference,
            Self::High | Self::Best => Search::High,
        }
    }

    /// For messages.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fast => "fast",
            Self::Reference => "reference",
            Self::High => "high",
            Self::Best => "best",
        }
    }
}
