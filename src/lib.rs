//! Quantizes model weights on a GPU or with CPU SIMD, to the same bytes as the tools it replaces.
//!
//! Open a [`Model`], make a [`Plan`], and run it. For GGUF, the types are llama-quantize's:
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use requant::{Hardware, Model, Options};
//!
//! # let folder = tempfile::tempdir()?;
//! # let output = folder.path().join("tiny-llama-Q4_K_M.gguf");
//! let model = Model::open("samples/tiny-llama-bf16.gguf")?;
//! let plan = model.plan("Q4_K_M", Some(&output), &Options::default())?;
//! plan.run(&Hardware::default(), |progress| {
//!     println!("{} of {} bytes", progress.done, progress.total);
//!     ControlFlow::Continue(())
//! })?;
//! assert_eq!(output.metadata()?.len(), plan.outputs()[0].bytes);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A Hugging Face folder becomes another checkpoint, or GGUF if the output or the type asks for it:
//!
//! ```no_run
//! # use {requant::*, std::ops::ControlFlow::Continue};
//! let mut hardware = Hardware::default();
//! hardware.threads = Some(4.try_into()?);
//! let model = Model::open("SmolLM2-135M")?.with_threads(4.try_into()?);
//! for (type_name, output) in [("FP8_DYNAMIC", "SmolLM2-fp8"), ("Q4_K_M", "smol.gguf")] {
//!     let plan = model.plan(type_name, Some(output.as_ref()), &Options::default())?;
//!     plan.run(&hardware, |_| Continue(()))?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An ONNX model, with options, and with an [`Error`] taken apart:
//!
//! ```no_run
//! # use {requant::*, std::ops::ControlFlow::Continue};
//! let mut options = Options::default();
//! (options.block_size, options.symmetric) = (Some(64), true);
//! let plan = Model::open("model.onnx")?.plan("int4", Some("int4.onnx".as_ref()), &options)?;
//! match plan.run(&Hardware::default(), |_| Continue(())) {
//!     Err(error) if error.kind() == ErrorKind::Input => {
//!         eprintln!("{:?} has a bad tensor: {:?}", error.path(), error.tensor());
//!     }
//!     outcome => println!("encoded on {}", outcome?.backend),
//! }
//! # Ok::<(), Error>(())
//! ```

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("requant maps little-endian files of many gigabytes, and needs a machine to match");

mod backend;
mod calibrate;
mod container;
mod engine;
mod error;
mod export;
mod format;
mod hub;
mod io;
mod job;
mod layout;
mod loader;
mod method;
mod model;
mod progress;
mod recipe;
mod report;
mod runtime;
mod tensor;

pub use backend::effort::Effort;
pub use backend::seconds::Seconds;
pub use engine::{Backend, Hardware};
pub use error::terms::name_options_with;
pub use error::{Error, ErrorKind, Result};
pub use export::{LeftAlone, Nodes, Output, PlannedTensor, Task};
pub use format::scheme::{
    ActivationScale, Activations, Data, Granularity, Linear, Method, Number, Scheme, Weights,
};
pub use hub::{Download, Preview, Wanted, download};
pub use io::{GeneratedFile, HtmlFile, kept_progress, remove_partial_outputs};
pub use job::{
    Benchmark, Checks, Device, Measurement, Model, ModelMeasurement, ModelSpeed, Options, Outcome,
    Plan, bench, devices, encode, missing_drivers,
};
pub use loader::llama_cpp::RunMemory;
pub use method::Difference;
pub use model::Pooling;
pub use progress::{Progress, Stage};
pub use recipe::{Mtp, Override, TypeInfo, is_type, types};
pub use report::{
    ChatFrame, ComparedTensor, Comparison, Contents, Provenance, Skipped, StoredTensor, TypeTotal,
};
pub use runtime::{Agreement, Embeddings, Predictions, Rankings};
