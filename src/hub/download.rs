//! From a name to files in the cache: finds the commit, chooses its files, and fetches them.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use ureq::http::StatusCode;

use super::cache::Cache;
use super::client::Client;
use super::environment::Environment;
use super::fault::HubFault;
use super::headers::{self, Unread};
use super::listing::{ListedFile, Listing, Revision};
use super::needed::{self, Wanted};
use super::patience::{Cancel, Wait};
use super::preview::{HollowFile, Preview};
use super::remote::RemoteFile;
use super::repository::{Repository, is_commit};
use super::transfer::Transfer;
use super::{parallel, partial};
use crate::container::checkpoint::Index;
use crate::error::{Error, Result, lock};
use crate::io::names::folder_of;
use crate::io::{Source, Temporary};
use crate::progress::{OnProgress, Progress, Stage};

/// Something on the Hugging Face hub that has been found, and can be previewed and fetched.
///
/// ```no_run
/// # use {requant::*, std::ops::ControlFlow::Continue};
/// let name = "HuggingFaceTB/SmolLM2-135M";
/// let download = Download::find(name, Wanted::Model, |_| Continue(()), |text| eprintln!("{text}"))?;
/// if let Some(preview) = download.preview(|_| Continue(()))? {
///     println!("{} tensors", Model::open(preview.path())?.inspect().tensors.len());
/// }
/// let model = Model::open(download.fetch(|_| Continue(()))?)?;
/// # Ok::<(), Error>(())
/// ```
pub struct Download {
    client: Arc<Client>,
    cache: Cache,
    commit: String,
    listing: Mutex<Listing>,
    /// Only the cache may be used.
    is_offline: bool,
    side_files: Vec<RemoteFile>,
    /// Without the external data of an ONNX model, which only its graph names.
    weights: Vec<RemoteFile>,
    has_data_files: bool,
}

