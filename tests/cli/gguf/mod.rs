//! GGUF in, GGUF out. The peer is `llama-quantize` of llama.cpp build 9222.

mod cases;
pub mod fixtures;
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
#[cfg(unix)]
mod interference;
mod lattice_blocks;
mod lattice_mixes;
mod messages;
mod newer_types;
mod odd_shapes;
#[cfg(unix)]
mod output_paths;
mod output_safety;
mod peer_defects;
mod recipes;
mod report;
#[cfg(target_os = "linux")]
mod resources;
mod resume;
mod same_bytes;
mod sample;
mod size_target;
mod type_names;
mod usage;
mod wrong_kinds;
