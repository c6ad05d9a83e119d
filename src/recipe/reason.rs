//! Why a tensor has its format. Code matches on the enum, and its text is only for people.

use std::fmt;

use crate::error::terms::{EXCLUDE, INCLUDE, TENSOR_TYPES, Term};
use crate::format::Format;
use crate::loader::Obstacle;
use crate::model::anatomy::TensorKind;

#[derive(Clone)]
pub enum Reason {
    /// No option or rule applies, so the tensor gets the job's own type.
    BaseType,
    /// A built-in mix has a rule for this kind of tensor.
    Mix(&'static str),
    /// The tensor is of a kind that is never quantized, such as a norm.
    Kept(&'static str),
    /// The checkpoint's layout quantizes no tensor of this kind.
    NeverTaken(TensorKind),
    /// The layout quantizes this kind only if the user includes it.
    OnlyOnRequest(TensorKind),
    /// The same for a tensor that the layout singles out by its name.
    Spared(&'static str),
    /// The tensor stays float, since its shape does not fit this format.
    Misfit(Format),
    /// No program that loads this layout could read the tensor if it were quantized.
    Obstacle(Obstacle),
    /// An exclude pattern matches the tensor.
    Excluded,
    /// No include pattern matches the tensor.
    NotIncluded,
    /// An option that names this tensor, such as the type of the output head.
    Option(Term),
    /// The override with this pattern.
    Override(String),
    /// A rule of the user's recipe.
    Rule { number: usize, line: usize },
    /// The format is copied from a GGUF file given as the recipe. It comes from the tensor of the
    /// same name there, or else from `stand_in`.
    Copied { stand_in: Option<&'static str> },
    /// An override or a rule leaves the tensor unquantized.
    KeptBy(Box<Self>),
    /// The tensor is in a layer for multi-token prediction, which has fixed formats.
    MtpLayer,
    /// The search for a size target chose the format.
    SizeTarget,
    /// Of the two formats that a type allows, this one had less error.
    LeastError(Box<Self>),
    /// The tensor got a fallback format, because its rows are not whole blocks of the wanted one.
    Fallback { columns: usize, wanted: Format, chosen_by: Box<Self> },
}

impl Reason {
    /// The reason for the format that was wanted, before any fallback.
    pub fn chooser(&self) -> &Self {
        if let Self::Fallback { chosen_by, .. } = self { chosen_by } else { self }
    }

    /// Whether a size target is free to choose another format.
    pub fn is_open(&self) -> bool {
        matches!(self.chooser(), Self::BaseType | Self::SizeTarget)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BaseType => write!(formatter, "the base type"),
            Self::Mix(kind) => write!(formatter, "the mix: {kind}"),
            Self::Kept(kind) => write!(formatter, "{kind}"),
            Self::NeverTaken(kind) => write!(formatter, "{}", describe(*kind)),
            Self::OnlyOnRequest(kind) => {
                write!(formatter, "{}; {INCLUDE} would take it", describe(*kind))
            }
            Self::Spared(kind) => write!(formatter, "{kind}; {INCLUDE} would take it"),
            Self::Misfit(wanted) => write!(formatter, "its shape does not fit {wanted}"),
            Self::Obstacle(Obstacle::UnreadExperts) => {
                write!(formatter, "experts that no loader reads quantized")
            }
            Self::Obstacle(Obstacle::OnlyFloatIn(loader)) => {
                write!(formatter, "a module that {loader} does not load quantized")
            }
            Self::Excluded => write!(formatter, "left out by {EXCLUDE}"),
            Self::NotIncluded => write!(formatter, "not named by {INCLUDE}"),
            Self::Option(option) => write!(formatter, "{option}"),
            Self::Override(pattern) => write!(formatter, "{TENSOR_TYPES} {pattern}"),
            Self::Rule { number, line } => write!(formatter, "rule {number} (line {line})"),
            Self::Copied { stand_in: None } => write!(formatter, "as in the recipe"),
            Self::Copied { stand_in: Some(name) } => write!(formatter, "as {name} in the recipe"),
            Self::KeptBy(reason) => write!(formatter, "kept by {reason}"),
            Self::MtpLayer => write!(formatter, "an MTP layer, which no imatrix covers"),
            Self::SizeTarget => write!(formatter, "the size target"),
            Self::LeastError(reason) => write!(formatter, "{reason}, by its error"),
            Self::Fallback { columns, wanted, chosen_by } => {
                write!(formatter, "rows of {columns} do not fit {wanted}, from {chosen_by}")
            }
        }
    }
}

fn describe(kind: TensorKind) -> &'static str {
    match kind {
        TensorKind::NotFloat => "not F32, F16 or BF16",
        TensorKind::Vector => "one dimension",
        TensorKind::OtherParameter => "not the weight of a linear layer",
        TensorKind::FusedExperts => "fused experts",
        TensorKind::TowerExperts => "experts outside the language model",
        TensorKind::Heads => "a stack of heads",
        TensorKind::Embedding => "an embedding",
        TensorKind::Head => "the head",
        TensorKind::Router => "a router",
        TensorKind::MultiheadOutput => "a weight that nn.MultiheadAttention reads directly",
        TensorKind::Tower => "outside the language model",
        TensorKind::OutsideLayers => "outside the layers",
        TensorKind::MtpProjection => "the input projection of an MTP layer",
        TensorKind::Indexer => "the indexer of sparse attention",
        TensorKind::Mamba => "a Mamba mixer",
        TensorKind::UnknownMatrix => "not known to be a linear layer",
        TensorKind::Expert => "an expert",
        TensorKind::Linear => "a linear layer",
    }
}
