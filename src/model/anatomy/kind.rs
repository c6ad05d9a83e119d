//! The kinds of tensor in a checkpoint. Each layout decides which kinds it quantizes.

/// The kind of a tensor. [`Embedding`](Self::Embedding) and all the kinds after it are matrices,
/// each the `weight` of its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorKind {
    /// A tensor whose dtype is not F32, F16 or BF16.
    NotFloat,
    /// A bias, a norm's gain or a scalar.
    Vector,
    /// A convolution's kernel, a bare `nn.Parameter`, or a matrix with no elements.
    OtherParameter,
    /// One projection of all the experts of an MoE layer, as a 3-D tensor.
    FusedExperts,
    /// Fused experts inside a vision or audio tower, or in the layers for multi-token prediction.
    TowerExperts,
    /// MLA's absorbed weights, as a 3-D tensor with a matrix for each head.
    Heads,

    Embedding,
    /// The LM head, or a classifier.
    Head,
    /// The router of an MoE layer, or the gate of its shared expert.
    Router,
    /// The `out_proj` of `nn.MultiheadAttention`, which reads the weight and never calls the
    /// module.
    MultiheadOutput,
    /// A matrix in a vision or audio encoder, in its projector, or in the layers for multi-token
    /// prediction (MTP).
    Tower,
    /// A matrix that is in no numbered layer, such as BERT's pooler.
    OutsideLayers,
    /// The `eh_proj` that joins the embedding and the hidden state for an MTP layer.
    MtpProjection,
    /// A matrix in the indexer of DeepSeek's sparse attention.
    Indexer,
    /// A projection of a Mamba-1 mixer.
    Mamba,
    /// A matrix in a numbered layer, whose name does not tell whether its module is a linear layer.
    UnknownMatrix,
    /// One projection of one expert of an MoE layer.
    Expert,
    /// Any other linear layer in a numbered layer.
    Linear,
}

impl TensorKind {
    /// Whether this kind is a linear layer in the backbone, which is the model's main stack of
    /// layers.
    pub fn is_backbone(self) -> bool {
        matches!(self, Self::Linear | Self::Expert | Self::FusedExperts)
    }

    /// Whether this kind lies outside the model's main stack of layers, but is probably an
    /// `nn.Linear` too.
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
