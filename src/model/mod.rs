//! A model apart from its container: a family, hyperparameters, a vocabulary, and tensors that
//! each have a role and a layer.

pub mod anatomy;
pub mod card;
mod config;
pub mod denoiser;
pub mod families;
mod family;
pub mod folds;
pub mod gguf_keys;
mod groups;
mod hyperparameters;
pub mod import;
pub mod jinja;
pub mod mlx;
mod module;
mod mtp;
mod name_parts;
mod names;
mod pooling;
mod purpose;
mod role;
pub mod rope_rows;
pub mod source;
pub mod structure;
mod transformer;
pub mod vision;
pub mod vocabulary;

pub use family::{Biases, Family, LmHead};
pub use groups::{Group, InputId};
pub use hyperparameters::{
    Arrangement, DeltaHeads, ExpertGroups, Heads, Hyperparameters, Latent, LayerShape, MambaHeads,
    Mixer, Rope, RopeScaling, Yarn,
};
pub use module::{Module, Modules};
pub use name_parts::NameParts;
pub use names::{LayerName, bare_name, bias_of};
pub use pooling::Pooling;
pub use purpose::Purpose;
pub use role::{Half, Role, Usage};
pub use transformer::Transformer;
