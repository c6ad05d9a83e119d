//! Opens what an argument names: a path, or `hf:` and a name on the hub. Of a model on the hub, the
//! headers come first, so that a job is refused before its weights are downloaded.

use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use requant::{Download, Error, Model, Options, Plan, Preview, Wanted};

use super::arguments::Common;
use super::flags::AdapterArguments;
use super::hub_names::{self, HUB_PREFIX};
use super::progress;
use super::terminal::warn;

pub struct InputArgument<'a> {
    typed: &'a Path,
    common: &'a Common,
    /// None for a path.
    download: Option<Download>,
}

/// A plan or a report of a model, which may have been made from its headers alone.
pub struct Seen<T> {
    pub value: T,
    /// The size of the model.
    pub bytes: u64,
    /// Set if the model is a preview, whose files `value` may still need.
    pub preview: Option<Preview>,
    /// False if `value` was worked out from the zeros that stand in for weights in a preview.
    is_exact: bool,
}

/// Options whose `hf:` names have become paths.
pub struct FetchedOptions {
    pub options: Options,
    /// Holds the headers of a GGUF file that is the recipe, until the plan has been made.
    _recipe: Option<Preview>,
}

/// Downloads the files that the options name with `hf:`.
pub fn fetch_options(mut options: Options, common: &Common) -> Result<FetchedOptions, Error> {
    if let Some(path) = &mut options.imatrix {
        *path = fetch(path, Wanted::File, common)?;
    }
    let mut preview = None;
    if let Some(path) = &mut options.recipe {
        let is_gguf = hub_names::names_gguf(path);
        let wanted = if is_gguf { Wanted::Model } else { Wanted::File };
        let recipe = InputArgument::find_as(path, wanted, common)?;
        if is_gguf && let Some(download) = recipe.pending() {
            preview = recipe.preview(download)?;
        }
        *path = match &preview {
            Some(preview) => preview.path().into(),
            None => recipe.fetch()?,
        };
    }
    Ok(FetchedOptions { options, _recipe: preview })
}

/// The folders of the adapters, in the order in which they are merged.
pub struct Adapters(Vec<PathBuf>);

impl Adapters {
    /// Downloads those that are named with `hf:`.
    pub fn fetch(arguments: &AdapterArguments, common: &Common) -> Result<Self, Error> {
        let folders = arguments.lora.iter().map(|typed| fetch(typed, Wanted::Adapter, common));
        folders.collect::<Result<_, _>>().map(Self)
    }

    pub fn folders(&self) -> &[PathBuf] {
        &self.0
    }

    pub fn add_to(&self, model: Model) -> Model {
        self.0.iter().fold(model, Model::with_lora)
    }
}

/// The path of what `typed` names, which is downloaded if it is on the hub.
pub fn fetch(typed: &Path, wanted: Wanted, common: &Common) -> Result<PathBuf, Error> {
    InputArgument::find_as(typed, wanted, common)?.fetch()
}

impl<'a> InputArgument<'a> {
    pub fn find(typed: &'a Path, common: &'a Common) -> Result<Self, Error> {
        Self::find_as(typed, Wanted::Model, common)
    }

    fn find_as(typed: &'a Path, wanted: Wanted, common: &'a Common) -> Result<Self, Error> {
        let Some(name) = hub_names::name_in(typed)? else {
            return Ok(Self { typed, common, download: None });
        };
        let on_warning = |warning: &str| progress::suspend(|| warn(&[warning.into()]));
        let download = Download::find(name, wanted, common.progress_listener(), on_warning);
        progress::hide();
        let download = download?;
        hub_names::remember(typed, &download.path());
        Ok(Self { typed, common, download: Some(download) })
    }

    fn fetch(&self) -> Result<PathBuf, Error> {
        let Some(download) = &self.download else { return Ok(self.typed.into()) };
        let path = download.fetch(self.common.progress_listener());
        progress::hide();
        path
    }

    /// Downloads it if need be.
    pub fn open(&self) -> Result<Model, Error> {
        Model::open(self.fetch()?).map_err(|error| with_hint(error, self.typed))
    }

    /// Calls `make` on the model, without downloading its weights.
    pub fn look<T>(
        &self,
        threads: Option<usize>,
        make: impl Fn(Model) -> Result<T, Error>,
    ) -> Result<Seen<T>, Error> {
        let Some(download) = self.pending() else { return self.make_of_whole(threads, make) };
        let typed = self.typed.display();
        let Some(seen) = self.make_of_preview(download, threads, make)? else {
            return Err(Error::Usage(format!(
                "{typed}: this needs the weights, which inspect and --dry-run do not download; \
                 run the job itself, or `hf download` first"
            )));
        };
        if !seen.is_exact {
            warn(&[format!(
                "{typed}: its weights were not downloaded, and may change this result"
            )]);
        }
        Ok(seen)
    }

