//! What a quantized model computes with, apart from how a file stores it.

use std::fmt;

use serde::{Serialize, Serializer};

/// A way to quantize a model. The type rules out invalid combinations, such as quantized
/// activations without quantized weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scheme {
    /// How the linear layers are quantized.
    pub linear: Linear,
    /// The type that queries, keys and values are quantized to at inference.
    pub attention: Option<Number>,
}

/// How a linear layer is quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Linear {
    /// It is left unchanged.
    Unchanged,
    /// Its weights are cast to this floating-point type.
    Cast(Number),
    /// Its weights are quantized, and its activations stay in floating point, as in W4A16.
    WeightOnly(Weights),
    /// Its weights and its activations are both quantized, as in W8A8.
    WeightsAndActivations(Weights, Activations),
}

/// How weights are quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Weights {
    /// What each becomes.
    pub format: Number,
    /// Which weights share a scale.
    pub granularity: Granularity,
    /// Whether the levels are centred on zero, with no zero point or offset.
    pub symmetric: bool,
    /// The algorithm that chooses the quantized values.
    pub method: Method,
}

/// How the inputs of a layer are quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Activations {
    /// What each becomes.
    pub format: Number,
    /// Whether the scales are static or dynamic, and what shares one.
    pub scale: ActivationScale,
}

/// The numeric type of a quantized value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Number {
    /// An integer of this many bits.
    Int(u8),
    /// A float with a sign, and this many bits of exponent and of mantissa.
    Float(u8, u8),
    /// NormalFloat, as in NF4: an index of this many bits into quantiles of a normal distribution.
    Normal(u8),
    /// An index of this many bits into another codebook, as in IQ4_NL or bitsandbytes' FP4.
    Table(u8),
    /// Vector quantization on a grid, as in IQ1, IQ2 and IQ3, at about this many bits a weight.
    Lattice(u8),
}

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Granularity {
    /// The whole tensor.
    Tensor,
    /// One output channel, which is a row of the matrix.
    Channel,
    /// This many consecutive weights of an output channel.
    Group(usize),
    /// A square block with this many weights on a side.
    Block(usize),
    /// A group of this many, whose scale is a power of two: OCP microscaling (MX).
    Microscale(usize),
    /// MX groups of the first size, under a second scale for each group of the second size.
    DualMicroscale(usize, usize),
    /// A group of this many, whose scale is relative to the tensor's global scale, as in NVFP4.
    TensorGroup(usize),
}

/// The algorithm that chooses the quantized weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// Needs no calibration: round-to-nearest (RTN), or ggml's search for scales.
    Rounding,
    /// Each tensor takes the integer or the float type of this width, whichever has less error.
    BestOfIntAndFloat,
    /// A search for scales that needs an imatrix.
    Weighted,
    /// GPTQ (Frantar et al., 2022): later columns compensate for each column's rounding error.
    Gptq,
    /// AWQ (Lin et al., 2023): columns with large activations are scaled up before rounding.
    Awq,
    /// As in SVDQuant: a low-rank branch stays in floating point, and the residual is quantized.
    LowRank,
}

/// Where the scales of activations come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActivationScale {
    /// Static: one for each layer, found by calibration.
    Static,
    /// Static: one for each layer and each diffusion timestep.
    StaticPerStep,
    /// Dynamic: one for each input tensor, computed at inference.
    PerTensor,
    /// Dynamic: one for each token, computed at inference.
    PerToken,
    /// Dynamic: one for each group of this many of a token's values.
    PerGroup(usize),
}

/// The statistics of a model's activations that a scheme needs from calibration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Data {
    /// No calibration.
    None,
    /// The mean square of each input channel, which is what an imatrix holds.
    MeanSquares,
    /// The Hessian: the mean of x xᵀ over each layer's inputs x.
    Moments,
    /// The minimum and maximum of each input channel.
    Ranges,
    /// The minimum and maximum of each input channel, at each diffusion timestep.
    RangesPerStep,
}

impl Scheme {
    /// The weights, if they are quantized.
    pub fn weights(self) -> Option<Weights> {
        match self.linear {
            Linear::WeightOnly(weights) | Linear::WeightsAndActivations(weights, _) => {
                Some(weights)
            }
            Linear::Unchanged | Linear::Cast(_) => None,
        }
    }

    /// The activations, if they are quantized.
    pub fn activations(self) -> Option<Activations> {
        if let Linear::WeightsAndActivations(_, activations) = self.linear {
            Some(activations)
        } else {
            None
        }
    }

    /// The bits of a weight, not counting scales. `None` if the weights are left unchanged.
    pub fn weight_bits(self) -> Option<u8> {
        if let Linear::Cast(number) = self.linear {
            Some(number)
        } else {
            self.weights().map(|it| it.format)
        }
        .map(Number::bits)
    }

