//! The flags of llama-quantize that name a format for some tensors.

use crate::container::gguf::Tensor;
use crate::error::Result;
use crate::format::Format;
use crate::model::Role;
use crate::plan::Options;
use crate::plan::gguf::file_type::{tensor_format, tensor_format_or_keep};
use crate::plan::pattern::{Pattern, read_overrides, split_override};

pub struct Flags {
    leaves_output: bool,
    embedding: Option<Format>,
    pub output: Option<Format>,
    /// No format keeps the tensor as it is.
    overrides: Vec<(Pattern, Option<Format>)>,
    pub ignores_overrides: bool,
}

impl Flags {
    /// llama-quantize ignores `--tensor-type` under `--pure` and for a float type.
    pub fn new(options: &Options, ignores_overrides: bool) -> Result<Self> {
        Ok(Self {
            leaves_output: options.leave_output_tensor,
            embedding: options.token_embedding_type.as_deref().map(tensor_format).transpose()?,
            output: options.output_tensor_type.as_deref().map(tensor_format).transpose()?,
            overrides: read_overrides(&options.tensor_types, parse_override)?,
            ignores_overrides,
        })
    }

    pub fn choose(&self, tensor: &Tensor) -> Option<(Format, String)> {
        let name = tensor.name();
        let by_role = match Role::of(&name) {
            Role::Output if self.leaves_output => Some((tensor.format(), "--leave-output-tensor")),
            Role::Output => self.output.zip(Some("--output-tensor-type")),
            Role::Embedding => self.embedding.zip(Some("--token-embedding-type")),
            _ => None,
        };
        if let Some((format, flag)) = by_role {
            return Some((format, flag.into()));
        }
        let (pattern, format) =
            self.overrides.iter().find(|it| !self.ignores_overrides && it.0.matches(&name))?;
        Some((format.unwrap_or(tensor.format()), format!("--tensor-type {pattern}")))
    }

    pub fn warnings(&self) -> Vec<String> {
        if self.ignores_overrides && !self.overrides.is_empty() {
            return vec!["as in llama-quantize, --tensor-type is ignored under --pure or a float type; a recipe's rules are not".into()];
        }
        self.overrides.iter().filter_map(|it| it.0.warning_if_unused("--tensor-type")).collect()
    }
}

/// llama-quantize lowers the case of the pattern, escapes such as `\D` included.
fn parse_override(item: &str) -> Result<(Pattern, Option<Format>)> {
    let lowered = item.to_lowercase();
    let (pattern, type_name) = split_override(&lowered)?;
    Ok((pattern, tensor_format_or_keep(type_name)?))
}
