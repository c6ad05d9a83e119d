//! Test tools that know nothing of any container.

pub mod digests;
pub mod needs;
pub mod run;
pub mod scratch;
pub mod text;
pub mod weights;
