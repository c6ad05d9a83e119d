//! What a quantized model computes with, apart from how a file stores it.

use std::fmt;

use serde::{Serialize, Serializer};

/// A way to quantize a model. Its shape admits no invalid combination: only quantized weights can
/// have quantized activations, and only those can be scaled per token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scheme {
    /// What becomes of the linear layers.
    pub linear: Linear,
    /// What queries, keys and values are rounded to as the model runs.
    pub attention: Option<Number>,
}

/// What becomes of a linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Linear {
    /// It stays as it is.
    Unchanged,
    /// It stays in floating point, of this type.
    Cast(Number),
    /// Its inputs stay in floating point.
    WeightOnly(Weights),
    /// Its inputs are quantized too.
    WeightsAndActivations(Weights, Activations),
}

/// How weights are quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Weights {
    /// What each becomes.
    pub format: Number,
    /// Which of them share a scale.
    pub granularity: Granularity,
    /// Whether the levels are centred on zero.
    pub symmetric: bool,
    /// How they get their levels.
    pub method: Method,
}

/// How the inputs of a layer are quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Activations {
    /// What each becomes.
    pub format: Number,
    /// Where their scales come from.
    pub scale: ActivationScale,
}

/// A kind of number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Number {
    /// An integer of this many bits.
    Int(u8),
    /// A float with a sign, and this many bits of exponent and of mantissa.
    Float(u8, u8),
    /// A quantile of the normal distribution, by an index of this many bits.
    Normal(u8),
    /// A level from another table, by an index of this many bits.
    Table(u8),
    /// A coordinate of a point in a grid, at about this many bits.
    Lattice(u8),
}

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Granularity {
    /// All of them.
    Tensor,
    /// Those of one output.
    Channel,
    /// This many neighbours of one output.
    Group(usize),
    /// A square with this many on a side.
    Block(usize),
    /// This many neighbours, whose scale is a power of two.
    Microscale(usize),
    /// The same, under a second scale for the second number of them.
    DualMicroscale(usize, usize),
    /// This many neighbours, whose scale is relative to one for the tensor.
    TensorGroup(usize),
}

/// How weights get their levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// From the weights alone.
    Rounding,
    /// Each tensor takes this format or the float of its width, whichever has less error.
    BestOfIntAndFloat,
    /// By a search that needs an imatrix.
    Weighted,
    /// The error of each column is made up for in later ones.
    Gptq,
    /// Columns with large inputs are scaled up first.
    Awq,
    /// A branch of low rank stays in floating point, and the rest is quantized.
    LowRank,
}

/// Where the scales of activations come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActivationScale {
    /// One is stored for each layer.
    Static,
    /// One is stored for each layer and each step of a diffusion.
    StaticPerStep,
    /// One is found for each input as the model runs.
    PerTensor,
    /// One is found for each token as the model runs.
    PerToken,
    /// The same, for each group of this many of a token's values.
    PerGroup(usize),
}

/// What has to be known of a model's activations before it can be quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Data {
    /// Nothing.
    None,
    /// The mean square of each input, which is what an imatrix holds.
    MeanSquares,
    /// The mean product of each pair of inputs.
    Moments,
    /// The least and the greatest value of each input.
    Ranges,
    /// Those for each step of a diffusion.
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

    /// The true width of a weight without its scales, unless that is the source's.
    pub fn weight_bits(self) -> Option<u8> {
        if let Linear::Cast(number) = self.linear {
            Some(number)
        } else {
            self.weights().map(|it| it.format)
        }
        .map(Number::bits)
    }

    /// The data that it needs.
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
    /// Its width.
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
