//! Encodes chunks of rows, with CPU SIMD or on a GPU. Nothing here knows about files.

pub mod buffer;
pub mod chunk;
pub mod cpu;
pub mod effort;
pub mod fake_quant;
pub mod formula;
pub mod gptq;
pub mod gpu;
pub mod seconds;
pub mod synthetic;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
