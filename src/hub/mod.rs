//! Downloads a model from the Hugging Face hub. No other module uses the network.

mod cache;
mod client;
mod environment;
mod needed;
mod repository;
mod transfer;

use std::ops::ControlFlow;
use std::path::PathBuf;

use crate::container::checkpoint;
use crate::container::checkpoint::read_index;
use crate::engine::{OnProgress, Progress, Stage};
use crate::error::{Error, Result};
use cache::Cache;
pub use cache::repository_of;
use client::{Client, Listing};
use environment::Environment;
use needed::Weights;
use repository::Repository;

/// Downloads a model from the Hugging Face hub, and returns the folder for
/// [`Model::open`](crate::Model::open). Nothing else in this crate uses the network.
///
/// `repository` is `owner/name`, or `owner/name@revision` for a branch, a tag or a commit. The
/// cache, the token and the endpoint are those of Python's `huggingface_hub`, and follow its
/// environment variables. Only the files that a job needs and the cache lacks are fetched. If the
/// hub cannot be reached, the result is the copy in the cache.
///
/// `Break` from `on_progress` cancels the download, and a later call resumes it.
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
    let repository = Repository::parse(repository)?;
    let environment = Environment::read()?;
    let cache = Cache::new(&environment.cache, &repository);
    if environment.is_offline {
        let missing = || repository.unreadable("it is not in the cache, and HF_HUB_OFFLINE is set");
        return cache.last_snapshot().ok_or_else(missing);
    }
    let client = Client::new(&environment, &repository);
    let listing = match transfer::retrying(|| client.list()) {
        Ok(listing) => listing,
        Err(fault) => {
            let cached = cache.last_snapshot().filter(|_| fault.may_pass());
            return cached.ok_or_else(|| client.explain(fault, None));
        }
    };
    Download { repository: &repository, client, cache, listing }.run(&on_progress)
}

/// One commit of a repository, on its way into the cache.
struct Download<'a> {
    repository: &'a Repository,
    client: Client<'a>,
    cache: Cache,
    listing: Listing,
}

impl Download<'_> {
    fn run(&self, on_progress: OnProgress) -> Result<PathBuf> {
        let Listing { commit, files } = &self.listing;
        let weights = needed::weights(files).map_err(|it| self.repository.unsuitable(it))?;
        let shards = match weights {
            Weights::File(name) => vec![name],
            Weights::Index(name) => self.shards_in(name)?,
        };
        // The weights come last, so that a snapshot which has them is complete.
        let side_files = files.iter().map(String::as_str).filter(|it| checkpoint::is_side_file(it));
        self.fetch(side_files.chain(shards), on_progress)?;
        self.cache.set_revision(commit)?;
        Ok(self.cache.snapshot(commit))
    }

    fn shards_in(&self, index: &str) -> Result<Vec<&str>> {
        self.fetch([index].into_iter(), &|_| ControlFlow::Continue(()))?;
        let (shards, _) = read_index(&self.cache.snapshot(&self.listing.commit).join(index))?;
        let listed = shards.iter().map(|shard| {
            let name = self.listing.files.get(&*shard.to_string_lossy());
            name.map(String::as_str).ok_or_else(|| {
                let problem = format!("its index names {}, which it lacks", shard.display());
                self.repository.unsuitable(problem)
            })
        });
        listed.collect()
    }

    /// Adds to the snapshot those of the files that it lacks.
    fn fetch<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
        on_progress: OnProgress,
    ) -> Result<()> {
        let (commit, mut files) = (&self.listing.commit, Vec::new());
        let snapshot = self.cache.snapshot(commit);
        for name in names.filter(|name| !snapshot.join(name).exists()) {
            let file = transfer::retrying(|| self.client.describe(commit, name));
            files.push(file.map_err(|fault| self.client.explain(fault, Some(name)))?);
        }
        let total = files.iter().map(|file| file.len).fold(0, u64::saturating_add);
        let mut before = 0_u64;
        for file in &files {
            let report = |position| {
                let done = before.saturating_add(position);
                let flow = on_progress(Progress { done, total, stage: Stage::Downloading });
                flow.continue_value().ok_or(Error::Interrupted)
            };
            let fill = |path: &_| transfer::complete(&self.client, file, path, &report);
            self.cache.add(&snapshot.join(&file.name), &file.etag, fill)?;
            report(file.len)?;
            before = before.saturating_add(file.len);
        }
        Ok(())
    }
}
