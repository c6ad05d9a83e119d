//! What a model computes element by element.

#[derive(Clone, Copy, PartialEq)]
pub enum Unary {
    /// x · σ(x)
    Silu,
    /// GELU as GPT-2 approximates it with a tanh, which is x · σ(√(8/π) · (x + 0.044715 x³)).
    Gelu,
    Sigmoid,
    /// ln(1 + eˣ)
    Softplus,
    Exp,
    /// max(x, 0)²
    SquaredRelu,
    Times(f32),
    /// cap · tanh(x / cap)
    SoftCap(f32),
}

#[derive(Clone, Copy)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    /// gpt-oss's SwiGLU of a gate and an up projection: both are clamped, and the sigmoid is steeper.
    ClampedSwiglu,
}
