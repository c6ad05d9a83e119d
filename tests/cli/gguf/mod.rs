//! GGUF in, GGUF out. The peer is `llama-quantize` of llama.cpp build 9222.

mod cases;
mod fixtures;
mod llama_cpp;
mod plan;

mod backends;
mod bad_input;
mod bulk;
mod compare;
mod fast;
#[cfg(target_os = "linux")]
mod faults;
mod file_sets;
mod flags;
mod inspect;
mod lattice_blocks;
mod lattice_mixes;
mod newer_types;
mod odd_shapes;
mod output_safety;
mod peer_defects;
mod recipes;
mod report;
mod resume;
mod same_bytes;
mod sample;
mod size_target;
mod type_names;
mod usage;
mod wrong_kinds;
