//! Chooses each tensor's format, from the user's flags, the user's rules and a built-in base.

mod acestep;
mod flags;
mod generic;
mod kept;
mod llama_cpp;

use std::path::Path;

use super::choice::Choice;
use super::file_type::{FileType, tensor_format};
use crate::container::gguf::{Metadata, Tensor};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::model::LayerName;
use crate::plan::recipe_file::{self, RecipeFile, Vocabulary};
use crate::plan::{Options, some_of};
use flags::Flags;

const BASE_TYPE: &str = "the base type";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Base {
    LlamaCpp,
    AceStep,
    Generic,
}

impl Base {
    const NAMES: [&str; 3] = ["llama.cpp", "acestep", "generic"];

    fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    fn from_name(name: &str) -> Option<Self> {
        [Self::LlamaCpp, Self::AceStep, Self::Generic]
            .into_iter()
            .find(|base| base.name().eq_ignore_ascii_case(name.trim()))
    }

    fn detect(metadata: &Metadata, tensors: &[Tensor]) -> Self {
        let is_llama_name = |tensor: &Tensor| {
            tensor.raw_name == b"token_embd.weight" || LayerName::in_gguf(&tensor.name()).is_some()
        };
        match &*metadata.architecture() {
            name if name.starts_with("acestep-") => Self::AceStep,
            name if name != "clip" && tensors.iter().any(is_llama_name) => Self::LlamaCpp,
            _ => Self::Generic,
        }
    }
}

enum Mix {
    LlamaCpp(llama_cpp::Mix),
    AceStep(acestep::Mix),
    Generic(generic::Reader),
}

pub struct Recipe {
    pub name: String,
    base: Base,
    architecture: String,
    file_type: FileType,
    /// Every tensor that no flag or rule names gets the base type.
    is_pure: bool,
    allows_requantizing: bool,
    flags: Flags,
    file: RecipeFile<Format>,
    mix: Mix,
    /// The tensors that a flag or a rule has converted, though the base would spare them.
    forced: Vec<String>,
}

pub struct Decision {
    pub format: Format,
    pub reason: String,
    /// The format is a stand-in for one whose blocks do not divide the rows.
    pub is_fallback: bool,
    /// No flag or rule has chosen it, and a size target may.
    pub is_open: bool,
}

impl Recipe {
    pub fn new(
        input: &Path,
        metadata: &Metadata,
        tensors: &[Tensor],
        file_type: FileType,
        has_imatrix: bool,
        options: &Options,
    ) -> Result<Self> {
        let wrong_kind =
            |key| Error::input(input, format!("it has {key}; --override-kv can replace it"));
        metadata.text("general.architecture").map_err(wrong_kind)?;
        let architecture = metadata.architecture();
        let named = options.recipe.as_ref().and_then(|name| Base::from_name(name.to_str()?));
        let path = options.recipe.as_deref().filter(|_| named.is_none());
        if let Some(path) = path.filter(|path| !path.exists() && path.extension().is_none()) {
            return Err(Error::Usage(format!(
                "the recipe '{}' is neither a file nor llama.cpp, acestep or generic",
                path.display()
            )));
        }
        let file =
            RecipeFile::open(path, Vocabulary { bases: &Base::NAMES, parse_type: &tensor_format })?;
        let base = named
            .or(file.base.and_then(Base::from_name))
            .unwrap_or_else(|| Base::detect(metadata, tensors));
        let is_pure = options.pure || file_type.base().is_float();
        let flags = Flags::new(options, is_pure && base == Base::LlamaCpp)?;
        let is_pure = is_pure || file_type == FileType::AUTO;
        let mix = match base {
            Base::LlamaCpp => Mix::LlamaCpp(
                llama_cpp::Mix::new(metadata, tensors, file_type, has_imatrix, flags.output)
                    .map_err(wrong_kind)?,
            ),
            Base::AceStep => {
                let layers =
                    metadata.hyperparameter("block_count").map_err(wrong_kind)?.unwrap_or(0);
                Mix::AceStep(acestep::Mix::new(&architecture, layers, file_type, is_pure)?)
            }
            Base::Generic => Mix::Generic(generic::Reader::of(metadata)),
        };
        let name = path
            .map_or(base.name().into(), |path| format!("{} over {}", path.display(), base.name()));
        Ok(Self {
            name,
            base,
            architecture,
            file_type,
            is_pure,
            allows_requantizing: options.allow_requantize,
            flags,
            file,
            mix,
            forced: Vec::new(),
        })
    }

    /// llama-quantize sorts the tensors, where the other tools keep their order.
    pub fn sorts_tensors(&self) -> bool {
        matches!(self.mix, Mix::LlamaCpp(_))
    }

