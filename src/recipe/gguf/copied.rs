//! A mix that is copied from another GGUF file of the same architecture, such as a publisher's.
//! Only that file's header is read.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::kept;
use super::mtp::mtp_layers;
use super::prune::Pruning;
use crate::container::Container;
use crate::container::gguf::{Gguf, GgufTensor, MAGIC};
use crate::error::terms::{EFFORT, IMATRIX};
use crate::error::{Error, Result, some_of};
use crate::format::Format;
use crate::io::read_start;
use crate::model::LayerName;
use crate::recipe::catalog::FileType;
use crate::recipe::reason::Reason;

const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

pub struct CopiedMix {
    /// The file that the mix is copied from, followed by its other shards.
    pub paths: Vec<PathBuf>,
    /// That file's `general.file_type`, if it is a quantized type that requant knows.
    pub label: Option<FileType>,
    /// The publisher's name for the mix, such as `Q4_K_XL`.
    pub type_name: Option<String>,
    had_imatrix: bool,
    /// The format of each tensor, keyed by its name after pruning.
    formats: HashMap<String, Copied>,
    /// The model's weights that have no counterpart in the copied file.
    lacking: Vec<String>,
}

struct Copied {
    format: Format,
    /// The tensor whose format was copied, if it has a different name.
    stand_in: Option<&'static str>,
}

/// Whether a recipe is a GGUF file.
pub fn is_gguf(path: &Path) -> bool {
    read_start(path, MAGIC.len()).is_ok_and(|start| start == MAGIC)
}

impl CopiedMix {
    /// Reads the mix from `recipe`, or returns None if that is not a GGUF file.
    pub fn open(recipe: Option<&Path>, model: &Gguf, pruning: &Pruning) -> Result<Option<Self>> {
        let Some(path) = recipe.filter(|path| is_gguf(path)) else { return Ok(None) };
        let Container::Gguf(other) = Container::open(path)? else { return Ok(None) };
        check_architecture(&other, model)?;

        let others: HashMap<_, _> =
            other.tensors.iter().map(|tensor| (tensor.name().into_owned(), tensor)).collect();
        let is_tied = model.tensors.iter().all(|tensor| tensor.name() != OUTPUT);
        let architecture = model.metadata.architecture();
        let mut formats = HashMap::new();
        let mut lacking = Vec::new();
        let mut lacking_weights = 0;
        let mut found_weights = 0;
        let mtp_layers = mtp_layers(&model.tensors);
        for tensor in &model.tensors {
            let name = tensor.name();
            let Some(new_name) = pruning.rename(&name) else { continue };
            let is_weight = kept::reason_to_keep(&architecture, tensor).is_none();
            let stand_in = stand_in_for(&name, is_tied, &others);
            match others.get(stand_in.unwrap_or(&name)) {
                Some(theirs) => {
                    if is_weight {
                        check_shape(theirs, &other, tensor, model)?;
                        found_weights += tensor.weights();
                    }
                    formats.insert(new_name, Copied { format: theirs.format(), stand_in });
                }
                // Many published files lack the MTP layers, which then get their usual formats.
                None if LayerName::in_gguf(&name).is_some_and(|it| mtp_layers.contains(&it)) => {}
                None if is_weight => {
                    lacking_weights += tensor.weights();
                    lacking.push(new_name);
                }
                None => {}
            }
        }
        if lacking_weights > found_weights {
            let problem = format!(
                "it lacks most of the model's weights, such as {}; take a file of the same base model",
                some_of(&lacking)
            );
            return Err(Error::input(path, problem));
        }

        let label = other.metadata.count("general.file_type").ok().flatten();
        let label = label.and_then(|id| FileType::from_name(&id.to_string()).ok());
        let label = label.filter(|label| label.base().is_quantized());
        Ok(Some(Self {
            paths: other.shards.iter().map(|shard| shard.path().into()).collect(),
            label,
            type_name: type_in(&other.name.to_string_lossy()).or(label.map(FileType::name)),
            had_imatrix: other.metadata.get("quantize.imatrix.file").is_some(),
            formats,
            lacking,
        }))
    }

    /// The name of the file, without its folder.
    pub fn name(&self) -> String {
        self.paths[0].file_name().unwrap_or_default().display().to_string()
    }

    pub fn choose(&self, name: &str) -> Option<(Format, Reason)> {
        let &Copied { format, stand_in } = self.formats.get(name)?;
        Some((format, Reason::Copied { stand_in }))
    }