    /// For a real run, downloads the weights once nothing is left that would refuse the job.
    pub fn plan(
        &self,
        is_dry_run: bool,
        resumes: bool,
        threads: Option<usize>,
        plan: impl Fn(Model) -> Result<Plan, Error>,
    ) -> Result<Seen<Plan>, Error> {
        let Some(download) = self.pending() else { return self.make_of_whole(threads, plan) };
        if is_dry_run {
            let seen = self.look(threads, plan)?;
            if let Err(error) = check_room(download, &seen, resumes) {
                warn(&[format!("a real run would be refused: {error}")]);
            }
            return Ok(seen);
        } else if let Some(seen) = self.make_of_preview(download, threads, &plan)? {
            if seen.is_exact {
                seen.value.check(&self.common.hardware(threads))?;
            }
            check_room(download, &seen, resumes)?;
        }
        self.make_of_whole(threads, plan)
    }

    /// Fails if it is no model, and downloads no weights.
    pub fn check(&self) -> Result<(), Error> {
        match self.pending() {
            Some(download) => self.make_of_preview(download, None, |_| Ok(())).map(drop),
            None => self.open().map(drop),
        }
    }

    pub fn is_pending(&self) -> bool {
        self.pending().is_some()
    }

    /// Set if weights have yet to be downloaded.
    fn pending(&self) -> Option<&Download> {
        self.download.as_ref().filter(|download| !download.has_weights())
    }

    fn make_of_whole<T>(
        &self,
        threads: Option<usize>,
        make: impl Fn(Model) -> Result<T, Error>,
    ) -> Result<Seen<T>, Error> {
        let model = self.common.configure(self.open()?, threads);
        let bytes = model.bytes();
        let value = make(model);
        progress::hide();
        Ok(Seen { value: value?, bytes, preview: None, is_exact: true })
    }

    /// None if the headers cannot be had without the weights.
    fn preview(&self, download: &Download) -> Result<Option<Preview>, Error> {
        let preview = download.preview(self.common.progress_listener());
        progress::hide();
        let Some(preview) = preview? else { return Ok(None) };
        hub_names::remember(self.typed, preview.path());
        Ok(Some(preview))
    }

    /// None if `make` needs the model's weights.
    fn make_of_preview<T>(
        &self,
        download: &Download,
        threads: Option<usize>,
        make: impl Fn(Model) -> Result<T, Error>,
    ) -> Result<Option<Seen<T>>, Error> {
        let Some(preview) = self.preview(download)? else { return Ok(None) };
        let made = Model::open(preview.path()).and_then(|model| {
            // A plan reports progress only when it measures the weights.
            let model =
                self.common.configure(model, threads).with_progress(|_| ControlFlow::Break(()));
            let bytes = model.bytes();
            Ok((make(model)?, bytes))
        });
        let is_exact = preview.is_exact()?;
        match made {
            Ok((value, bytes)) => Ok(Some(Seen { value, bytes, preview: Some(preview), is_exact })),
            Err(Error::Interrupted) => Ok(None),
            Err(error) if is_exact || matches!(error, Error::Usage(_)) => Err(error),
            // The zeros that stand in for the weights may be at fault.
            Err(_) => Ok(None),
        }
    }
}

fn check_room(download: &Download, seen: &Seen<Plan>, resumes: bool) -> Result<(), Error> {
    let Some(preview) = &seen.preview else { return Ok(()) };
    // The outputs of a run that is resumed may have their room already.
    let outputs = if resumes { &[] } else { seen.value.outputs() };
    download.check_room(preview, outputs.iter().map(|output| (&*output.path, output.bytes)))
}

fn with_hint(mut error: Error, typed: &Path) -> Error {
    if let Error::Read { cause, .. } = &mut error
        && cause.kind() == io::ErrorKind::NotFound
        && let Some(text) = typed.to_str().filter(|_| typed.symlink_metadata().is_err())
        && resembles_a_repository(text)
    {
        let hint = format!("{cause}; to download it from Hugging Face, write {HUB_PREFIX}{text}");
        *cause = io::Error::new(cause.kind(), hint);
    }
    error
}

fn resembles_a_repository(input: &str) -> bool {
    let id = input.split_once('@').map_or(input, |(id, _)| id);
    let is_word = |word: &str| word.starts_with(|it: char| it.is_ascii_alphanumeric());
    let is_file = [".gguf", ".onnx", ".safetensors", ".bin"].iter().any(|it| id.ends_with(it));
    id.split('/').count() == 2 && id.split('/').all(is_word) && !is_file
}
