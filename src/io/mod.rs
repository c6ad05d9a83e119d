//! Files in and out. Inputs are memory-mapped and checked for changes. Every output passes the same
//! checks, is written as `.<name>.partial`, and is renamed once all the outputs are complete.

mod bus_error;
pub mod disk;
mod file_id;
mod folder;
mod generated;
pub mod hollow;
pub mod hub_cache;
mod journal;
mod manifest;
pub mod memory;
mod moves;
pub mod names;
mod output_file;
mod outputs;
mod page;
pub mod paths_in_text;
mod progress;
mod resumable;
mod snapshot;
mod source;
mod staged;
mod staging;
mod target;
mod temporary;
mod text;

pub use file_id::FileId;
pub use generated::GeneratedFile;
pub use journal::hash_of;
pub use manifest::{MANIFEST, recorded_source};
pub use output_file::{OutputFile, OutputKind};
pub use outputs::Outputs;
pub use page::HtmlFile;
pub use progress::has_progress;
pub use resumable::{Keeping, kept_progress};
pub use source::{Source, Span};
pub use staged::StagedFile;
pub use staging::Staging;
pub use target::{check_stays_in_its_folder, check_takes_several_files};
pub use temporary::{Temporary, remove_partial_outputs};
pub use text::{TextStart, read_start, read_text, read_text_start, read_typed_text};