    /// Lists the warnings about the copy. `asked` is the type that the user asked for, which
    /// applies only to the tensors that the copied file lacks.
    pub fn warnings(&self, asked: FileType, has_imatrix: bool) -> Vec<String> {
        let name = self.name();
        let mut warnings = Vec::new();
        if !self.lacking.is_empty() {
            let lacking = some_of(&self.lacking);
            let rest =
                if asked == FileType::AUTO { asked.base().to_string() } else { asked.name() };
            warnings.push(format!("{name} has no {lacking}, so those tensors default to {rest}"));
        } else if asked != FileType::AUTO && self.label.map(FileType::id) != Some(asked.id()) {
            let asked = asked.name();
            warnings.push(format!("every type is copied from {name}, so {asked} changes nothing"));
        }
        if self.had_imatrix && !has_imatrix {
            warnings.push(format!(
                "{name} was made with an imatrix, which cannot be copied from it; for the same quality, pass {IMATRIX} or {EFFORT} best"
            ));
        }
        warnings
    }
}

/// Names the tensor whose format `name` takes when only one of the two models ties its LM head to
/// its embedding. Returns None if `name` takes the format of its namesake.
fn stand_in_for(
    name: &str,
    is_tied: bool,
    others: &HashMap<String, &GgufTensor>,
) -> Option<&'static str> {
    let bytes_per_row = |name: &str| {
        let tensor = others.get(name)?;
        Some(tensor.format().bytes_for(tensor.shape[0]))
    };
    match name {
        OUTPUT if !others.contains_key(OUTPUT) => Some(EMBEDDING),
        // A tied embedding is also the LM head, so it gets the more precise of the two formats.
        EMBEDDING if is_tied && bytes_per_row(OUTPUT) > bytes_per_row(EMBEDDING) => Some(OUTPUT),
        _ => None,
    }
}

fn check_architecture(other: &Gguf, model: &Gguf) -> Result<()> {
    let kind = other.metadata.text("general.type").ok().flatten();
    let theirs = other.metadata.architecture();
    let ours = model.metadata.architecture();
    let problem = if kind == Some(b"imatrix") {
        format!("it is an imatrix, not a model; pass it to {IMATRIX}")
    } else if theirs != ours {
        format!("its architecture is '{theirs}', and the model's is '{ours}'")
    } else if let (Some(theirs), Some(ours)) =
        (other.metadata.layers_without_mtp(), model.metadata.layers_without_mtp())
        && theirs != ours
    {
        format!("it is a model of another size: it has {theirs} layers, and the model has {ours}")
    } else {
        return Ok(());
    };
    Err(Error::input(&other.path, problem))
}

/// Checks that two tensors have the same number of weights, since a converter for diffusion models
/// may reshape them. The vocabulary size may differ, since a fine-tune may add tokens.
fn check_shape(theirs: &GgufTensor, other: &Gguf, ours: &GgufTensor, model: &Gguf) -> Result<()> {
    let differs_in_vocabulary = theirs.shape[0] == ours.shape[0]
        && has_a_row_per_token(theirs, other)
        && has_a_row_per_token(ours, model);
    if theirs.weights() == ours.weights() || differs_in_vocabulary {
        return Ok(());
    }
    let name = theirs.name();
    let problem = format!(
        "it is a model of another size: its tensor '{name}' has the shape {:?}, and the model's has {:?}",
        theirs.trimmed_shape(),
        ours.trimmed_shape()
    );
    Err(Error::input(&other.path, problem).in_tensor(&name))
}

fn has_a_row_per_token(tensor: &GgufTensor, model: &Gguf) -> bool {
    let embedding = model.tensors.iter().find(|tensor| tensor.raw_name == EMBEDDING.as_bytes());
    embedding.is_some_and(|embedding| embedding.dimension(1) == tensor.dimension(1))
}

/// Finds the type in a file's name, such as `Q4_K_XL` in `Qwen3-8B-UD-Q4_K_XL`. Such a mix has no
/// `general.file_type` of its own.
fn type_in(file_stem: &str) -> Option<String> {
    let is_type = |word: &String| {
        let mut widths = ["Q", "IQ", "TQ"].iter().filter_map(|prefix| word.strip_prefix(prefix));
        widths.any(|rest| matches!(rest.as_bytes(), [b'1'..=b'8', b'_', ..]))
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    file_stem.rsplit(['-', '.']).map(str::to_ascii_uppercase).find(is_type)
}
