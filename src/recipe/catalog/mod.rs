//! Every type that a user can name, and what the name means in each container.

pub mod listing;
mod table;

use crate::format::scheme::Scheme;
use crate::format::{Codebook, Format, Minifloat};
use crate::layout::Layout;
pub use table::{FileType, LAYOUTS, TYPES};

/// The checkpoint type that quantizes only what an override or a rule names.
pub const MIXED: &str = "MIXED_PRECISION";

pub struct Type {
    /// The usual one first.
    pub names: &'static [&'static str],
    pub definition: TypeDefinition,
}

#[derive(Clone, Copy)]
pub enum TypeDefinition {
    Gguf(GgufType),
    Onnx(Form),
    /// The layouts that can hold it. With none, the type is known only to be refused.
    Checkpoint(&'static [&'static dyn Layout], Scheme),
}

#[derive(Clone, Copy)]
pub struct GgufType {
    pub file_type: FileType,
    /// The value of `general.file_type`.
    pub id: u32,
    /// The format of a tensor for which the mix has no rule.
    pub base: Format,
    pub description: &'static str,
}

/// What a node with a weight is replaced by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Weights in blocks of this many bits, multiplied with float activations.
    NBits(usize),
    /// The same with the uneven levels of bitsandbytes.
    Bnb4(Codebook),
    /// Weights that are floats of eight bits, with a scale for each channel.
    Fp8(Minifloat),
    /// Weights of eight bits, multiplied with activations that are quantized as the model runs.
    Dynamic,
    /// A graph that is already quantized gets integer products.
    MatMulInteger,
    /// One of the others, with the settings that transformers.js means by its name.
    Web(Web),
}

/// The `dtype`s of transformers.js.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Web {
    Fp16,
    Q8,
    /// Only as a part of the set, since the name has another meaning by itself.
    Int8,
    Uint8,
    Q4,
    Q4f16,
    Bnb4,
    /// The set of all these.
    All,
}

/// The three containers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ContainerKind {
    Gguf,
    Onnx,
    Checkpoint,
}

impl ContainerKind {
    /// As [`TypeInfo::containers`](crate::TypeInfo::containers) has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gguf => "gguf",
            Self::Onnx => "onnx",
            Self::Checkpoint => "safetensors",
        }
    }

    pub fn with_article(self) -> &'static str {
        match self {
            Self::Gguf => "a GGUF",
            Self::Onnx => "an ONNX",
            Self::Checkpoint => "a safetensors",
        }
    }
}

impl Type {
    /// By a name in any letter case, or by its number in GGUF.
    pub fn named(name: &str) -> impl Iterator<Item = &'static Self> {
        let has_id = |known: &&Self| known.gguf().is_some_and(|gguf| name.parse() == Ok(gguf.id));
        let has_name =
            move |known: &&Self| known.names.iter().any(|own| own.eq_ignore_ascii_case(name));
        let by_id = TYPES.iter().find(has_id);
        by_id.into_iter().chain(TYPES.iter().filter(has_name))
    }

    pub fn all_for(container: ContainerKind) -> impl Iterator<Item = &'static Self> {
        TYPES.iter().filter(move |known| known.container() == Some(container))
    }

    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn container(&self) -> Option<ContainerKind> {
        match self.definition {
            TypeDefinition::Gguf(_) => Some(ContainerKind::Gguf),
            TypeDefinition::Onnx(_) => Some(ContainerKind::Onnx),
            TypeDefinition::Checkpoint(layouts, _) => {
                layouts.first().map(|_| ContainerKind::Checkpoint)
            }
        }
    }

    pub fn gguf(&self) -> Option<GgufType> {
        if let TypeDefinition::Gguf(gguf) = self.definition { Some(gguf) } else { None }
    }

    /// Why no container has it, if that is so.
    pub fn refusal(&self) -> Option<String> {
        let name = self.name();
        let nearest = if name == "nf3" { "nf4, or Q3_K_S" } else { "MXFP6, or Q6_K" };
        self.container().is_none().then(|| {
            format!("no maintained program reads {name}; the nearest type is {nearest} for GGUF")
        })
    }
}
