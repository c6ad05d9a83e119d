//! Chooses each tensor's format, from the user's flags, the user's rules and a built-in base.

mod acestep;
mod flags;
mod generic;
mod llama_cpp;

use super::choice::Choice;
use super::file_type::{FileType, tensor_format};
use super::names::{self, layer_of};
use crate::container::gguf::{Metadata, Tensor};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::plan::Options;
use crate::plan::recipe_file::{self, RecipeFile, Vocabulary};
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
            tensor.raw_name == b"token_embd.weight" || layer_of(&tensor.name()).is_some()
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
    Generic,
}

pub struct Recipe {
    pub name: String,
    base: Base,
    file_type: FileType,
    /// Every tensor that no flag or rule names gets the base type.
    is_pure: bool,
    allows_requantizing: bool,
    flags: Flags,
    file: RecipeFile<Format>,
    mix: Mix,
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
        metadata: &Metadata,
        tensors: &[Tensor],
        file_type: FileType,
        has_imatrix: bool,
        options: &Options,
    ) -> Result<Self> {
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
            Base::LlamaCpp => Mix::LlamaCpp(llama_cpp::Mix::new(
                metadata,
                tensors,
                file_type,
                has_imatrix,
                flags.output,
            )),
            Base::AceStep => Mix::AceStep(acestep::Mix::new(metadata, file_type, is_pure)?),
            Base::Generic => Mix::Generic,
        };
        let name = path
            .map_or(base.name().into(), |path| format!("{} over {}", path.display(), base.name()));
        Ok(Self {
            name,
            base,
            file_type,
            is_pure,
            allows_requantizing: options.allow_requantize,
            flags,
            file,
            mix,
        })
    }

    /// llama-quantize sorts the tensors, where the other tools keep their order.
    pub fn sorts_tensors(&self) -> bool {
        matches!(self.mix, Mix::LlamaCpp(_))
    }

    /// Tools that are built on ggml drop the dimensions of 1 at the end of a shape.
    pub fn trims_shapes(&self) -> bool {
        !matches!(self.mix, Mix::Generic)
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
        let (columns, is_open) = (tensor.shape[0], reason == BASE_TYPE);
        if format.fits(columns) {
            return Decision { format, reason, is_fallback: false, is_open };
        }
        let narrower = Some(llama_cpp::narrower(format)).filter(|it| it.fits(columns));
        let stand_in = match self.mix {
            Mix::LlamaCpp(_) => narrower.unwrap_or(Format::F16),
            Mix::AceStep(_) => tensor.format,
            Mix::Generic => narrower.unwrap_or(tensor.format),
        };
        Decision {
            format: stand_in,
            reason: format!("rows of {columns} do not fit {format}, from {reason}"),
            is_fallback: true,
            is_open,
        }
    }

    /// The format of a tensor that no flag or rule may change.
    fn kept(&self, tensor: &Tensor) -> Option<(Format, &'static str)> {
        let as_it_is = |reason| (tensor.format, reason);
        if self.file_type == FileType::COPY {
            return Some(as_it_is("COPY"));
        }
        let by_base = match &self.mix {
            Mix::LlamaCpp(_) => names::reason_to_keep(tensor).map(as_it_is),
            Mix::AceStep(_) if tensor.format.is_quantized() && !self.allows_requantizing => {
                Some(as_it_is("already quantized"))
            }
            Mix::AceStep(mix) => mix.kept(tensor),
            Mix::Generic => generic::reason_to_keep(tensor).map(as_it_is),
        };
        let has_weights = tensor.format.is_float() || tensor.format.is_quantized();
        by_base.or((!has_weights).then(|| as_it_is("not F32, F16 or BF16")))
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
            Mix::Generic => None,
        };
        let base = self.file_type.base();
        let (format, reason) = mixed.filter(|it| it.0 != base).unwrap_or((base, BASE_TYPE));
        let by_rule = self.file.choose(&tensor.name(), &tensor.shape);
        by_rule.map_or((format, reason.into()), |(format, rule)| {
            (format.unwrap_or(tensor.format), rule)
        })
    }

    /// The text of a recipe that makes these same choices.
    pub fn pinning(&self, choices: &[Choice]) -> String {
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
        self.flags.warnings().into_iter().chain(self.file.warnings())
    }
}
