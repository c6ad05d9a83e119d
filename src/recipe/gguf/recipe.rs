//! Chooses each GGUF tensor's format: by the user's options, else by the user's rules or another
//! file's mix, else by a built-in base.

use std::path::Path;

use super::base::Base;
use super::choice::{self, GgufChoice};
use super::copied::CopiedMix;
use super::generic::LoadedBy;
use super::importance::Importance;
use super::mtp::MtpFormats;
use super::{acestep, kept, llama_cpp};
use crate::container::gguf::{GgufTensor, Metadata};
use crate::error::terms::{
    LEAVE_OUTPUT_TENSOR, OUTPUT_TENSOR_TYPE, OVERRIDE_KV, PURE, TENSOR_TYPES, TOKEN_EMBEDDING_TYPE,
    Term,
};
use crate::error::{Error, Result, some_of};
use crate::format::Format;
use crate::model::Role;
use crate::recipe::catalog::{ContainerKind, FileType, tensor_format};
use crate::recipe::file::{self, KnownNames, RecipeFile};
use crate::recipe::options::GgufOptions;
use crate::recipe::reason::Reason;
use crate::recipe::selection::Selection;

#[derive(Clone)]
struct Decision {
    to: Format,
    reason: Reason,
}

enum Mix {
    LlamaCpp(Box<llama_cpp::LlamaCppMix>),
    AceStep(acestep::AceStepMix),
    Generic(LoadedBy),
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
    output_format: Option<Decision>,
    embedding_format: Option<Decision>,
    /// Whether the embedding is also the output matrix.
    is_tied: bool,
    selection: Selection<Format>,
    /// Whether per-tensor overrides are ignored, as llama-quantize does with `pure` and for a float
    /// type.
    ignores_overrides: bool,
    file: RecipeFile<Format>,
    pub copied: Option<CopiedMix>,
    has_imatrix: bool,
    mix: Mix,
    mtp: MtpFormats,
    /// The tensors that stay as they are although an option or a rule says otherwise, because the
    /// program that loads them needs floats.
    overruled: Vec<String>,
}

