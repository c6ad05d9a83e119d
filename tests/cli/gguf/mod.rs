//! GGUF in, GGUF out. The peer is `llama-quantize` of llama.cpp build 9222.

mod cases;
mod fixtures;
mod llama_cpp;

mod backends;
mod bad_input;
mod output_safety;
mod peer_defects;
mod report;
mod same_bytes;
mod sample;
mod usage;
