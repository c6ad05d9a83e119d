//! The table of types, as `requant types` lists it.

use serde::Serialize;

use super::usual_mix_of_width;
use super::{
    ContainerKind, FileType, Form, GgufType, MIXED, MLX_AUTO, TYPES, Type, TypeDefinition, Web,
};
use crate::error::terms::{CALIBRATION, EFFORT, LIST_TYPES};
use crate::error::{Error, Likeness, Result};
use crate::format::scheme::{
    self, ActivationScale, Granularity, Method, Number, Scheme, cast, fitted, weights,
};
use crate::format::{Code, Codebook, Format, Precision, Rtn};
use crate::layout::Layout;
use crate::recipe::gguf::typical;

/// One meaning of a type's name.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeInfo {
    /// The type's usual name.
    pub name: String,
    /// `gguf`, `onnx` or `safetensors`; none if requant refuses it.
    pub containers: Vec<&'static str>,
    /// The layouts of a checkpoint that can hold it.
    pub layouts: Vec<&'static str>,
    /// The programs that load a checkpoint of this type, if they support the model.
    pub loaders: Vec<&'static str>,
    /// The bits per weight of its base format with default options, scales included. A mix has
    /// more.
    pub bits_per_weight: Option<f64>,
    /// For a GGUF type, the bits per weight of a whole model: the mean over the matrices of Llama 3
    /// 8B.
    pub typical_bits_per_weight: Option<f64>,
    /// The width of a weight without its scales.
    pub weight_bits: Option<u8>,
    /// Whether activations stay in floating point.
    pub weight_only: bool,
    /// The type's other names.
    pub aliases: Vec<String>,
    /// Whether a job of this type is refused without an imatrix.
    pub needs_imatrix: bool,
    /// A description of a few words.
    pub description: String,
    /// The number formats that it computes with. For a mix, they are those of most of its layers.
    pub scheme: Scheme,
}

/// Lists every type, or with a `name` every meaning of that name, alias or number.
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
    for info in &mut types {
        // The typical size is measured on Llama, which has no experts and so would say nothing
        // about MXFP4_MOE.
        if info.containers == ["gguf"]
            && info.bits_per_weight.is_some()
            && let Ok(file_type) = FileType::from_name(&info.name)
            && file_type != FileType::MXFP4_MOE
        {
            info.typical_bits_per_weight = typical::bits_per_weight(file_type);
        }
    }
    Ok(types)
}

/// Whether this is the name of a type in some container, in any letter case, or a comma-separated
/// list of such names.
pub fn is_type(name: &str) -> bool {
    let is_known = |name| Type::named(name).next().is_some() || usual_mix_of_width(name).is_some();
    name.split(',').map(str::trim).all(is_known)
}

/// Returns the error for a type name that this container lacks, if the user seems to mean a type of
/// another container.
pub fn type_of_another_container(name: &str, container: ContainerKind) -> Option<Error> {
    let is_meant = |info: &TypeInfo| {
        info.is_named(name)
            || info.names().any(|known| Likeness::of(name, known) <= Likeness::Contains)
    };
    let meant: Vec<_> = all_types().into_iter().filter(is_meant).collect();
    if meant.iter().any(|info| info.containers.contains(&container.name())) {
        return None;
    }
    let exact = meant.iter().filter(|info| info.is_named(name));
    let first = exact.chain(&meant).find(|info| !info.containers.is_empty())?;
    // A checkpoint can be converted to any GGUF type, so a name that is close to a GGUF type is a
    // misspelling, and not a type of the wrong container.
    if container == ContainerKind::Checkpoint && first.containers == ["gguf"] {
        return Some(Error::unknown_type(name, meant.iter().map(|info| info.name.clone())));
    }
    let is_calibrated = first
        .scheme
        .weights()
        .is_some_and(|weights| matches!(weights.method, Method::Gptq | Method::Awq));
    let advice = match container {
        ContainerKind::Gguf if is_calibrated => {
            format!("any GGUF type gets GPTQ with {EFFORT} best or {CALIBRATION}")
        }
        _ => format!("{LIST_TYPES} lists the types for {}", container.name()),
    };
    Some(Error::Usage(format!(
        "{} is a type for {}, and the output is {} model; {advice}",
        first.name,
        first.containers[0],
        container.with_article()
    )))
}

