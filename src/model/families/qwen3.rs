//! Qwen2 with a norm over each head of the queries and keys, and heads of their own length.

use super::qwen2::QWEN2;
use super::{Attention, Family};

pub const QWEN3: Family = Family {
    name: "Qwen3",
    model_type: "qwen3",
    architecture: "qwen3",
    attention: Attention::QkNorm,
    defaults: || {
        let mut defaults = (QWEN2.defaults)();
        defaults["head_dim"] = 128.into();
        defaults
    },
    ..QWEN2
};