impl Recipe {
    pub fn new(
        input: &Path,
        metadata: &Metadata,
        tensors: &[GgufTensor],
        file_type: FileType,
        has_imatrix: bool,
        options: &GgufOptions,
        copied: Option<CopiedMix>,
    ) -> Result<Self> {
        let wrong_kind =
            |key| Error::input(input, format!("it has {key}; {OVERRIDE_KV} can replace it"));
        metadata.text("general.architecture").map_err(wrong_kind)?;
        let architecture = metadata.architecture();
        let named = options.recipe.as_ref().and_then(|name| Base::from_name(name.to_str()?));
        let path = options.recipe.as_deref().filter(|_| named.is_none() && copied.is_none());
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

        // A type such as Q4_K_L is an ordinary type with Q8_0 for the embedding and the output
        // matrix.
        let of_large_ends = file_type
            .without_large_ends()
            .filter(|_| copied.is_none())
            .map(|_| Decision { to: Format::Q8_0, reason: Reason::Mix("embedding and output") });
        let file_type = file_type.without_large_ends().unwrap_or(file_type);
        let of_end = |type_name: &Option<String>, option: Term| match type_name {
            Some(name) => {
                tensor_format(name).map(|to| Some(Decision { to, reason: Reason::Option(option) }))
            }
            None => Ok(of_large_ends.clone()),
        };
        let embedding_format = of_end(&options.token_embedding_type, TOKEN_EMBEDDING_TYPE)?;
        let output_format = of_end(&options.output_tensor_type, OUTPUT_TENSOR_TYPE)?;
        let output = output_format.as_ref().map(|decision| decision.to);

        let is_tied = base == Base::LlamaCpp
            && tensors.iter().all(|tensor| Role::of(&tensor.name()) != Role::Output);

        let is_pure = options.pure || file_type.base().is_float();
        let selection =
            Selection::new(ContainerKind::Gguf, &options.patterns, |_| false, tensor_format)?;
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
            Base::Generic => Mix::Generic(LoadedBy::of(metadata, tensors)),
        };
        let name = match (path, &copied) {
            (Some(path), _) => format!("{} over {}", path.display(), base.name()),
            (None, Some(copied)) => format!("{} over {}", copied.name(), base.name()),
            (None, None) => base.name().into(),
        };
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
            is_tied,
            selection,
            ignores_overrides,
            file,
            copied,
            has_imatrix,
            mix,
            mtp: MtpFormats::new(tensors, file_type, options),
            overruled: Vec::new(),
        })
    }

    /// Whether the output's tensors are sorted. llama-quantize sorts them, and the other tools keep
    /// the source's order.
    pub fn sorts_tensors(&self) -> bool {
        matches!(self.mix, Mix::LlamaCpp(_))
    }

    /// Whether trailing dimensions of 1 are dropped from shapes, as the tools that are built on
    /// ggml do.
    pub fn trims_shapes(&self) -> bool {
        !matches!(self.mix, Mix::Generic(_))
    }

    /// Whether it is an error if no tensor ends up quantized.
    pub fn must_quantize(&self) -> bool {
        self.file_type.base().is_quantized()
            && !matches!(&self.mix, Mix::AceStep(mix) if mix.is_vae)
    }

    /// Whether the programs that the output is for can decode this format.
    pub fn allows(&self, format: Format) -> bool {
        match &self.mix {
            Mix::Generic(LoadedBy::Diffusion(rules)) => rules.reads(format),
            _ => true,
        }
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
            if choice.is_conversion() && !self.allows(choice.to) {
                return Err(Error::Usage(format!(
                    "ComfyUI-GGUF and diffusers cannot decode {}; take Q8_0, a type from Q2_K to Q6_K, Q4_0 to Q5_1, IQ4_NL or IQ4_XS",
                    choice.to
                )));
            }
            let has_entry = importance.is_some_and(|importance| importance.has_entry(tensor));
            if let Some(format) = self.mtp.instead_of(&choice, has_entry) {
                choice.to = format;
                choice.reason = Reason::MtpLayer;
            }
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
        let Decision { mut to, mut reason } =
            self.kept(tensor).unwrap_or_else(|| self.choose(tensor));
        if let Mix::Generic(reader) = &self.mix
            && (to != tensor.format() || reason.is_open())
            && let Some(kind) = reader.reason_to_keep(tensor, to)
        {
            if !reason.is_open() {
                self.overruled.push(tensor.name().into());
            }
            to = tensor.format();
            reason = Reason::Kept(kind);
        }
        if !to.fits(tensor.shape[0]) {
            reason =
                Reason::Fallback { columns: tensor.shape[0], wanted: to, chosen_by: reason.into() };
            to = self.fallback(tensor, to);
        }

        GgufChoice { tensor, to, reason, entry: None }
    }

    /// Returns the format to use instead of one whose block length does not divide the tensor's
    /// rows.
    fn fallback(&self, tensor: &GgufTensor, format: Format) -> Format {
        let narrower =
            Some(llama_cpp::narrower(format)).filter(|narrower| narrower.fits(tensor.shape[0]));
        match self.mix {
            Mix::LlamaCpp(_) => narrower.unwrap_or(Format::F16),
            Mix::AceStep(_) => tensor.format(),
            Mix::Generic(_) => narrower.unwrap_or(tensor.format()),
        }
    }

    /// The format of a tensor that no option or rule may change.
    fn kept(&self, tensor: &GgufTensor) -> Option<Decision> {
        let as_it_is = |kind| Decision { to: tensor.format(), reason: Reason::Kept(kind) };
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
            Mix::AceStep(mix) => {
                mix.kept(tensor).map(|(to, kind)| Decision { to, reason: Reason::Kept(kind) })
            }
            // A tensor that may not even be cast to F32 cannot take any other format either.
            Mix::Generic(reader) => reader.reason_to_keep(tensor, Format::F32).map(as_it_is),
        };
        by_base.or((!tensor.format().holds_weights()).then(|| as_it_is("not F32, F16 or BF16")))
    }

    fn by_options(&self, tensor: &GgufTensor) -> Option<Decision> {
        let name = tensor.name();
        let by_role = match Role::of(&name) {
            Role::Output if self.leaves_output => {
                Some(Decision { to: tensor.format(), reason: Reason::Option(LEAVE_OUTPUT_TENSOR) })
            }
            Role::Output => self.output_format.clone(),
            Role::Embedding => self.embedding_format.clone(),
            _ => None,
        };
        if by_role.is_some() || self.ignores_overrides {
            return by_role;
        }
        match self.selection.choose(&[&name]) {
            Ok(selected) => selected.own_type.map(|(to, reason)| Decision { to, reason }),
            Err(reason) => Some(Decision { to: tensor.source_format(), reason }),
        }
    }

    fn choose(&mut self, tensor: &GgufTensor) -> Decision {
        // As in llama-quantize, a tensor that an option names is left out of the mix's running counts.
        if let Some(decision) = self.by_options(tensor) {
            return decision;
        }
        // llama-quantize leaves this to its mix, so with `pure` the option misses a tied embedding.
        if self.is_tied
            && !self.ignores_overrides
            && Role::of(&tensor.name()) == Role::Embedding
            && let Some(decision) = &self.output_format
        {
            return decision.clone();
        }
        // A tensor that a rule names still counts in the mix's running counts, so that the rule
        // changes no other tensor.
        let by_mix = match &mut self.mix {
            _ if self.is_pure => None,
            Mix::LlamaCpp(mix) => mix.choose(tensor),
            Mix::AceStep(mix) => mix.choose(tensor),
            Mix::Generic(LoadedBy::Diffusion(rules)) => rules.choose(tensor, self.file_type),
            Mix::Generic(LoadedBy::Mtmd) => None,
        };
        if let Some((to, reason)) = self.file.choose(&tensor.name(), &tensor.shape) {
            return Decision { to: to.unwrap_or(tensor.source_format()), reason };
        }
        if let Some(copied) = &self.copied
            && let Some((to, reason)) = copied.choose(&tensor.name())
        {
            return Decision { to, reason };
        }
        let base = self.file_type.base();
        match by_mix {
            Some((to, kind)) if to != base => Decision { to, reason: Reason::Mix(kind) },
            _ => Decision { to: base, reason: Reason::BaseType },
        }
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
            format!(
                "an option or a rule is ignored for {names}, which the model's reader may need as floats"
            )
        });
        let mut unused: Vec<_> = self.selection.warnings().collect();
        if self.ignores_overrides && !unused.is_empty() {
            unused = vec![format!(
                "as in llama-quantize, {TENSOR_TYPES} is ignored under {PURE} or a float type; a recipe's rules are not"
            )];
        }
        if let Some(copied) = &self.copied {
            unused.extend(copied.warnings(self.file_type, self.has_imatrix));
        }
        unused.into_iter().chain(self.file.warnings()).chain(overruled)
    }
}
