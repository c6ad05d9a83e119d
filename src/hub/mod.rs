//! Downloads from the Hugging Face hub. No other module uses the network.

mod address;
mod cache;
mod checksum;
mod client;
mod download;
mod environment;
mod fault;
mod headers;
mod listing;
mod needed;
mod parallel;
mod partial;
mod patience;
mod preview;
mod proxy;
mod ranges;
mod remote;
mod repository;
mod transfer;
mod variables;

use std::ops::ControlFlow;
use std::path::PathBuf;

use crate::error::Result;
use crate::progress::Progress;
pub use download::Download;
pub use needed::Wanted;
pub use preview::Preview;

/// Downloads a model from the Hugging Face hub, and returns the path for
/// [`Model::open`](crate::Model::open). [`Download`] does the same in steps, and tells of waits.
/// Nothing else in this crate uses the network.
///
/// `repository` is `owner/name`, or `owner/name/path/file` for a GGUF or ONNX file. A final
/// `@revision` names a branch, a tag or a commit. The cache, the token and the endpoint are those of
/// Python's `huggingface_hub`, and follow its environment variables. Only the files that a job needs
/// and the cache lacks are fetched. If the hub cannot be reached, the result is the copy in the
/// cache, provided that it is whole.
///
/// Any thread may call `on_progress`. `Break` from it cancels the download, and a later call
/// resumes it.
///
/// ```no_run
/// # use {requant::*, std::ops::ControlFlow::Continue};
/// let model = Model::open(download("HuggingFaceTB/SmolLM2-135M", |_| Continue(()))?)?;
/// # Ok::<(), Error>(())
/// ```
pub fn download(
    repository: &str,
    on_progress: impl Fn(Progress) -> ControlFlow<()> + Sync,
) -> Result<PathBuf> {
    // A caller may divide by the total.
    let on_progress =
        |progress: Progress| on_progress(Progress { total: progress.total.max(1), ..progress });
    Download::find(repository, Wanted::Model, on_progress, |_| ())?.fetch(on_progress)
}
