//! The one table of types. A name may have several rows, of which the usual one comes first.

use super::{ContainerKind, Form, Web};
use crate::format::scheme::ActivationScale::*;
use crate::format::scheme::Granularity::*;
use crate::format::scheme::Method::*;
use crate::format::scheme::Number::*;
use crate::format::scheme::{
    BF16, E2M1, E2M3, E4M3, F16, MXFP4, Scheme, UNCHANGED, cast, fitted, weights,
};
use crate::format::{Codebook, Format, Minifloat};
use crate::layout::{Ascend, BitsAndBytes, ComfyUi, CompressedTensors, Layout, Mlx};

pub struct Type {
    /// The type's names, with the usual one first.
    pub names: &'static [&'static str],
    pub definition: TypeDefinition,
}

#[derive(Clone, Copy)]
pub enum TypeDefinition {
    Gguf(GgufType),
    Onnx(Form),
    /// A type for checkpoints, with the layouts that can hold it. A type with no layouts is listed
    /// only so that it gets a clear refusal.
    Checkpoint(&'static [&'static dyn Layout], Scheme),
}

#[derive(Clone, Copy)]
pub struct GgufType {
    pub file_type: FileType,
    /// The value of `general.file_type`.
    pub id: u32,
    /// The format of a tensor for which the mix has no rule.
    pub base: Format,
    pub description: &'static str,
}

impl Type {
    /// Finds the rows of a type by its name in any letter case, or by its number in GGUF.
    pub fn named(name: &str) -> impl Iterator<Item = &'static Self> {
        let has_id = |known: &&Self| known.gguf().is_some_and(|gguf| name.parse() == Ok(gguf.id));
        let has_name =
            move |known: &&Self| known.names.iter().any(|own| own.eq_ignore_ascii_case(name));
        let by_id = TYPES.iter().find(has_id);
        by_id.into_iter().chain(TYPES.iter().filter(has_name))
    }

    pub fn all_for(container: ContainerKind) -> impl Iterator<Item = &'static Self> {
        TYPES.iter().filter(move |known| known.container() == Some(container))
    }

    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn container(&self) -> Option<ContainerKind> {
        match self.definition {
            TypeDefinition::Gguf(_) => Some(ContainerKind::Gguf),
            TypeDefinition::Onnx(_) => Some(ContainerKind::Onnx),
            TypeDefinition::Checkpoint(layouts, _) => {
                layouts.first().map(|_| ContainerKind::Checkpoint)
            }
        }
    }

    pub fn gguf(&self) -> Option<GgufType> {
        if let TypeDefinition::Gguf(gguf) = self.definition { Some(gguf) } else { None }
    }

    /// If requant knows this type but cannot write it, returns the message that says why.
    pub fn refusal(&self) -> Option<String> {
        let name = self.name();
        let nearest = if name == "nf3" { "nf4, or Q3_K_S" } else { "MXFP6, or Q6_K" };
        self.container().is_none().then(|| {
            format!("no maintained program reads {name}; the nearest type is {nearest} for GGUF")
        })
    }
}

/// Every layout of a checkpoint. A type takes the first that holds it.
pub const LAYOUTS: &[&dyn Layout] = &[&CompressedTensors, &BitsAndBytes, &Ascend, &Mlx, &ComfyUi];

const CT: &[&dyn Layout] = &[&CompressedTensors];
const BNB: &[&dyn Layout] = &[&BitsAndBytes];
const ASCEND: &[&dyn Layout] = &[&Ascend];
const BOTH: &[&dyn Layout] = &[&CompressedTensors, &Ascend];
const FOR_PYTORCH: &[&dyn Layout] = &[&CompressedTensors, &BitsAndBytes, &Ascend];
const MLX: &[&dyn Layout] = &[&Mlx];
const COMFY: &[&dyn Layout] = &[&ComfyUi];

const fn affine(bits: u8) -> Scheme {
    weights(Int(bits), Group(64)).asymmetric()
}

