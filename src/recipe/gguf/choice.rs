//! What becomes of one tensor.

use crate::container::gguf::GgufTensor;
use crate::error::terms::{ALLOW_REQUANTIZE, CALIBRATE, EFFORT, IMATRIX, RECIPE, TENSOR_TYPES};
use crate::error::{Error, Result, some_of};
use crate::format::Format;
use crate::model::Role;
use crate::recipe::catalog::FileType;
use crate::recipe::reason::Reason;

pub struct GgufChoice<'a> {
    pub tensor: &'a GgufTensor,
    pub to: Format,
    pub reason: Reason,
    pub entry: Option<Entry<'a>>,
}

/// A tensor's imatrix entry.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    /// The entry from an imatrix file, with one value for each column of each expert.
    Given(&'a [f32]),
    /// The entry is not known yet, because this job's own calibration will measure it.
    Awaited,
}

impl GgufChoice<'_> {
    pub fn is_conversion(&self) -> bool {
        self.to != self.tensor.format()
    }

    /// Whether the tensor is converted to a format that uses an imatrix entry.
    pub fn wants_importance(&self) -> bool {
        self.is_conversion() && self.to.uses_importance()
    }

    /// The tensor's imatrix entry, if its format uses one and an imatrix file has given it.
    pub fn importance(&self) -> Option<&[f32]> {
        match self.entry {
            Some(Entry::Given(values)) if self.wants_importance() => Some(values),
            _ => None,
        }
    }

    pub fn requantizes(&self) -> bool {
        self.is_conversion() && self.tensor.format().is_quantized()
    }

    /// Whether the tensor has no imatrix entry, although its format is unusable without one.
    pub fn lacks_importance(&self, file_type: FileType) -> bool {
        file_type.needs_importance_for(self.to)
            && !matches!(Role::of(&self.tensor.name()), Role::Embedding | Role::Output)
            && !(self.wants_importance() && self.entry.is_some())
    }

    pub fn check(
        &self,
        file_type: FileType,
        allows_requantizing: bool,
        ignores_overrides: bool,
    ) -> Result<()> {
        let name = self.tensor.name();
        let from = self.tensor.format();
        let to = self.to;
        // The suggested pattern may be pasted into a shell, so any unsafe character of the tensor's
        // name becomes `.`.
        let pattern =
            name.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_', ".");
        let problem = if self.is_conversion() && !Format::GGUF_TARGETS.contains(&to) {
            format!(
                "the recipe has tensor '{name}' as {to}, which requant does not write; choose another type, as with {TENSOR_TYPES} {pattern}=Q8_0"
            )
        } else if self.requantizes() && !allows_requantizing {
            format!(
                "tensor '{name}' is already {from}; start from an F32, F16 or BF16 model, or pass {ALLOW_REQUANTIZE}"
            )
        } else if self.lacks_importance(file_type) {
            let remedy = match self.reason.chooser() {
                _ if ignores_overrides => {
                    format!("a {RECIPE} with the rule name = '{pattern}', type = 'Q4_K'")
                }
                Reason::Override(_) => {
                    format!("{TENSOR_TYPES} {pattern}=Q4_K before the one that chose {to}")
                }
                _ => format!("{TENSOR_TYPES} {pattern}=Q4_K"),
            };
            format!(
                "{to} needs an imatrix entry for tensor '{name}'; pass an {IMATRIX} that has one, or {remedy}"
            )
        } else {
            return Ok(());
        };
        Err(Error::input(self.tensor.path(), problem).in_tensor(&name))
    }

    pub fn bytes(&self) -> u64 {
        self.to.bytes_for(self.tensor.weights()) as u64
    }
}

/// The error for a job that has no imatrix at all.
pub fn needs_imatrix(file_type: FileType, GgufChoice { tensor, to, .. }: &GgufChoice) -> Error {
    let name = tensor.name();
    let subject = if file_type.needs_imatrix() {
        file_type.name()
    } else {
        format!("{to} for tensor '{name}'")
    };
    let problem = format!(
        "{subject} needs an imatrix; make one with {CALIBRATE} and pass it as {IMATRIX}, or pass {EFFORT} best, which needs none"
    );
    Error::input(tensor.path(), problem).in_tensor(&name)
}

/// Lists a few names of the tensors that pass `test`, for a warning. None if no tensor does.
pub fn names_of(choices: &[GgufChoice], test: impl Fn(&GgufChoice) -> bool) -> Option<String> {
    let names: Vec<_> = choices
        .iter()
        .filter(|choice| test(choice))
        .map(|choice| choice.tensor.name().into())
        .collect();
    (!names.is_empty()).then(|| some_of(&names))
}