    /// The calibration statistics that the scheme needs.
    pub fn data(self) -> Data {
        match (self.weights().map(|it| it.method), self.activations().map(|it| it.scale)) {
            (_, Some(ActivationScale::Static)) => Data::Ranges,
            (_, Some(ActivationScale::StaticPerStep)) => Data::RangesPerStep,
            (Some(Method::Gptq), _) => Data::Moments,
            (Some(Method::Awq | Method::Weighted), _) => Data::MeanSquares,
            _ => Data::None,
        }
    }

    pub(crate) fn method(self) -> Method {
        self.weights().map_or(Method::Rounding, |weights| weights.method)
    }

    pub(crate) fn with_weights(mut self, change: impl FnOnce(&mut Weights)) -> Self {
        if let Linear::WeightOnly(weights) | Linear::WeightsAndActivations(weights, _) =
            &mut self.linear
        {
            change(weights);
        }
        self
    }
}

impl Number {
    /// Its width in bits.
    pub fn bits(self) -> u8 {
        match self {
            Self::Float(exponent, mantissa) => exponent.saturating_add(mantissa).saturating_add(1),
            Self::Int(bits) | Self::Normal(bits) | Self::Table(bits) | Self::Lattice(bits) => bits,
        }
    }
}

impl Serialize for Scheme {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (weights, activations, data) = (self.weights(), self.activations(), self.data());
        serde_json::json!({ "weights": weights, "activations": activations, "attention": self.attention, "data": data })
            .serialize(serializer)
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Number {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            F32 => write!(formatter, "fp32"),
            F16 => write!(formatter, "fp16"),
            BF16 => write!(formatter, "bf16"),
            Self::Float(exponent, mantissa) => {
                write!(formatter, "fp{}_e{exponent}m{mantissa}", self.bits())
            }
            Self::Int(bits) => write!(formatter, "int{bits}"),
            Self::Normal(bits) => write!(formatter, "nf{bits}"),
            Self::Table(bits) => write!(formatter, "table{bits}"),
            Self::Lattice(bits) => write!(formatter, "lattice{bits}"),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.linear {
            Linear::Unchanged => write!(formatter, "unchanged weights"),
            Linear::Cast(number) => write!(formatter, "{number} weights"),
            Linear::WeightOnly(weights) => write!(formatter, "{weights}"),
            Linear::WeightsAndActivations(weights, activations) => {
                write!(formatter, "{weights}, {activations}")
            }
        }?;
        self.attention.map_or(Ok(()), |number| write!(formatter, ", {number} attention"))
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let asymmetric = if self.symmetric { "" } else { "asymmetric " };
        write!(formatter, "{asymmetric}{} weights ", self.format)?;
        match self.granularity {
            Granularity::Tensor => write!(formatter, "per tensor"),
            Granularity::Channel => write!(formatter, "per channel"),
            Granularity::Group(len) | Granularity::TensorGroup(len) => {
                write!(formatter, "per {len}")
            }
            Granularity::Block(side) => write!(formatter, "per {side} by {side}"),
            Granularity::Microscale(len) => write!(formatter, "with a power of two per {len}"),
            Granularity::DualMicroscale(len, outer) => {
                write!(formatter, "with a power of two per {len} and a scale per {outer}")
            }
        }?;
        formatter.write_str(match self.method {
            Method::Rounding | Method::Weighted => "",
            Method::BestOfIntAndFloat => " or floats where they fit better",
            Method::Gptq => " by GPTQ",
            Method::Awq => " by AWQ",
            Method::LowRank => " beside a branch of low rank",
        })
    }
}

impl fmt::Display for Activations {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = self.format;
        match self.scale {
            ActivationScale::Static => write!(formatter, "static {format} activations"),
            ActivationScale::StaticPerStep => {
                write!(formatter, "static {format} activations per step")
            }
            ActivationScale::PerTensor => {
                write!(formatter, "dynamic {format} activations per tensor")
            }
            ActivationScale::PerToken => {
                write!(formatter, "dynamic {format} activations per token")
            }
            ActivationScale::PerGroup(len) => {
                write!(formatter, "dynamic {format} activations per {len}")
            }
        }
    }
}

pub const F32: Number = Number::Float(8, 23);
pub const F16: Number = Number::Float(5, 10);
pub const BF16: Number = Number::Float(8, 7);
pub const E4M3: Number = Number::Float(4, 3);
pub const E2M3: Number = Number::Float(2, 3);
pub const E2M1: Number = Number::Float(2, 1);

pub const UNCHANGED: Scheme = Scheme { linear: Linear::Unchanged, attention: None };
pub const MXFP4: Scheme = weights(E2M1, Granularity::Microscale(32));

pub const fn cast(to: Number) -> Scheme {
    Scheme { linear: Linear::Cast(to), attention: None }
}

pub const fn weights(format: Number, granularity: Granularity) -> Scheme {
    fitted(format, granularity, Method::Rounding)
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
