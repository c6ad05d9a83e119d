//! Chooses each GGUF tensor's format: by the user's options, else by the user's rules, else by a
//! built-in base.

mod acestep;
mod choice;

mod generic;
mod importance;
mod kept;
mod llama_cpp;
mod name_parts;
mod prune;
mod target;
pub mod typical;

use std::path::Path;

use super::catalog::ContainerKind;
use super::file::{self, KnownNames, RecipeFile};
use super::options::Options;
use super::reason::Reason;
use super::selection::Selection;
use crate::container::gguf::{GgufTensor, Metadata};
use crate::error::terms::{
    LEAVE_OUTPUT_TENSOR, OUTPUT_TENSOR_TYPE, OVERRIDE_KV, PURE, TENSOR_TYPES, TOKEN_EMBEDDING_TYPE,
};
use crate::error::{Error, Result, some_of};
use crate::format::Format;
use crate::model::{LayerName, Role};
use crate::recipe::catalog::FileType;
use crate::recipe::catalog::tensor_format;
pub use choice::{GgufChoice, names_of};

pub use importance::Importance;
pub use prune::Pruning;
pub use target::Target;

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

    fn detect(metadata: &Metadata, tensors: &[GgufTensor]) -> Self {
        let is_llama_name = |tensor: &GgufTensor| {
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
    LlamaCpp(Box<llama_cpp::LlamaCppMix>),
    AceStep(acestep::AceStepMix),
    Generic(generic::LoadedBy),
}

pub struct Recipe {
    pub name: String,
    base: Base,
    architecture: String,
    file_type: FileType,
    /// Every tensor that no option or rule names gets the base type.
    is_pure: bool,
    allows_requantizing: bool,
    leaves_output: bool,
    output_format: Option<(Format, Reason)>,
    embedding_format: Option<(Format, Reason)>,
    selection: Selection<Format>,
    /// As llama-quantize does under `pure` and for a float type.
    ignores_overrides: bool,
    file: RecipeFile<Format>,
    mix: Mix,
    /// The tensors that stay as they are against an option or a rule, for their reader's sake.
    overruled: Vec<String>,
}

impl Recipe {
    pub fn new(
        input: &Path,
        metadata: &Metadata,
        tensors: &[GgufTensor],
        file_type: FileType,
        has_imatrix: bool,
        options: &Options,
    ) -> Result<Self> {
        let wrong_kind =
            |key| Error::input(input, format!("it has {key}; {OVERRIDE_KV} can replace it"));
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
            RecipeFile::open(path, KnownNames { bases: &Base::NAMES, parse_type: &tensor_format })?;
        let base = named
            .or(file.base.and_then(Base::from_name))
            .unwrap_or_else(|| Base::detect(metadata, tensors));
        let ends = file_type.without_large_ends().map(|_| Format::Q8_0);
        let file_type = file_type.without_large_ends().unwrap_or(file_type);
        let is_pure = options.pure || file_type.base().is_float();
        let format_of = |name: &Option<String>| name.as_deref().map(tensor_format).transpose();
        let by_type = ends.map(|it| (it, Reason::Mix("embedding and output")));
        let end = |name, option| {
            Result::Ok(format_of(name)?.map(|it| (it, Reason::Option(option))).or(by_type.clone()))
        };
        let embedding_format = end(&options.token_embedding_type, TOKEN_EMBEDDING_TYPE)?;
        let output_format = end(&options.output_tensor_type, OUTPUT_TENSOR_TYPE)?;
        let output = output_format.as_ref().map(|it| it.0);
        let selection = Selection::new(ContainerKind::Gguf, options, |_| false, tensor_format)?;
        let ignores_overrides = is_pure && base == Base::LlamaCpp;
        let is_pure = is_pure || file_type == FileType::AUTO;
        let mix = match base {
            Base::LlamaCpp => Mix::LlamaCpp(
                llama_cpp::LlamaCppMix::new(metadata, tensors, file_type, has_imatrix, output)
                    .map(Box::new)
                    .map_err(wrong_kind)?,
            ),
            Base::AceStep => {
                let layers =
                    metadata.hyperparameter("block_count").map_err(wrong_kind)?.unwrap_or(0);
                Mix::AceStep(acestep::AceStepMix::new(&architecture, layers, file_type, is_pure)?)
            }
            Base::Generic => Mix::Generic(generic::LoadedBy::of(metadata)),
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
            leaves_output: options.leave_output_tensor,
            output_format,
            embedding_format,
            selection,
            ignores_overrides,
            file,
            mix,
            overruled: Vec::new(),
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

    /// Whether a job that ends with no quantized tensor has failed.
    pub fn must_quantize(&self) -> bool {
        self.file_type.base().is_quantized()
            && !matches!(&self.mix, Mix::AceStep(mix) if mix.is_vae)
    }

    /// `tensors` are in the order of the output.
    pub fn choose_all<'a>(
        &mut self,
        tensors: &'a [GgufTensor],
        importance: Option<&'a Importance>,
        has_target: bool,
    ) -> Result<Vec<GgufChoice<'a>>> {
        let mut choices = Vec::new();
        for tensor in tensors {
            let mut choice = self.decide(tensor);
            if choice.is_conversion() || (choice.reason.is_open() && has_target) {
                if let Some(importance) = importance {
                    choice.entry = importance.of(tensor)?;
                } else if choice.lacks_importance(self.file_type) {
                    return Err(choice::needs_imatrix(self.file_type, &choice));
                }
                choice.check(self.file_type, self.allows_requantizing, self.ignores_overrides)?;
            }
            choices.push(choice);
        }
        Ok(choices)
    }

    /// To be called for each tensor in the order of the output.
    pub fn decide<'a>(&mut self, tensor: &'a GgufTensor) -> GgufChoice<'a> {
        let (mut to, mut reason) = match self.kept(tensor) {
            Some((format, kind)) => (format, Reason::Kept(kind)),
            None => self.choose(tensor),
        };
        if let Mix::Generic(reader) = &self.mix
            && (to != tensor.format() || reason.is_open())
            && let Some(kind) = reader.reason_to_keep(tensor, to)
        {
            if !reason.is_open() {
                self.overruled.push(tensor.name().into());
            }
            (to, reason) = (tensor.format(), Reason::Kept(kind));
        }
        if !to.fits(tensor.shape[0]) {
            reason =
                Reason::Fallback { columns: tensor.shape[0], wanted: to, chosen_by: reason.into() };
            to = self.fallback(tensor, to);
        }

        GgufChoice { tensor, to, reason, entry: None }
    }

    /// For a format whose blocks do not divide the rows.
    fn fallback(&self, tensor: &GgufTensor, format: Format) -> Format {
        let narrower = Some(llama_cpp::narrower(format)).filter(|it| it.fits(tensor.shape[0]));
        match self.mix {
            Mix::LlamaCpp(_) => narrower.unwrap_or(Format::F16),
            Mix::AceStep(_) => tensor.format(),
            Mix::Generic(_) => narrower.unwrap_or(tensor.format()),
        }
    }

    /// The format of a tensor that no option or rule may change.
    fn kept(&self, tensor: &GgufTensor) -> Option<(Format, &'static str)> {
        let as_it_is = |reason| (tensor.format(), reason);
        if self.file_type == FileType::COPY {
            return Some(as_it_is("COPY"));
        } else if tensor.passes_through && !self.allows_requantizing {
            return Some(as_it_is("as it was published"));
        }
        let by_base = match &self.mix {
            Mix::LlamaCpp(_) => kept::reason_to_keep(&self.architecture, tensor).map(as_it_is),
            Mix::AceStep(_) if tensor.format().is_quantized() && !self.allows_requantizing => {
                Some(as_it_is("already quantized"))
            }
            Mix::AceStep(mix) => mix.kept(tensor),
            // What may not even become F32 may become nothing else.
            Mix::Generic(reader) => reader.reason_to_keep(tensor, Format::F32).map(as_it_is),
        };
        by_base.or((!tensor.format().holds_weights()).then(|| as_it_is("not F32, F16 or BF16")))
    }

    fn by_options(&self, tensor: &GgufTensor) -> Option<(Format, Reason)> {
        let name = tensor.name();
        let by_role = match Role::of(&name) {
            Role::Output if self.leaves_output => {
                Some((tensor.format(), Reason::Option(LEAVE_OUTPUT_TENSOR)))
            }
            Role::Output => self.output_format.clone(),
            Role::Embedding => self.embedding_format.clone(),
            _ => None,
        };
        match by_role {
            Some(choice) => Some(choice),
            None if self.ignores_overrides => None,
            None => match self.selection.choose(&[&name]) {
                Ok(selected) => selected.own_type,
                Err(reason) => Some((tensor.source_format(), reason)),
            },
        }
    }

    fn choose(&mut self, tensor: &GgufTensor) -> (Format, Reason) {
        // As in llama-quantize, a tensor that an option names is left out of the mix's running counts.
        if let Some(choice) = self.by_options(tensor) {
            return choice;
        }
        let mixed = match &mut self.mix {
            _ if self.is_pure => None,
            Mix::LlamaCpp(mix) => mix.choose(tensor),
            Mix::AceStep(mix) => mix.choose(tensor),
            Mix::Generic(_) => None,
        };
        let base = self.file_type.base();

        let mixed = mixed.filter(|it| it.0 != base).map(|(to, kind)| (to, Reason::Mix(kind)));
        let by_rule = self.file.choose(&tensor.name(), &tensor.shape);
        let by_rule = by_rule.map(|(to, rule)| (to.unwrap_or(tensor.source_format()), rule));
        by_rule.or(mixed).unwrap_or((base, Reason::BaseType))
    }

    /// The text of a recipe that makes these same choices.
    pub fn pinning(&self, choices: &[GgufChoice]) -> Result<String> {
        let rules = choices.iter().filter(|choice| self.kept(choice.tensor).is_none());
        let rule = |choice: &GgufChoice| {
            let format = if choice.is_conversion() { choice.to.to_string() } else { "keep".into() };
            (choice.tensor.name().into(), format)
        };
        file::write(self.base.name(), rules.map(rule))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let overruled = (!self.overruled.is_empty()).then(|| {
let names = some_of(&self.overruled);
format!("an option or a rule is ignored for {names}, which the model's reader may need as floats")
});
        let mut unused: Vec<_> = self.selection.warnings().collect();
        if self.ignores_overrides && !unused.is_empty() {
            unused = vec![format!(
                "as in llama-quantize, {TENSOR_TYPES} is ignored under {PURE} or a float type; a recipe's rules are not"
            )];
        }
        unused.into_iter().chain(self.file.warnings()).chain(overruled)
    }
}

/// llama.cpp orders tensors by layer, and by name within one.
pub fn sort_key(tensor: &GgufTensor) -> (Option<usize>, Vec<u8>) {
    (LayerName::in_gguf(&tensor.name()), tensor.raw_name.clone())
}
