//! Every type that a user can name.

use serde::Serialize;

use super::checkpoint::stored_format;
use super::gguf::file_type::{FileType, TABLE};
use super::gguf::typical;
use super::onnx::{FORMS, Form};
use super::options::Kind;
use crate::error::{Error, Likeness, Result};
use crate::format::{Format, Precision};
use crate::scheme::names::{self, PRESETS, Preset, cast, fitted, weights};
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
    /// Of a whole model in a GGUF type: the mean over the matrices of Llama 3 8B.
    pub typical_bits_per_weight: Option<f64>,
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
    let mut types = all_types();
    if let Some(name) = name {
        let known = types.iter().flat_map(TypeInfo::names).cloned();
        let unknown = Error::unknown_type(name, known);
        types.retain(|info| info.is_named(name));
        if types.is_empty() {
            return Err(unknown);
        }
    }
    for info in types.iter_mut().filter(|it| it.containers == ["gguf"]) {
        let file_type =
            FileType::from_name(&info.name).ok().filter(|_| info.bits_per_weight.is_some());
        // Llama has no experts.
        let dense = file_type.filter(|&it| it != FileType::MXFP4_MOE);
        info.typical_bits_per_weight = dense.and_then(typical::bits_per_weight);
    }
    Ok(types)
}

/// Whether some container has a type of this name, in any letter case, or of each in a list.
pub fn is_type(name: &str) -> bool {
    let types = all_types();
    name.split(',').all(|name| types.iter().any(|info| info.is_named(name.trim())))
}

/// The refusal of a name that is no type of this container, if it points at those of another.
pub(super) fn type_of_another_container(name: &str, container: Kind) -> Option<Error> {
    let is_meant = |info: &TypeInfo| {
        info.is_named(name) || info.names().any(|it| Likeness::of(name, it) <= Likeness::Contains)
    };
    let meant: Vec<_> = all_types().into_iter().filter(is_meant).collect();
    if meant.iter().any(|info| info.containers.contains(&container.name())) {
        return None;
    }
    let exact = meant.iter().filter(|info| info.is_named(name));
    let first = exact.chain(&meant).find(|info| !info.containers.is_empty())?;
    let is_calibrated =
        first.scheme.weights().is_some_and(|it| matches!(it.method, Method::Gptq | Method::Awq));
    let advice = match container {
        Kind::Gguf if is_calibrated => "any GGUF type gets GPTQ with --calibration TEXT".into(),
        _ => format!("`requant types {}` lists its types", container.name()),
    };
    Some(Error::Usage(format!(
        "{} is a type for {}, and this is {} model; {advice}",
        first.name,
        first.containers[0],
        container.with_article()
    )))
}

fn all_types() -> Vec<TypeInfo> {
    gguf_types().chain(FORMS.map(onnx_type)).chain(PRESETS.iter().map(checkpoint_type)).collect()
}

impl TypeInfo {
    fn new(name: String, container: &'static str, scheme: Scheme, description: &str) -> Self {
        Self {
            name,
            containers: vec![container],
            layouts: Vec::new(),
            bits_per_weight: None,
            typical_bits_per_weight: None,
            weight_bits: scheme.weight_bits(),
            weight_only: scheme.activations().is_none() && scheme.attention.is_none(),
            aliases: Vec::new(),
            needs_imatrix: false,
            description: description.into(),
            scheme,
        }
    }

    /// By a name in any letter case, or by its number in GGUF.
    fn is_named(&self, name: &str) -> bool {
        match name.parse::<u32>().ok().and_then(|id| TABLE.iter().find(|entry| entry.id == id)) {
            Some(entry) => self.name == entry.file_type.name() && self.containers == ["gguf"],
            None => self.names().any(|known| known.eq_ignore_ascii_case(name)),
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

fn checkpoint_type(preset: &Preset) -> TypeInfo {
    let scheme = preset.scheme;
    let description = match preset.name() {
        names::MIXED => "only what --tensor-type or a recipe names".into(),
        _ => preset.refusal().unwrap_or_else(|| scheme.to_string()),
    };
    let format =
        preset.layouts.first().and_then(|&layout| stored_format(scheme, layout, Precision::BF16));
    let bits = format.map(|it| {
        let scale_bits =
            it.scale_precision().map_or(8, |precision| 8 * precision.format().bytes_for(1));
        let is_shared_widely = it.scale_precision().is_some() && it.outer_span().is_some();
        it.code.stored_bits() as f64
            + if is_shared_widely { 0.0 } else { scale_bits as f64 / it.group_len() as f64 }
    });
    let mut info = TypeInfo::new(preset.name().into(), "safetensors", scheme, &description);
    info.containers.retain(|_| !preset.layouts.is_empty());
    TypeInfo {
        layouts: preset.layouts.iter().map(|layout| layout.name()).collect(),
        bits_per_weight: bits.or(scheme.weight_bits().map(Into::into)),
        aliases: owned(&preset.names[1..]),
        ..info
    }
}
