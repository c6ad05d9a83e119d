//! Every type that a user can name.

use serde::Serialize;

use super::checkpoint::stored_format;
use super::gguf::file_type::{FileType, TABLE};
use super::onnx::{FORMS, Form};
use crate::error::{Error, Result};
use crate::format::{Format, Precision};
use crate::scheme::names::{self, MEANINGS, Meaning, cast, fitted, weights};
use crate::scheme::{ActivationScale, Granularity, Method, Number, Scheme};

/// One meaning of a type's name.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeInfo {
    /// Its usual name.
    pub name: String,
    /// `gguf`, `onnx` or `safetensors`; none if requant refuses it.
    pub containers: Vec<&'static str>,
    /// The layouts of a checkpoint that can hold it.
    pub layouts: Vec<&'static str>,
    /// Of its base format with default options, scales included. A mix has more.
    pub bits_per_weight: Option<f64>,
    /// The width of a weight without its scales.
    pub weight_bits: Option<u8>,
    /// Whether activations stay in floating point.
    pub weight_only: bool,
    /// Its other names.
    pub aliases: Vec<String>,
    /// Whether a job is refused without one.
    pub needs_imatrix: bool,
    /// A few words.
    pub description: String,
    /// What it computes with; for a mix, in most of its layers.
    pub scheme: Scheme,
}

/// Every type, or every meaning of this name, alias or number.
pub fn types(name: Option<&str>) -> Result<Vec<TypeInfo>> {
    let all: Vec<_> = gguf_types()
        .chain(FORMS.map(onnx_type))
        .chain(MEANINGS.iter().map(checkpoint_type))
        .collect();
    let Some(name) = name else { return Ok(all) };
    let numbered =
        name.parse::<u32>().ok().and_then(|_| FileType::from_name(name).ok()).map(FileType::name);
    let is_named = |info: &&TypeInfo| match &numbered {
        Some(usual_name) => info.name == *usual_name && info.containers == ["gguf"],
        None => info.names().any(|known| known.eq_ignore_ascii_case(name)),
    };
    let found: Vec<_> = all.iter().filter(is_named).cloned().collect();
    if found.is_empty() {
        return Err(Error::unknown_type(name, all.iter().flat_map(TypeInfo::names).cloned()));
    }
    Ok(found)
}

/// Whether some container has a type of this name, in any letter case, or of each in a list.
pub fn is_type(name: &str) -> bool {
    name.split(',').all(|name| types(Some(name.trim())).is_ok())
}

impl TypeInfo {
    fn new(name: String, container: &'static str, scheme: Scheme, description: &str) -> Self {
        Self {
            name,
            containers: vec![container],
            layouts: Vec::new(),
            bits_per_weight: None,
            weight_bits: scheme.weight_bits(),
            weight_only: scheme.activations().is_none() && scheme.attention.is_none(),
            aliases: Vec::new(),
            needs_imatrix: false,
            description: description.into(),
            scheme,
        }
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }
}

fn owned(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| name.to_string()).collect()
}

fn gguf_types() -> impl Iterator<Item = TypeInfo> {
    let of_format = |name, format: Format, description| TypeInfo {
        bits_per_weight: Some(format.bytes_for(256) as f64 / 32.0),
        ..TypeInfo::new(name, "gguf", gguf_scheme(format), description)
    };
    let file_types = TABLE.iter().map(move |entry| match entry.file_type {
        it @ (FileType::COPY | FileType::AUTO) => {
            TypeInfo::new(it.name(), "gguf", names::UNCHANGED, entry.description)
        }
        it => TypeInfo {
            aliases: owned(entry.aliases),
            needs_imatrix: it.needs_imatrix(),
            ..of_format(it.name(), entry.base, entry.description)
        },
    });
    let for_tensors = [
        (Format::MXFP4, "4-bit floats, a power of two for each 32; for single tensors only"),
        (Format::NVFP4, "4-bit floats, an 8-bit float for each 16; for single tensors only"),
    ];
    file_types.chain(
        for_tensors.map(|(format, description)| of_format(format.to_string(), format, description)),
    )
}

