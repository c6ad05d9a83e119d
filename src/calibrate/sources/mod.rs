//! The three sources of a layer's statistics.

mod file;
mod pass;
mod source;
mod student;

pub use file::FromFile;
pub use pass::FromPass;
pub use source::StatisticsSource;
pub use student::FromStudent;
