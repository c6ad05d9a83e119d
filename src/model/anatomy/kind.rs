//! What a tensor is. Whether it is quantized is for a layout to say.

/// From [`Embedding`](Self::Embedding) on, each is a matrix, and the `weight` of its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    /// Its dtype is not F32, F16 or BF16.
    NotFloat,
    /// A bias, a norm's gain or a scalar.
    Vector,
    /// A convolution's kernel, a bare `nn.Parameter`, or a matrix with no elements.
    OtherParameter,
    /// One projection of all the experts of an MoE layer, as a 3-D tensor.
    FusedExperts,
    /// The same in a tower.
    TowerExperts,

    Embedding,
    /// The LM head, or a classifier.
    Head,
    /// The router of an MoE layer, or the gate of its shared expert.
    Router,
    /// The `out_proj` of `nn.MultiheadAttention`, which reads the weight and never calls the module.
    MultiheadOutput,
    /// In a vision or audio encoder, its projector, or the layers for multi-token prediction (MTP).
    Tower,
    /// In no numbered layer, as a pooler is.
    OutsideLayers,
    /// The `eh_proj` that joins the embedding and the hidden state for an MTP layer.
    MtpProjection,
    /// In the indexer of DeepSeek's sparse attention.
    Indexer,
    /// A projection of a Mamba-1 mixer.
    Mamba,
    /// In a numbered layer, but under a name that says nothing of its module's class.
    UnknownMatrix,
    /// One projection of one expert of an MoE layer.
    Expert,
    /// Any other linear layer in a numbered layer.
    Linear,
}

impl TensorKind {
    /// Whether it is a linear layer of the model's main stack of layers.
    pub fn is_backbone(self) -> bool {
        matches!(self, Self::Linear | Self::Expert | Self::FusedExperts)
    }

    /// Whether it is outside that backbone, and yet probably an `nn.Linear` like the others.
    pub fn is_auxiliary(self) -> bool {
        matches!(
            self,
            Self::Tower
                | Self::OutsideLayers
                | Self::MtpProjection
                | Self::Indexer
                | Self::Mamba
                | Self::UnknownMatrix
        )
    }
}
