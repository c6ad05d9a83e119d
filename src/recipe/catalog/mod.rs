//! Every type that a user can name, and what the name means in each container.

mod container_kind;
mod file_type;
mod form;
pub mod listing;
mod table;

pub use container_kind::ContainerKind;
pub use file_type::tensor_format;
pub use form::{Form, Web};
pub use table::{FileType, GgufType, LAYOUTS, TYPES, Type, TypeDefinition};

/// The checkpoint type that quantizes only what an override or a rule names.
pub const MIXED: &str = "MIXED_PRECISION";
