//! The names that checkpoints go by. One name may have several meanings, the usual one first.

use super::ActivationScale::{self, *};
use super::Granularity::{self, *};
use super::Method::{self, *};
use super::Number::{self, *};
use super::{Activations, Linear, Scheme, Weights};
use Layout::*;

pub const F32: Number = Float(8, 23);
pub const F16: Number = Float(5, 10);
pub const BF16: Number = Float(8, 7);
pub const E4M3: Number = Float(4, 3);
pub const E2M3: Number = Float(2, 3);
pub const E2M1: Number = Float(2, 1);

/// The conventions by which a family of loaders finds the parts of a quantized weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    CompressedTensors,
    BitsAndBytes,
    Ascend,
}

impl Layout {
    pub const ALL: [Self; 3] = [CompressedTensors, BitsAndBytes, Ascend];

    pub fn name(self) -> &'static str {
        match self {
            CompressedTensors => "compressed-tensors",
            BitsAndBytes => "bitsandbytes",
            Ascend => "ascend",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Preset {
    /// The usual one first.
    pub names: &'static [&'static str],
    pub layouts: &'static [Layout],
    pub scheme: Scheme,
}

pub const UNCHANGED: Scheme = Scheme { linear: Linear::Unchanged, attention: None };
pub const MXFP4: Scheme = weights(E2M1, Microscale(32));

pub const fn cast(to: Number) -> Scheme {
    Scheme { linear: Linear::Cast(to), attention: None }
}

pub const fn weights(format: Number, granularity: Granularity) -> Scheme {
    fitted(format, granularity, Rounding)
}

pub const fn fitted(format: Number, granularity: Granularity, method: Method) -> Scheme {
    Scheme {
        linear: Linear::WeightOnly(Weights { format, granularity, symmetric: true, method }),
        attention: None,
    }
}

impl Scheme {
    pub(crate) const fn and(mut self, format: Number, scale: ActivationScale) -> Self {
        if let Linear::WeightOnly(weights) = self.linear {
            self.linear = Linear::WeightsAndActivations(weights, Activations { format, scale });
        }
        self
    }

    pub(crate) const fn asymmetric(mut self) -> Self {
        if let Linear::WeightOnly(weights) = &mut self.linear {
            weights.symmetric = false;
        }
        self
    }
}

const CT: &[Layout] = &[CompressedTensors];
const BNB: &[Layout] = &[BitsAndBytes];
const ASCEND: &[Layout] = &[Ascend];
const BOTH: &[Layout] = &[CompressedTensors, Ascend];
const ANY: &[Layout] = &Layout::ALL;

macro_rules! presets {
    ($($($name:literal)+ => $layouts:expr, $scheme:expr;)+) => {
        &[$(Preset { names: &[$($name),+], layouts: $layouts, scheme: $scheme }),+]
    };
}

pub const MIXED: &str = "MIXED_PRECISION";

pub const PRESETS: &[Preset] = presets! {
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
    "MIXED_PRECISION" "MIXED_PERCISION"
                                 => ANY,    UNCHANGED;
    "NO_QUANT"                   => ANY,    UNCHANGED;
    "W16A16"                     => ANY,    cast(BF16);
    "BF16"                       => ANY,    cast(BF16);
    "F16" "fp16"                 => ANY,    cast(F16);
    "nf3"                        => &[],    weights(Normal(3), Group(64));
    "fp6_k"                      => &[],    weights(Float(3, 2), Group(16));
};

impl Preset {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.names.iter().any(|known| known.eq_ignore_ascii_case(name))
    }

    /// Why no container has it, if that is so.
    pub fn refusal(&self) -> Option<String> {
        let nearest = if self.name() == "nf3" {
            "nf4, or Q3_K_S for GGUF"
        } else {
            "MXFP6, or Q6_K for GGUF"
        };
        self.layouts.is_empty().then(|| {
            format!("no maintained program reads {}; the nearest type is {nearest}", self.name())
        })
    }
}