fn gguf_scheme(format: Format) -> Scheme {
    use Format::*;
    let number = match format {
        F32 => return cast(names::F32),
        F16 => return cast(names::F16),
        BF16 => return cast(names::BF16),
        MXFP4 => return names::MXFP4,
        NVFP4 => names::E2M1,
        IQ4_NL | IQ4_XS => Number::Table(4),
        TQ1_0 | TQ2_0 => Number::Int(2),
        // What is left over of a bit goes to the scales.
        _ if format.lattice().is_some() => Number::Lattice((format.bytes_for(256) / 32) as u8),
        Q4_1 => Number::Int(4),
        Q5_1 => Number::Int(5),
        _ => Number::Int((format.bytes_for(256) / 32) as u8),
    };
    let method = if FileType::AUTO.needs_importance_for(format) {
        Method::Weighted
    } else {
        Method::Rounding
    };
    let scheme = fitted(number, Granularity::Group(format.layout().sub_block_len), method);
    if matches!(format, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K) { scheme.asymmetric() } else { scheme }
}

fn onnx_type((names, form): (&[&str], Form)) -> TypeInfo {
    let integer_product = weights(Number::Int(8), Granularity::Channel);
    let (scheme, bits, description) = match form {
        Form::Blocks(bits) => (
            weights(Number::Int(bits as u8), Granularity::Group(32)).asymmetric(),
            bits as f64 + (32 + bits) as f64 / 32.0,
            "MatMulNBits, a scale and a zero point for each block",
        ),
        Form::Levels(codebook) => {
            let number =
                if codebook.name() == "nf4" { Number::Normal(4) } else { Number::Table(4) };
            (weights(number, Granularity::Group(64)), 4.5, "MatMulBnb4, a scale for each block")
        }
        Form::Floats(float) => {
            let mantissa = float.mantissa_bits() as u8;
            let scheme = weights(Number::Float(7 - mantissa, mantissa), Granularity::Channel);
            (scheme, 8.0, "DequantizeLinear, a scale for each channel")
        }
        Form::Dynamic => (
            integer_product.and(Number::Int(8), ActivationScale::PerTensor),
            8.0,
            "MatMulInteger, with activations quantized as the model runs",
        ),
        Form::Rewrite => (
            integer_product.and(Number::Int(8), ActivationScale::Static),
            8.0,
            "MatMulInteger, from a graph in QDQ form",
        ),
    };
    let info = TypeInfo::new(names[0].into(), "onnx", scheme, description);
    TypeInfo { bits_per_weight: Some(bits), aliases: owned(&names[1..]), ..info }
}

fn checkpoint_type(meaning: &Meaning) -> TypeInfo {
    let scheme = meaning.scheme;
    let description = match meaning.name() {
        names::MIXED => "only what --tensor-type or a recipe names".into(),
        _ => meaning.refusal().unwrap_or_else(|| scheme.to_string()),
    };
    let format =
        meaning.layouts.first().and_then(|&layout| stored_format(scheme, layout, Precision::BF16));
    let bits = format.map(|it| {
        let scale_bits =
            it.scale_precision().map_or(8, |precision| 8 * precision.format().bytes_for(1));
        let is_shared_widely = it.scale_precision().is_some() && it.outer_span().is_some();
        it.code.stored_bits() as f64
            + if is_shared_widely { 0.0 } else { scale_bits as f64 / it.group_len() as f64 }
    });
    let mut info = TypeInfo::new(meaning.name().into(), "safetensors", scheme, &description);
    info.containers.retain(|_| !meaning.layouts.is_empty());
    TypeInfo {
        layouts: meaning.layouts.iter().map(|layout| layout.name()).collect(),
        bits_per_weight: bits.or(scheme.weight_bits().map(Into::into)),
        aliases: owned(&meaning.names[1..]),
        ..info
    }
}