fn all_types() -> Vec<TypeInfo> {
    let for_tensors = [
        (Format::MXFP4, "4-bit floats, a power of two for each 32; for single tensors only"),
        (Format::NVFP4, "4-bit floats, an 8-bit float for each 16; for single tensors only"),
    ];
    let mut types: Vec<_> = TYPES.iter().map(describe).collect();
    let after_gguf = Type::all_for(ContainerKind::Gguf).count();
    let for_tensors =
        for_tensors.map(|(format, text)| gguf_format(format.to_string(), format, text));
    types.splice(after_gguf..after_gguf, for_tensors);
    types
}

fn describe(row: &Type) -> TypeInfo {
    let name = row.name().to_string();
    let info = match row.definition {
        TypeDefinition::Gguf(GgufType {
            file_type: FileType::COPY | FileType::AUTO,
            description,
            ..
        }) => TypeInfo::new(name, "gguf", scheme::UNCHANGED, description),
        TypeDefinition::Gguf(GgufType { file_type, base, description, .. }) => TypeInfo {
            needs_imatrix: file_type.needs_imatrix(),
            ..gguf_format(name, base, description)
        },
        TypeDefinition::Onnx(form) => onnx_type(name, form),
        TypeDefinition::Checkpoint(layouts, scheme) => checkpoint_type(row, layouts, scheme),
    };
    TypeInfo { aliases: row.names[1..].iter().map(|name| name.to_string()).collect(), ..info }
}

