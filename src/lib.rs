//! Quantizes model weights on a GPU or with CPU SIMD, to the same bytes as the tools it replaces.
//!
//! Open a [`Model`], make a [`Plan`], and run it:
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! # let folder = tempfile::tempdir()?;
//! # let output = folder.path().join("tiny-llama-Q4_K_M.gguf");
//! let model = requant::Model::open("samples/tiny-llama-bf16.gguf")?;
//! let plan = model.plan("Q4_K_M", Some(&output), &requant::Options::default())?;
//! plan.run(&requant::Hardware::default(), |progress| {
//!     println!("{} of {} bytes", progress.done, progress.total);
//!     ControlFlow::Continue(())
//! })?;
//! assert_eq!(output.metadata()?.len(), plan.outputs()[0].bytes);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("requant maps little-endian files of many gigabytes, and needs a machine to match");

mod backend;
mod container;
mod engine;
mod error;
mod export;
mod format;
mod io;
mod job;
mod method;
mod model;
mod recipe;
mod report;
mod runtime;
mod tensor;

pub use backend::seconds::Seconds;
pub use engine::{Backend, Hardware, Outcome, Progress, Stage};
pub use error::terms::name_options_with;
pub use error::{Error, ErrorKind, Result};
pub use export::{LeftAlone, Nodes, Output, PlannedTensor};
pub use format::scheme::{
    ActivationScale, Activations, Data, Granularity, Linear, Method, Number, Scheme, Weights,
};
pub use io::{HtmlFile, remove_partial_outputs};
pub use job::{Benchmark, Device, Measurement, Model, Plan, bench, devices, encode};
pub use method::Difference;
pub use recipe::{Effort, Options, Override, TypeInfo, is_type, types};
pub use report::{ComparedTensor, Comparison, Contents, Skipped, StoredTensor, TypeTotal};
