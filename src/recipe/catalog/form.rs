//! The types of an ONNX model.

use crate::format::{Codebook, Minifloat};

/// What a node with a weight is replaced by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// MatMulNBits: weights of this many bits in blocks, multiplied with float activations.
    NBits(usize),
    /// MatMulBnb4: weights in blocks of bitsandbytes' NF4 or FP4, multiplied with float
    /// activations.
    Bnb4(Codebook),
    /// Weights that are floats of eight bits, with a scale for each channel.
    Fp8(Minifloat),
    /// MatMulInteger: int8 weights, and activations that are quantized as the model runs.
    Dynamic,
    /// A graph that is already quantized gets integer products.
    MatMulInteger,
    /// One of the other forms, with the settings that transformers.js means by this name.
    Web(Web),
}

/// The `dtype`s of transformers.js.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Web {
    Fp16,
    Q8,
    /// Reached only through the type `web`, since the name `int8` by itself means MatMulNBits.
    Int8,
    Uint8,
    Q4,
    Q4f16,
    Bnb4,
    /// The type `web`, which writes one output for each of the other variants.
    All,
}
