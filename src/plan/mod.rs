//! Decides each tensor's format and place from headers alone, and finds every foreseeable refusal.

mod catalog;
mod gguf;
mod onnx;
mod options;
mod pattern;
mod report;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::container::Container;
use crate::engine::{self, Hardware, Outcome, Progress, Work};
use crate::error::{Error, Result};
use crate::source::Source;
pub use catalog::{TypeInfo, is_type, types};
use options::Kind;
pub use options::{Options, Override};
pub use report::{LeftAlone, Nodes, Output, PlannedTensor};

/// An open model whose header has been checked.
pub struct Model {
    pub(crate) path: PathBuf,
    pub(crate) container: Container,
}

/// Everything about a job except the encoding itself.
pub struct Plan {
    work: Work,
    outputs: Vec<Output>,
    warnings: Vec<String>,
}

impl Model {
    /// Opens a model, and tells its container from its content.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Container::open(path).map(|container| Self { path: path.into(), container })
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        match &self.container {
            Container::Gguf(model) => model.shards.iter().map(|shard| shard.len() as u64).sum(),
            Container::Onnx(model) => {
                model.file.len() as u64 + model.data_files.iter().map(|it| it.1).sum::<u64>()
            }
        }
    }

    /// Plans to write the model as each of `types`, which are separated by commas, in one pass.
    ///
    /// `{type}` in `output` stands for the type's name. Otherwise a folder, which is also what a
    /// list of types or a final slash implies, receives `<name>-<TYPE>.<extension>`. With no
    /// `output` the name is the replaced tool's default.
    ///
    /// Only a size target reads any weights, on rayon's current thread pool.
    pub fn plan(&self, types: &str, output: Option<&Path>, options: &Options) -> Result<Plan> {
        let output = if types.contains(',') {
            if options.has_target() || options.save_recipe.is_some() {
                return Err(Error::Usage("a size target and --save-recipe take one TYPE".into()));
            }
            output.map(for_many_types).transpose()?
        } else {
            output.map(Into::into)
        };
        let work = Work { resume: options.resume, ..Work::default() };
        let mut plan = Plan { work, outputs: Vec::new(), warnings: Vec::new() };
        for type_name in types.split(',') {
            let mut part = self.plan_one(type_name.trim(), output.as_deref(), options)?;
            // A type may be in the list twice, under two of its names.
            if plan.outputs.iter().all(|known| known.type_name != part.outputs[0].type_name) {
                part.warnings.retain(|warning| !plan.warnings.contains(warning));
                plan.warnings.extend(part.warnings);
                plan.outputs.extend(part.outputs);
                plan.work.absorb(part.work);
            }
        }
        Ok(plan)
    }

    fn plan_one(&self, type_name: &str, output: Option<&Path>, options: &Options) -> Result<Plan> {
        match &self.container {
            Container::Gguf(model) => {
                options.check_for(Kind::Gguf)?;
                gguf::plan(model, type_name, output, options)
            }
            Container::Onnx(model) => {
                options.check_for(Kind::Onnx)?;
                onnx::plan(model, type_name, output, options)
            }
        }
    }
}

impl Plan {
    /// What it will write.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// What the user may not expect of it. Like errors, these may quote names from the model.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Writes the outputs, whole or not at all. Worker threads call `on_progress` after each
    /// chunk, and `Break` from it cancels the run.
    pub fn run(
        &self,
        hardware: &Hardware,
        on_progress: impl Fn(Progress) -> ControlFlow<()> + Sync,
    ) -> Result<Outcome> {
        engine::run(&self.work, hardware, &on_progress)
    }
}

const TYPE_PLACEHOLDER: &str = "{type}";

/// One file cannot hold several types, so `output` has to be a pattern or a folder.
fn for_many_types(output: &Path) -> Result<PathBuf> {
    let is_model_name = output
        .extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("gguf") || it.eq_ignore_ascii_case("onnx"));
    if output.to_string_lossy().contains(TYPE_PLACEHOLDER) {
        Ok(output.into())
    } else if is_model_name && !output.is_dir() {
        Err(Error::Usage(format!(
            "for several types, OUTPUT is a folder or has {TYPE_PLACEHOLDER} in it"
        )))
    } else {
        Ok(output.join(""))
    }
}

/// The file that `output` means: itself, or one named after the input if it is a folder.
fn output_file(input: &Path, output: &Path, type_name: &str, extension: &str) -> PathBuf {
    let filled =
        output.to_str().map(|text| PathBuf::from(text.replace(TYPE_PLACEHOLDER, type_name)));
    let output = filled.as_deref().unwrap_or(output);
    if !output.is_dir() && !output.to_string_lossy().ends_with(std::path::is_separator) {
        return output.into();
    }
    let stem = input.file_stem().unwrap_or_default().to_string_lossy();
    let is_precision =
        |word: &str| ["bf16", "f16", "f32"].iter().any(|it| it.eq_ignore_ascii_case(word));
    let name = stem
        .rsplit_once(['-', '.'])
        .filter(|(_, last)| is_precision(last))
        .map_or(&*stem, |(name, _)| name);
    output.join(format!("{name}-{type_name}.{extension}"))
}

/// Reads a file that a user has typed. Editors on Windows start it with a byte order mark.
fn read_text(path: &Path) -> Result<String> {
    const LARGEST: usize = 16 << 20;
    let file = Source::open(path)?;
    if file.len() > LARGEST {
        return Err(Error::input(
            path,
            format!("it is larger than the limit of {} MiB for text", LARGEST >> 20),
        ));
    }
    // UTF-16 with no mark passes for UTF-8, but for its zeros.
    let text = str::from_utf8(&file).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::input(path, "it is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Names a few of many things: "a, b, c and 4 more".
fn some_of(names: &[String]) -> String {
    match names.split_at_checked(3) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}