impl Download {
    /// Asks the hub what `name` stands for, which is spelt as for [`download`](crate::download). Of
    /// the files, it fetches at most a checkpoint's index.
    ///
    /// From now on `on_warning` is told of each wait, of a rejected token, and of a copy that is
    /// used because the hub fails. `Break` from `on_progress` ends a wait. Here and in the other
    /// steps, its `total` is 0 while no file is being fetched.
    pub fn find(
        name: &str,
        wanted: Wanted,
        on_progress: impl Fn(Progress) -> ControlFlow<()> + Sync,
        on_warning: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Self> {
        let repository = Repository::parse(name)?;
        let client = Arc::new(Client::new(Environment::read()?, repository, Box::new(on_warning)));
        let repository = &client.repository;
        let copy = match Self::cached(&client, wanted) {
            // A commit never changes.
            Ok(copy) if client.environment.is_offline || is_commit(&repository.revision) => {
                return Ok(copy);
            }
            Err(lack) if client.environment.is_offline => {
                return Err(repository.unreadable(format!("HF_HUB_OFFLINE is set, and {lack}")));
            }
            copy => copy.ok(),
        };
        let cancel = &cancel_by(&on_progress);
        let wait = if copy.is_some() { Wait::Briefly } else { Wait::ForContact };
        let revision = match (client.retry(wait, cancel, || Revision::ask(&client)), copy) {
            (Ok(revision), Some(copy)) if revision.commit == copy.commit => return Ok(copy),
            (Ok(revision), _) => revision,
            (Err(HubFault::Local(error)), _) => return Err(error),
            (Err(fault), Some(copy)) if fault.status() != Some(StatusCode::NOT_FOUND) => {
                client.warn(format!("{fault}; using the copy in the cache"));
                return Ok(copy);
            }
            (Err(fault), _) => return Err(client.explain(fault, None)),
        };
        let commit = revision.commit.clone();
        let mut download = Self::new(&client, commit, |cache, commit| {
            let saved = match cache.listing(commit) {
                Some(tree) if tree.is_tree => return Ok(tree),
                saved => saved,
            };
            let listing = Listing::ask(&client, revision, cancel);
            let mut listing = listing.map_err(|fault| client.explain(fault, None))?;
            if let Some(saved) = saved {
                listing.complete_from(saved);
            }
            cache.save_listing(commit, &listing);
            Ok(listing)
        })?;
        download.choose_files(wanted, &on_progress)?;
        Ok(download)
    }

    fn new<E>(
        client: &Arc<Client>,
        commit: String,
        list: impl FnOnce(&Cache, &str) -> Result<Listing, E>,
    ) -> Result<Self, E> {
        let cache = Cache::new(&client.environment.cache, &client.repository);
        Ok(Self {
            client: client.clone(),
            listing: Mutex::new(list(&cache, &commit)?),
            cache,
            commit,
            is_offline: false,
            side_files: Vec::new(),
            weights: Vec::new(),
            has_data_files: false,
        })
    }

    /// The copy in the cache if that is whole, and otherwise what is wrong with it.
    fn cached(client: &Arc<Client>, wanted: Wanted) -> Result<Self, String> {
        let cache = Cache::new(&client.environment.cache, &client.repository);
        let commit = cache.commit_of(&client.repository.revision);
        let commit = commit.filter(|commit| cache.snapshot(commit).is_dir());
        let commit = commit.ok_or("it is not in the cache")?;
        let snapshot = cache.snapshot(&commit);
        let way_out = format!(
            "run once with the hub, or name the path {} to use what is there",
            snapshot.display()
        );
        let unlisted = || format!("the cache has no list of its files to check it by; {way_out}");
        let mut copy =
            Self::new(client, commit, |cache, commit| cache.listing(commit).ok_or_else(unlisted))?;
        copy.is_offline = true;
        let unseen = |_| ControlFlow::Continue(());
        match copy.choose_files(wanted, &unseen).and_then(|()| copy.fetch_all(&unseen)) {
            Ok(()) => Ok(copy),
            Err(Error::Read { cause, .. }) => Err(format!("{cause}; {way_out}")),
            Err(Error::Input { problem, .. }) => Err(problem),
            Err(error) => Err(error.to_string()),
        }
    }

    fn choose_files(&mut self, wanted: Wanted, on_progress: OnProgress) -> Result<()> {
        let repository = &self.client.repository;
        let cancel = &cancel_by(on_progress);
        let needed = needed::select(&lock(&self.listing).names(), repository, wanted);
        let mut needed = needed.map_err(|problem| repository.unsuitable(problem))?;
        if let Some(index) = needed.index {
            self.fetch_missing(&self.describe(std::slice::from_ref(&index), cancel)?, on_progress)?;
            let Index { shards, .. } =
                Index::read(&self.snapshot().join(&index)).map_err(|error| match error {
                    Error::Input { problem, .. } => {
                        repository.unsuitable(format!("{index}: {problem}"))
                    }
                    error => error,
                })?;
            for shard in shards {
                needed.weights.push(self.beside(&index, &shard.to_string_lossy(), "index")?);
            }
            needed.side_files.push(index);
        }
        self.side_files = self.describe(&needed.side_files, cancel)?;
        self.weights = self.describe(&needed.weights, cancel)?;
        self.has_data_files = wanted == Wanted::Model && needed.weights == [&*repository.path];
        Ok(())
    }

    /// Resolves `name`, as the index or the ONNX graph `file` spells it, to a path in the
    /// repository.
    fn beside(&self, file: &str, name: &str, what: &str) -> Result<String> {
        let folder = &file[..file.rfind('/').map_or(0, |slash| slash + 1)];
        let path = format!("{folder}{}", name.trim_start_matches("./"));
        if lock(&self.listing).names().contains(&*path) {
            return Ok(path);
        }
        let problem = format!("its {what} names {name}, which the repository lacks");
        Err(self.client.repository.unsuitable(problem))
    }

    /// Asks the hub about those files of which the listing has only the name.
    fn describe(&self, names: &[String], cancel: Cancel) -> Result<Vec<RemoteFile>> {
        let Self { client, commit, listing, .. } = self;
        let is_unknown = |name: &&String| lock(listing).file(name).is_none();
        let unknown: Vec<_> = names.iter().filter(is_unknown).collect();
        if !unknown.is_empty() && !self.is_offline {
            parallel::for_each(&unknown, cancel, |&name, cancel| {
                let entry =
                    client.retry(Wait::Fully, cancel, || ListedFile::ask(client, commit, name));
                let entry = entry.map_err(|fault| client.explain(fault, Some(name)))?;
                lock(listing).files.insert(name.clone(), entry);
                Ok(())
            })?;
            self.cache.save_listing(commit, &lock(listing));
        }
        let listing = lock(listing);
        names.iter().map(|name| listing.file(name).ok_or_else(|| self.lacking(name))).collect()
    }

    fn lacking(&self, name: &str) -> Error {
        self.client.repository.unreadable(format!("the cache has no whole copy of {name}"))
    }

    fn snapshot(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Where it is in the cache, or will be.
    pub fn path(&self) -> PathBuf {
        self.path_in(self.snapshot())
    }

    fn path_in(&self, mut snapshot: PathBuf) -> PathBuf {
        snapshot.extend(self.client.repository.path.split_terminator('/'));
        snapshot
    }

    /// Whether the cache has all of its weights, if only from another commit.
    pub fn has_weights(&self) -> bool {
        let has = |file: &RemoteFile| self.cache.copy_of(&self.commit, file).is_some();
        self.weights.iter().all(has)
            && self.data_files(&|| Ok(())).is_ok_and(|files| files.iter().all(has))
    }

    /// Fetches what the cache lacks, and returns the [`path`](Self::path). Fails at once if the
    /// disk has too little room. `Break` from `on_progress` cancels it, and a later call resumes.
    pub fn fetch(
        &self,
        on_progress: impl Fn(Progress) -> ControlFlow<()> + Sync,
    ) -> Result<PathBuf> {
        self.fetch_all(&on_progress)?;
        // Only now does the ref move, so that it always names a snapshot that is complete.
        self.cache.set_commit_of(&self.client.repository.revision, &self.commit)?;
        Ok(self.path())
    }

    fn fetch_all(&self, on_progress: OnProgress) -> Result<()> {
        self.fetch_missing(&[&self.side_files[..], &self.weights].concat(), on_progress)?;
        self.fetch_missing(&self.data_files(&cancel_by(on_progress))?, on_progress)
    }

    fn fetch_missing(&self, files: &[RemoteFile], on_progress: OnProgress) -> Result<()> {
        let Self { client, cache, commit, .. } = self;
        let missing = files.iter().filter(|file| !cache.has(commit, file));
        let missing: Vec<_> = missing.cloned().collect();
        match missing.first() {
            None => return Ok(()),
            Some(file) if self.is_offline => return Err(self.lacking(&file.name)),
            Some(_) => self.check_room_for(missing.iter(), 0)?,
        }
        let result = Transfer { client, cache, commit }.fetch(&missing, on_progress);
        let mut listing = lock(&self.listing);
        if result.is_err() && !listing.is_tree {
            // A mirror that fails may also have given wrong sizes or hashes. They are forgotten, so
            // the next run asks again.
            for file in missing.iter().filter(|file| !cache.has(commit, file)) {
                listing.files.insert(file.name.clone(), ListedFile::default());
            }
            cache.save_listing(commit, &listing);
        }
        result
    }

    /// The external data of an ONNX model whose graph is in the cache.
    fn data_files(&self, cancel: Cancel) -> Result<Vec<RemoteFile>> {
        let graph = self.weights.first().filter(|_| self.has_data_files);
        let Some(graph) = graph.and_then(|file| self.cache.copy_of(&self.commit, file)) else {
            return Ok(Vec::new());
        };
        let locations = headers::fill_header(&Source::open(&graph)?, &mut |_| Ok(()));
        self.describe_data(&locations.unwrap_or_default(), cancel)
    }

    fn describe_data(
        &self,
        locations: &BTreeSet<String>,
        cancel: Cancel,
    ) -> Result<Vec<RemoteFile>> {
        let graph = &self.client.repository.path;
        let names = locations.iter().map(|location| self.beside(graph, location, "graph"));
        let mut names = names.collect::<Result<BTreeSet<_>>>()?;
        names.remove(graph);
        self.describe(&Vec::from_iter(names), cancel)
    }

    /// Fetches the configs, the tokenizer and the headers. None if the headers cannot be had without
    /// the weights, as for an ONNX file on a server that knows no ranges, or if the hub is not in use.
    pub fn preview(
        &self,
        on_progress: impl Fn(Progress) -> ControlFlow<()> + Sync,
    ) -> Result<Option<Preview>> {
        let cancel = &cancel_by(&on_progress);
        if self.is_offline {
            return Ok(None);
        }
        self.fetch_missing(&self.side_files, &on_progress)?;
        let scratch = self.cache.scratch();
        let folder = Temporary::folder(scratch.clone(), false).map_err(Error::write(&scratch))?;
        // The preview has a cache's folder layout, because a model takes its name from that.
        let snapshot = self.cache.below(&scratch).snapshot(&self.commit);
        for file in &self.side_files {
            let copy = snapshot.join(&file.name);
            let original = self.snapshot().join(&file.name);
            let copied =
                fs::create_dir_all(folder_of(&copy)).and_then(|()| fs::copy(original, &copy));
            copied.map_err(Error::write(&copy))?;
        }
        let reads = Arc::default();
        let create = |file: &RemoteFile| {
            let path = snapshot.join(&file.name);
            HollowFile::create(&path, file.clone(), &self.client, &self.commit, &reads)
        };
        let mut files = self.weights.iter().map(create).collect::<Result<Vec<_>>>()?;
        let locations = Mutex::new(BTreeSet::new());
        let needs_weights = AtomicBool::new(false);
        parallel::for_each(&files, cancel, |file, cancel| {
            match file.fill_header(cancel) {
                Ok(found) => lock(&locations).extend(found),
                Err(Unread::AmongWeights) => needs_weights.store(true, Relaxed),
                Err(Unread::Failed(error)) => return Err(error),
            }
            Ok(())
        })?;
        if needs_weights.into_inner() {
            return Ok(None);
        } else if self.has_data_files {
            for file in self.describe_data(&lock(&locations), cancel)? {
                files.push(create(&file)?);
            }
        }
        Ok(Some(Preview { path: self.path_in(snapshot), files, reads, _folder: folder }))
    }

    /// Fails if the cache's disk cannot hold the weights of `preview`, and those of the `outputs`
    /// that go to the same disk. Each of these is a path and a size.
    pub fn check_room<'a>(
        &self,
        preview: &Preview,
        outputs: impl IntoIterator<Item = (&'a Path, u64)>,
    ) -> Result<()> {
        let beside = outputs.into_iter().filter(|(path, _)| self.cache.shares_disk_with(path));
        let output_bytes = beside.map(|(_, bytes)| bytes).fold(0, u64::saturating_add);
        self.check_room_for(preview.files.iter().map(|file| &file.remote), output_bytes)
    }

    fn check_room_for<'a>(
        &self,
        files: impl Iterator<Item = &'a RemoteFile>,
        output_bytes: u64,
    ) -> Result<()> {
        let still_to_come = |file: &RemoteFile| {
            if self.cache.copy_of(&self.commit, file).is_some() {
                return 0;
            }
            file.len - partial::recorded(&self.cache.blob(file), file.len).bytes()
        };
        let download_bytes = files.map(still_to_come).fold(0, u64::saturating_add);
        let free = self.cache.free_bytes().unwrap_or(u64::MAX);
        if download_bytes.saturating_add(output_bytes) <= free {
            return Ok(());
        }
        let mut needs = format!("{} MiB", download_bytes.div_ceil(1 << 20));
        if output_bytes > 0 {
            needs += &format!(" and the outputs {} MiB", output_bytes.div_ceil(1 << 20));
        }
        let problem = format!(
            "{} needs {needs}, and the disk has {} MiB free; make room, or set HF_HUB_CACHE to a \
             folder on another disk",
            self.client.repository.label,
            free >> 20
        );
        let cause = io::Error::new(io::ErrorKind::StorageFull, problem);
        Err(Error::write(&self.client.environment.cache)(cause))
    }
}

/// Polls the progress callback, so that it can cancel a wait in which no bytes arrive.
fn cancel_by(on_progress: OnProgress<'_>) -> impl Fn() -> Result<()> + Sync {
    move || {
        let flow = on_progress(Progress::new(Stage::Downloading, 0, 0));
        flow.continue_value().ok_or(Error::Interrupted)
    }
}
