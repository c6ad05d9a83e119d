//! Runs a plan's tasks on the backends, and writes the results by position into files or memory.
//!
//! A task is one matrix. A worker takes it a piece at a time: a part that is contiguous in the
//! output. It hands the piece to a kernel in chunks, which are rows small enough to stay in cache.

mod devices;
mod effort;
mod encode;
mod fingerprint;
mod forecast;
mod in_memory;
mod kernels;
mod measure;
mod memory_need;
mod merge;
mod queue;
mod report;
mod settings;
mod sink;
mod task;
#[cfg(test)]
mod tests;
mod tiles;
mod work;
mod workers;

pub use devices::{Gpus, ManagedGpu};
pub use effort::apply_effort;
pub use in_memory::encode_into_memory;
pub use memory_need::MemoryNeed;
pub use report::RunReport;
pub use settings::{Backend, Hardware, cores, thread_pool};
pub use sink::{Memory, Sink};
pub use task::{Destination, Encoding, RowScales, Task};
pub use work::Work;
pub use workers::{Crew, Run};