macro_rules! table {
    (
        gguf { $($file_type:ident $id:literal $base:ident [$($alias:literal),*] $description:literal)+ }
        onnx { $($($onnx_name:literal)+ => $form:expr;)+ }
        checkpoint { $($($name:literal)+ => $layouts:expr, $scheme:expr;)+ }
    ) => {
        /// A type for GGUF: a base format, and the mix around it.
        #[expect(non_camel_case_types, clippy::upper_case_acronyms, reason = "the field's own names")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum FileType { $($file_type),+ }

        pub const TYPES: &[Type] = &[
            $(Type {
                names: &[
                    if let FileType::AUTO = FileType::$file_type { "auto" } else { stringify!($file_type) },
                    $($alias),*
                ],
                definition: TypeDefinition::Gguf(GgufType {
                    file_type: FileType::$file_type,
                    id: $id,
                    base: Format::$base,
                    description: $description,
                }),
            },)+
            $(Type { names: &[$($onnx_name),+], definition: TypeDefinition::Onnx($form) },)+
            $(Type { names: &[$($name),+], definition: TypeDefinition::Checkpoint($layouts, $scheme) },)+
        ];
    };
}

table! {
    // llama-quantize's own aliases are in capitals, and ipex-llm's names in lower case.
    gguf {
        F32        0 F32     []                         "single precision"
        F16        1 F16     ["fp16"]                   "half precision"
        BF16      32 BF16    []                         "bfloat16"
        Q8_0       7 Q8_0    ["sym_int8"]               "8 bits, a scale for each 32"
        Q6_K      18 Q6_K    []                         "6 bits, two levels of scales"
        Q5_K_M    17 Q5_K    ["Q5_K"]                   "Q5_K, with Q6_K for half of the sensitive tensors"
        Q5_K_S    16 Q5_K    []                         "5 bits, two levels of scales and minimums"
        Q5_1       9 Q5_1    ["asym_int5"]              "5 bits, a scale and a minimum for each 32"
        Q5_0       8 Q5_0    ["sym_int5"]               "5 bits, a scale for each 32"
        Q4_K_M    15 Q4_K    ["Q4_K", "gguf_q4k_m"]     "Q4_K, with Q6_K for half of the sensitive tensors"
        Q4_K_S    14 Q4_K    ["gguf_q4k_s"]             "4 bits, two levels of scales and minimums"
        Q4_1       3 Q4_1    ["asym_int4"]              "4 bits, a scale and a minimum for each 32"
        Q4_0       2 Q4_0    ["sym_int4", "woq_int4"]   "4 bits, a scale for each 32"
        IQ4_NL    25 IQ4_NL  []                         "16 uneven levels, a scale for each 32"
        IQ4_XS    30 IQ4_XS  []                         "16 uneven levels, two levels of scales"
        MXFP4_MOE 38 MXFP4   []                         "4-bit floats for experts, and Q8_0 for the rest"
        Q3_K_L    13 Q3_K    []                         "Q3_K, with Q5_K for the sensitive tensors"
        Q3_K_M    12 Q3_K    ["Q3_K"]                   "Q3_K, with Q4_K for the sensitive tensors"
        Q3_K_S    11 Q3_K    []                         "3 bits, two levels of scales"
        IQ3_M     27 IQ3_S   []                         "IQ3_S, with Q4_K for the sensitive tensors"
        IQ3_S     26 IQ3_S   []                         "4 weights as one of 512 points"
        IQ3_XS    22 IQ3_S   []                         "IQ3_S, with IQ3_XXS for the robust tensors"
        IQ3_XXS   23 IQ3_XXS []                         "4 weights as one of 256 points"
        Q2_K      10 Q2_K    []                         "Q2_K, with Q3_K for the sensitive tensors"
        Q2_K_S    21 Q2_K    []                         "2 bits, two levels of scales and minimums"
        IQ2_M     29 IQ2_S   []                         "8 weights as one of 1,024 points"
        IQ2_S     28 IQ2_XS  []                         "IQ2_XS, with IQ3_S for the sensitive tensors"
        IQ2_XS    20 IQ2_XS  ["gguf_iq2_xs"]            "8 weights as one of 512 points"
        IQ2_XXS   19 IQ2_XXS ["gguf_iq2_xxs"]           "8 weights as one of 256 points"
        Q2_0      41 Q2_0    []                         "for ternary models, a scale for each 64"
        TQ2_0     37 TQ2_0   []                         "for ternary models, 4 weights in a byte"
        IQ1_M     31 IQ1_M   ["gguf_iq1_m"]             "IQ1_S with finer scales"
        TQ1_0     36 TQ1_0   []                         "for ternary models, 5 weights in a byte"
        IQ1_S     24 IQ1_S   ["gguf_iq1_s"]             "8 weights as one of 2,048 ternary points"
        Q1_0      40 Q1_0    []                         "for binary models, a sign for each weight"
        Q6_K_L    18 Q6_K    []                         "Q6_K, with Q8_0 for the embedding and output"
        Q5_K_L    17 Q5_K    []                         "Q5_K_M, with Q8_0 for the embedding and output"
        Q4_K_L    15 Q4_K    []                         "Q4_K_M, with Q8_0 for the embedding and output"
        Q3_K_XL   13 Q3_K    []                         "Q3_K_L, with Q8_0 for the embedding and output"
        Q2_K_L    10 Q2_K    []                         "Q2_K, with Q8_0 for the embedding and output"
        COPY       0 F32     []                         "converts nothing"
        AUTO       0 Q8_0    []                         "the best mix for a size target"
    }
    onnx {
        "int2"           => Form::NBits(2);
        "int4"           => Form::NBits(4);
        "int8"           => Form::NBits(8);
        "nf4"            => Form::Bnb4(Codebook::Nf4);
        "fp4"            => Form::Bnb4(Codebook::OnnxFp4);
        "fp8_e4m3"       => Form::Fp8(Minifloat::E4M3);
        "fp8_e5m2" "fp8" => Form::Fp8(Minifloat::E5M2);
        "int8-dynamic"   => Form::Dynamic;
        "matmul-integer" => Form::MatMulInteger;
        "fp16"           => Form::Web(Web::Fp16);
        "q8"             => Form::Web(Web::Q8);
        "uint8"          => Form::Web(Web::Uint8);
        "q4"             => Form::Web(Web::Q4);
        "q4f16"          => Form::Web(Web::Q4f16);
        "bnb4"           => Form::Web(Web::Bnb4);
        "web"            => Form::Web(Web::All);
    }
    checkpoint {
        "W8A16"                      => CT,     weights(Int(8), Group(128));
        "W8A16"                      => ASCEND, weights(Int(8), Channel);
        "W4A16"                      => CT,     weights(Int(4), Group(128));
        "W4A16"                      => ASCEND, weights(Int(4), Channel);
        "W4A16_ASYM"                 => CT,     weights(Int(4), Group(128)).asymmetric();
        "W8A16_GPTQ"                 => CT,     fitted(Int(8), Group(128), Gptq);
        "W4A16_GPTQ"                 => CT,     fitted(Int(4), Group(128), Gptq);
        "W4A16_AWQ"                  => CT,     fitted(Int(4), Group(128), Awq);
        "W4A8"                       => CT,     weights(Int(4), Group(128)).and(Int(8), PerToken);
        "W4A8_AWQ"                   => CT,     fitted(Int(4), Group(128), Awq).and(Int(8), PerToken);
        "W8A8"                       => CT,     weights(Int(8), Channel).and(Int(8), PerToken);
        "W8A8"                       => BOTH,   weights(Int(8), Channel).and(Int(8), Static);
        "W8A8_DYNAMIC"               => BOTH,   weights(Int(8), Channel).and(Int(8), PerToken);
        "INT8"                       => CT,     weights(Int(8), Channel).and(Int(8), PerToken);
        "W8A8_PER_CHANNEL_PER_TOKEN" => CT,     weights(Int(8), Channel).and(Int(8), PerToken);
        "W8A8_PER_TENSOR_PER_TOKEN"  => CT,     weights(Int(8), Tensor).and(Int(8), PerToken);
        "W8A8_PER_CHANNEL" "W8A8_PER_CHANNEL_PER_TENSOR"
                                     => BOTH,   weights(Int(8), Channel).and(Int(8), Static);
        "W8A8_PER_TENSOR"            => BOTH,   weights(Int(8), Tensor).and(Int(8), Static);
        "W8A8_TIMESTEP"              => ASCEND, weights(Int(8), Channel).and(Int(8), StaticPerStep);
        "W4A4_DYNAMIC"               => BOTH,   weights(Int(4), Channel).and(Int(4), PerToken);
        "FP8"                        => CT,     weights(E4M3, Tensor).and(E4M3, Static);
        "FP8_DYNAMIC"                => CT,     weights(E4M3, Channel).and(E4M3, PerToken);
        "FP8_DYNAMIC"                => ASCEND, Scheme { attention: Some(E4M3), ..UNCHANGED };
        "FP8_BLOCK"                  => CT,     weights(E4M3, Block(128)).and(E4M3, PerGroup(128));
        "fp8_e4m3"                   => CT,     weights(E4M3, Channel);
        "W8A8_MXFP8"                 => BOTH,   weights(E4M3, Microscale(32)).and(E4M3, PerGroup(32));
        "W4A4_MXFP4" "W4A4_MXFP4_DYNAMIC"
                                     => BOTH,   MXFP4.and(E2M1, PerGroup(32));
        "W4A4_MXFP4_DUALSCALE"       => ASCEND, weights(E2M1, DualMicroscale(32, 512)).and(E2M1, PerGroup(32));
        "W4A4_MXFP4_SVD"             => ASCEND, fitted(E2M1, Microscale(32), LowRank).and(E2M1, PerGroup(32));
        "MXFP4_DYNAMIC"              => ASCEND, Scheme { attention: Some(E2M1), ..UNCHANGED };
        "MXFP4" "MXFP4A16"           => CT,     MXFP4;
        "MXFP6" "MXFP6A16" "fp6"     => CT,     weights(E2M3, Microscale(32));
        "MXFP8" "MXFP8A16"           => CT,     weights(E4M3, Microscale(32));
        "NVFP4" "NVFP4A16"           => CT,     weights(E2M1, TensorGroup(16));
        "sym_int4_rtn"               => CT,     weights(Int(4), Channel);
        "sym_int8_rtn"               => CT,     weights(Int(8), Channel);
        "asym_int4_rtn"              => CT,     weights(Int(4), Channel).asymmetric();
        "woq_int4"                   => CT,     weights(Int(4), Group(64));
        "mixed_fp4"                  => CT,     fitted(Int(4), Group(64), BestOfIntAndFloat);
        "mixed_fp8"                  => CT,     fitted(Int(8), Channel, BestOfIntAndFloat);
        "nf4"                        => BNB,    weights(Normal(4), Group(64));
        "fp4"                        => BNB,    weights(Table(4), Group(64));
        "mlx-2bit"                   => MLX,    affine(2);
        "mlx-3bit"                   => MLX,    affine(3);
        "mlx-4bit"                   => MLX,    affine(4);
        "mlx-5bit"                   => MLX,    affine(5);
        "mlx-6bit"                   => MLX,    affine(6);
        "mlx-8bit"                   => MLX,    affine(8);
        "mlx-mixed_2_6" "mixed_2_6"  => MLX,    affine(2);
        "mlx-mixed_3_4" "mixed_3_4"  => MLX,    affine(3);
        "mlx-mixed_3_6" "mixed_3_6"  => MLX,    affine(3);
        "mlx-mixed_4_6" "mixed_4_6"  => MLX,    affine(4);
        "mlx-auto"                   => MLX,    affine(4);
        "MXFP4"                      => MLX,    MXFP4;
        "MXFP8"                      => MLX,    weights(E4M3, Microscale(32));
        "NVFP4"                      => MLX,    weights(E2M1, Group(16));
        "int8-convrot"               => COMFY,  weights(Int(8), Channel).and(Int(8), PerToken);
        "fp8-scaled"                 => COMFY,  weights(E4M3, Tensor).and(E4M3, PerTensor);
        "W4A8"                       => COMFY,  weights(Table(4), Group(16)).and(Int(8), PerToken);
        "MXFP8"                      => COMFY,  weights(E4M3, Microscale(32)).and(E4M3, PerGroup(32));
        "NVFP4"                      => COMFY,  weights(E2M1, TensorGroup(16)).and(E2M1, PerGroup(16));
        "MIXED_PRECISION" "MIXED_PERCISION"
                                     => LAYOUTS, UNCHANGED;
        "NO_QUANT"                   => FOR_PYTORCH, UNCHANGED;
        "W16A16"                     => FOR_PYTORCH, cast(BF16);
        "BF16"                       => FOR_PYTORCH, cast(BF16);
        "F16" "fp16"                 => FOR_PYTORCH, cast(F16);
        "nf3"                        => &[],    weights(Normal(3), Group(64));
        "fp6_k"                      => &[],    weights(Float(3, 2), Group(16));
    }
}