    /// Tools that are built on ggml drop the dimensions of 1 at the end of a shape.
    pub fn trims_shapes(&self) -> bool {
        !matches!(self.mix, Mix::Generic(_))
    }

    pub fn ignores_overrides(&self) -> bool {
        self.flags.ignores_overrides
    }

    /// Whether a job that ends with no quantized tensor has failed.
    pub fn must_quantize(&self) -> bool {
        self.file_type.base().is_quantized()
            && !matches!(&self.mix, Mix::AceStep(mix) if mix.is_vae)
    }

    /// To be called for each tensor in the order of the output.
    pub fn decide(&mut self, tensor: &Tensor) -> Decision {
        let (format, reason) = match self.kept(tensor) {
            Some((format, reason)) => (format, reason.into()),
            None => self.choose(tensor),
        };
        let decision = self.fit(tensor, format, reason);
        if decision.format != tensor.format() && self.spared(tensor, decision.format).is_some() {
            self.forced.push(tensor.name().into());
        }
        decision
    }

    /// Falls back to another format if the blocks of this one do not divide the rows.
    fn fit(&self, tensor: &Tensor, format: Format, reason: String) -> Decision {
        let (columns, is_open) = (tensor.shape[0], reason == BASE_TYPE);
        if format.fits(columns) {
            return Decision { format, reason, is_fallback: false, is_open };
        }
        let narrower = Some(llama_cpp::narrower(format)).filter(|it| it.fits(columns));
        let fallback = match self.mix {
            Mix::LlamaCpp(_) => narrower.unwrap_or(Format::F16),
            Mix::AceStep(_) => tensor.format(),
            Mix::Generic(_) => narrower.unwrap_or(tensor.format()),
        };
        Decision {
            format: fallback,
            reason: format!("rows of {columns} do not fit {format}, from {reason}"),
            is_fallback: true,
            is_open,
        }
    }

    /// The format of a tensor that no flag or rule may change.
    fn kept(&self, tensor: &Tensor) -> Option<(Format, &'static str)> {
        let as_it_is = |reason| (tensor.format(), reason);
        if self.file_type == FileType::COPY {
            return Some(as_it_is("COPY"));
        }
        let by_base = match &self.mix {
            Mix::LlamaCpp(_) => kept::reason_to_keep(&self.architecture, tensor).map(as_it_is),
            Mix::AceStep(_) if tensor.format().is_quantized() && !self.allows_requantizing => {
                Some(as_it_is("already quantized"))
            }
            Mix::AceStep(mix) => mix.kept(tensor),
            Mix::Generic(_) => generic::reason_to_keep(tensor).map(as_it_is),
        };
        by_base.or((!tensor.format().holds_weights()).then(|| as_it_is("not F32, F16 or BF16")))
    }

    /// Why the base would not give a tensor this format, though a flag or a rule may.
    fn spared(&self, tensor: &Tensor, format: Format) -> Option<&'static str> {
        let Mix::Generic(reader) = &self.mix else { return None };
        reader.reason_to_spare(tensor, format)
    }

    fn choose(&mut self, tensor: &Tensor) -> (Format, String) {
        // As in llama-quantize, a tensor that a flag names is left out of the mix's running counts.
        if let Some(choice) = self.flags.choose(tensor) {
            return choice;
        }
        let mixed = match &mut self.mix {
            _ if self.is_pure => None,
            Mix::LlamaCpp(mix) => mix.choose(tensor),
            Mix::AceStep(mix) => mix.choose(tensor),
            Mix::Generic(_) => None,
        };
        let base = self.file_type.base();
        let spared = self.spared(tensor, base).map(|reason| (tensor.format(), reason));
        let (format, reason) =
            spared.or(mixed.filter(|it| it.0 != base)).unwrap_or((base, BASE_TYPE));
        let by_rule = self.file.choose(&tensor.name(), &tensor.shape);
        by_rule.map_or((format, reason.into()), |(format, rule)| {
            (format.unwrap_or(tensor.format()), rule)
        })
    }

    /// The text of a recipe that makes these same choices.
    pub fn pinning(&self, choices: &[Choice]) -> Result<String> {
        let rules = choices.iter().filter(|choice| self.kept(choice.tensor).is_none());
        let rule = |choice: &Choice| {
            let format = if choice.is_conversion() {
                choice.decision.format.to_string()
            } else {
                "keep".into()
            };
            (choice.tensor.name().into(), format)
        };
        recipe_file::write(self.base.name(), rules.map(rule))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let forced = (!self.forced.is_empty()).then(|| {
            let names = some_of(&self.forced);
            format!(
                "a flag or a rule converts {names}, which the model's reader may need as floats"
            )
        });
        self.flags.warnings().into_iter().chain(self.file.warnings()).chain(forced)
    }
}