impl TypeInfo {
    fn new(name: String, container: &'static str, scheme: Scheme, description: &str) -> Self {
        Self {
            name,
            containers: vec![container],
            layouts: Vec::new(),
            loaders: Vec::new(),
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

    fn is_named(&self, name: &str) -> bool {
        let by_number = name.parse::<u32>().ok().and_then(|_| FileType::from_name(name).ok());
        match by_number {
            Some(file_type) => self.name == file_type.name() && self.containers == ["gguf"],
            None => self.names().any(|known| known.eq_ignore_ascii_case(name)),
        }
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }
}

fn gguf_format(name: String, format: Format, description: &str) -> TypeInfo {
    let info = TypeInfo::new(name, "gguf", gguf_scheme(format), description);
    TypeInfo { bits_per_weight: Some(format.bytes_for(256) as f64 / 32.0), ..info }
}

fn gguf_scheme(format: Format) -> Scheme {
    use Format::*;
    let number = match format {
        F32 => return cast(scheme::F32),
        F16 => return cast(scheme::F16),
        BF16 => return cast(scheme::BF16),
        MXFP4 => return scheme::MXFP4,
        NVFP4 => scheme::E2M1,
        IQ4_NL | IQ4_XS => Number::Table(4),
        TQ1_0 | TQ2_0 => Number::Int(2),
        // Rounding down takes off the fraction of a bit that the scales cost.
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
    let scheme = fitted(number, Granularity::Group(format.geometry().sub_block_len), method);
    if matches!(format, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K) { scheme.asymmetric() } else { scheme }
}

fn onnx_type(name: String, form: Form) -> TypeInfo {
    let integer_product = weights(Number::Int(8), Granularity::Channel);
    let (scheme, bits, description) = match form {
        Form::Web(Web::All) => {
            return TypeInfo::new(
                name,
                "onnx",
                scheme::UNCHANGED,
                "all seven files that transformers.js chooses from",
            );
        }
        Form::Web(Web::Fp16) => (
            cast(scheme::F16),
            16.0,
            "weights and their products in F16, with F32 wherever that is unsafe",
        ),
        Form::Web(Web::Q4) => (
            weights(Number::Int(4), Granularity::Group(32)),
            5.0,
            "symmetric int4 at accuracy level 4, for transformers.js",
        ),
        Form::Web(Web::Q4f16) => (
            weights(Number::Int(4), Granularity::Group(32)),
            4.5,
            "q4, with the rest of the graph as in fp16",
        ),
        Form::Web(Web::Bnb4) => {
            (weights(Number::Normal(4), Granularity::Group(64)), 4.5, "nf4, for transformers.js")
        }
        Form::Web(_) => (
            integer_product.and(Number::Int(8), ActivationScale::PerTensor),
            8.0,
            "int8-dynamic for every operator, for transformers.js",
        ),
        Form::NBits(bits) => (
            weights(Number::Int(bits as u8), Granularity::Group(32)).asymmetric(),
            bits as f64 + (32 + bits) as f64 / 32.0,
            "MatMulNBits, a scale and a zero point for each block",
        ),
        Form::Bnb4(codebook) => {
            let number =
                if codebook == Codebook::Nf4 { Number::Normal(4) } else { Number::Table(4) };
            (weights(number, Granularity::Group(64)), 4.5, "MatMulBnb4, a scale for each block")
        }
        Form::Fp8(float) => {
            let mantissa = float.mantissa_bits() as u8;
            let scheme = weights(Number::Float(7 - mantissa, mantissa), Granularity::Channel);
            (scheme, 8.0, "DequantizeLinear, a scale for each channel")
        }
        Form::Dynamic => (
            integer_product.and(Number::Int(8), ActivationScale::PerTensor),
            8.0,
            "MatMulInteger, with activations quantized as the model runs",
        ),
        Form::MatMulInteger => (
            integer_product.and(Number::Int(8), ActivationScale::Static),
            8.0,
            "MatMulInteger, from a graph in QDQ form",
        ),
    };
    let info = TypeInfo::new(name, "onnx", scheme, description);
    TypeInfo { bits_per_weight: Some(bits), ..info }
}

fn checkpoint_type(row: &Type, layouts: &[&dyn Layout], scheme: Scheme) -> TypeInfo {
    let description = match row.name() {
        MIXED => "only what an override or a recipe names".into(),
        MLX_AUTO => "the best width for each module, for a size target".into(),
        name if name.starts_with("mlx-mixed") => {
            format!("{scheme}, with more bits for the sensitive tensors")
        }
        "int8-convrot" => format!("{scheme}, both rotated"),
        _ => row.refusal().unwrap_or_else(|| scheme.to_string()),
    };
    let format = layouts.first().and_then(|layout| layout.format(scheme, Precision::BF16));
    let bits = format.map(bits_per_weight);
    let mut info = TypeInfo::new(row.name().into(), "safetensors", scheme, &description);
    info.containers.retain(|_| !layouts.is_empty());
    for layout in layouts {
        let format = layout.format(scheme, Precision::BF16);
        for loader in layout.loaders() {
            let reads = format.is_none_or(|format| loader.reads(scheme, format));
            if reads && !info.loaders.contains(&loader.name()) {
                info.loaders.push(loader.name());
            }
        }
    }
    TypeInfo {
        layouts: layouts.iter().map(|layout| layout.name()).collect(),
        bits_per_weight: bits.or(scheme.weight_bits().map(Into::into)),
        ..info
    }
}

/// The bits per weight including the scales. Scales that whole rows or 2-D blocks share cost next
/// to nothing, and are left out.
fn bits_per_weight(format: Rtn) -> f64 {
    let code_bits = format.code.stored_bits() as f64;
    let scale_bits = match format.scale_precision() {
        Some(_) if format.outer_span().is_some() => return code_bits,
        Some(precision) => 8 * precision.format().bytes_for(1),
        None => 8,
    };
    let numbers = if let Code::Affine { .. } = format.code { 2 } else { 1 };
    code_bits + (numbers * scale_bits) as f64 / format.group_len() as f64
}
