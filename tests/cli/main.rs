//! End-to-end tests: the real binary, run in scratch folders and held against its peers.
//!
//! Each container has a module of its own, `systems` has the file rules of Windows and macOS, and
//! `support` holds what they share. `cargo test` runs whatever needs no peer; `tests/run` installs
//! the peers first.

mod commands;
#[cfg(target_os = "linux")]
mod drivers;
mod gguf;
mod support;
mod systems;
