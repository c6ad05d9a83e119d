//! A model as Apple's mlx-lm has it: other names, experts in stacks, and a config of its own.
//!
//! `classes` says how each of mlx-lm's model classes differs from transformers'. `arrange` and
//! `config` go from a checkpoint to that form, and `restore` comes back.

mod arrange;
mod classes;
mod config;
mod names;
mod restore;
mod settings;

pub use arrange::arrange;
pub use classes::MlxClass;
pub use restore::{is_mlx, restore};
