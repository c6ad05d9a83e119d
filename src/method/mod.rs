//! The numerical methods that make a better model than rounding does.

pub mod gptq;
