//! Fake quantization of activations: each value becomes the one that its code would stand for. The
//! formulas are those of compressed-tensors, in F32.

use crate::format::Minifloat;

/// How a quantized layer rounds its input as it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FakeQuant {
    pub grid: CodeGrid,
    /// How many values in a row share a scale. None for a whole token.
    pub group_len: Option<usize>,
    pub scale: Scale,
}

/// The values that a code can have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CodeGrid {
    pub lowest: f32,
    pub highest: f32,
    /// Below 2 to this power the levels are evenly spaced. For integers that is all of them.
    pub least_power: i32,
    pub mantissa_bits: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    /// From calibration.
    Static(f32),
    /// absmax / ((highest − lowest) / 2)
    Absmax,
    /// A power of two, as in MXFP4 and MXFP8.
    Mx,
    /// As `Absmax`, but rounded to an E4M3 over this global scale.
    Nvfp4(f32),
}

impl CodeGrid {
    pub fn of_integers(bits: u32) -> Self {
        let half = (1 << (bits - 1)) as f32;
        Self { lowest: -half, highest: half - 1.0, least_power: 16, mantissa_bits: 16 }
    }

    pub fn of_float(float: Minifloat) -> Self {
        Self {
            lowest: -float.largest(),
            highest: float.largest(),
            least_power: float.least_power(),
            mantissa_bits: float.mantissa_bits() as i32,
        }
    }

    /// Ties go to the even code.
    fn nearest(self, value: f32) -> f32 {
        let value = value.clamp(self.lowest, self.highest);
        let step = power_of_two(exponent(value).max(self.least_power) - self.mantissa_bits);
        (value / step).round_ties_even() * step
    }

    /// An MX scale goes up to the next power of two once absmax, rounded to this many bits, reaches it.
    pub fn mx_rounding_bits(self) -> i32 {
        if self == Self::of_float(Minifloat::E2M3) { 3 } else { 1 }
    }
}

impl FakeQuant {
    /// The twin of `shaders/model/fake_quant.wgsl`.
    pub fn apply_to_group(self, values: &mut [f32]) {
        let Self { grid, .. } = self;
        let absmax = values.iter().fold(0f32, |absmax, value| absmax.max(value.abs()));
        let plain = absmax / ((grid.highest - grid.lowest) / 2.0);
        let scale = match self.scale {
            Scale::Static(scale) => scale,
            Scale::Absmax => plain,
            Scale::Mx => {
                let rounded =
                    f32::from_bits(absmax.to_bits() + (1 << (22 - grid.mx_rounding_bits())));
                power_of_two(exponent(rounded) - exponent(grid.highest))
            }
            Scale::Nvfp4(global) => {
                CodeGrid::of_float(Minifloat::E4M3).nearest(global * plain) / global
            }
        };
        let scale = scale.max(f32::MIN_POSITIVE);
        values.iter_mut().for_each(|value| *value = grid.nearest(*value / scale) * scale);
    }
}

fn exponent(value: f32) -> i32 {
    (value.to_bits() >> 23 & 0xff) as i32 - 127
}

fn power_of_two(power: i32) -> f32 {
    f32::from_bits(((power.max(-126) + 127) as u32) << 23)
}
