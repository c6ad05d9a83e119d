//! Every type that a user can name.

use serde::Serialize;

use super::gguf::file_type::{FileType, TABLE};
use super::onnx::{SCHEMES, Scheme};
use crate::error::{Error, Result};
use crate::format::Format;

/// What a type means.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeInfo {
    /// Its usual name.
    pub name: String,
    /// `gguf` or `onnx`.
    pub containers: Vec<&'static str>,
    /// Of its base format with default options, scales included. A mix has more.
    pub bits_per_weight: Option<f64>,
    /// Its other names.
    pub aliases: Vec<String>,
    /// Whether a job is refused without one.
    pub needs_imatrix: bool,
    /// A few words.
    pub description: &'static str,
}

/// Every type, or the one that has this name, alias or number.
pub fn types(name: Option<&str>) -> Result<Vec<TypeInfo>> {
    let all: Vec<_> = gguf_types().chain(SCHEMES.map(onnx_type)).collect();
    let Some(name) = name else { return Ok(all) };
    let usual_name = FileType::from_name(name).map_or(name.into(), FileType::name);
    match all.iter().find(|info| info.name.eq_ignore_ascii_case(&usual_name)) {
        Some(info) => Ok(vec![info.clone()]),
        None => Err(Error::unknown_type(
            name,
            all.into_iter().flat_map(|info| [info.name].into_iter().chain(info.aliases)),
        )),
    }
}

/// Whether some container has a type of this name, in any letter case, or of each in a list.
pub fn is_type(name: &str) -> bool {
    name.split(',')
        .map(str::trim)
        .all(|name| FileType::from_name(name).is_ok() || Scheme::from_name(name).is_ok())
}

fn bits_per_weight(format: Format) -> Option<f64> {
    Some(format.bytes_for(256) as f64 / 32.0)
}

fn gguf_types() -> impl Iterator<Item = TypeInfo> {
    let file_types = TABLE.iter().map(|entry| TypeInfo {
        name: entry.file_type.name(),
        containers: vec!["gguf"],
        bits_per_weight: bits_per_weight(entry.base)
            .filter(|_| !matches!(entry.file_type, FileType::COPY | FileType::AUTO)),
        aliases: entry.aliases.iter().map(|alias| alias.to_string()).collect(),
        needs_imatrix: entry.file_type.needs_imatrix(),
        description: entry.description,
    });
    let for_tensors = [
        (Format::MXFP4, "4-bit floats, a power of two for each 32; for single tensors only"),
        (Format::NVFP4, "4-bit floats, an 8-bit float for each 16; for single tensors only"),
    ];
    file_types.chain(for_tensors.map(|(format, description)| TypeInfo {
        name: format.to_string(),
        containers: vec!["gguf"],
        bits_per_weight: bits_per_weight(format),
        aliases: Vec::new(),
        needs_imatrix: false,
        description,
    }))
}

fn onnx_type((name, scheme): (&str, Scheme)) -> TypeInfo {
    let (bits, description) = match scheme {
        Scheme::Blocks(bits) => (
            bits as f64 + (32 + bits) as f64 / 32.0,
            "MatMulNBits, a scale and a zero point for each block",
        ),
        Scheme::Dynamic => (8.0, "MatMulInteger, with activations quantized as the model runs"),
        Scheme::Rewrite => (8.0, "MatMulInteger, from a graph in QDQ form"),
    };
    TypeInfo {
        name: name.into(),
        containers: vec!["onnx"],
        bits_per_weight: Some(bits),
        aliases: Vec::new(),
        needs_imatrix: false,
        description,
    }
}
