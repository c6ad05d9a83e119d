//! The kinds of file that requant writes.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ContainerKind {
    Gguf,
    Onnx,
    Checkpoint,
}

impl ContainerKind {
    /// The name that [`TypeInfo::containers`](crate::TypeInfo::containers) has for this container.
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
