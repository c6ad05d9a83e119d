//! Every type that a user can name, and what the name means in each container.

mod container_kind;
mod file_type;
mod form;
pub mod listing;
mod table;

pub use container_kind::ContainerKind;
pub use file_type::{tensor_format, usual_mix_of_width};
pub use form::{Form, Web};
pub use table::{FileType, GgufType, LAYOUTS, TYPES, Type, TypeDefinition};

/// The checkpoint type that quantizes only what an override or a rule names.
pub const MIXED: &str = "MIXED_PRECISION";

/// The checkpoint type whose widths a size target chooses, and the types that it chooses from.
pub const MLX_AUTO: &str = "mlx-auto";
pub const MLX_WIDTHS: [&str; 6] =
    ["mlx-2bit", "mlx-3bit", "mlx-4bit", "mlx-5bit", "mlx-6bit", "mlx-8bit"];
