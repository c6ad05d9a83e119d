//! Floats of eight bits or fewer, as the OCP microscaling specification defines them.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Minifloat {
    E2M1,
    E2M3,
    E4M3,
    E5M2,
}

impl Minifloat {
    const fn exponent_and_mantissa_bits(self) -> (u32, u32) {
        match self {
            Self::E2M1 => (2, 1),
            Self::E2M3 => (2, 3),
            Self::E4M3 => (4, 3),
            Self::E5M2 => (5, 2),
        }
    }

    pub const fn bits(self) -> usize {
        let (exponent, mantissa) = self.exponent_and_mantissa_bits();
        (1 + exponent + mantissa) as usize
    }

    pub const fn mantissa_bits(self) -> u32 {
        self.exponent_and_mantissa_bits().1
    }

    /// The exponent of the smallest normal value.
    pub const fn least_power(self) -> i32 {
        2 - (1 << (self.exponent_and_mantissa_bits().0 - 1))
    }

    /// The exponent of the largest value.
    pub const fn greatest_power(self) -> u32 {
        (self.largest().to_bits() >> 23) - 127
    }

    pub const fn largest(self) -> f32 {
        match self {
            Self::E2M1 => 6.0,
            Self::E2M3 => 7.5,
            Self::E4M3 => 448.0,
            Self::E5M2 => 57_344.0,
        }
    }

    /// The value of every code, with NaN for those that are not finite.
    pub fn levels(self) -> Vec<f32> {
        let (sign, one) = (1 << (self.bits() - 1), 1 << self.mantissa_bits());
        let value = |code: i32| {
            let (exponent, mantissa) = (code % sign / one, code % one);
            let steps = if exponent == 0 { mantissa } else { one + mantissa };
            let power = self.least_power() + (exponent - 1).max(0);
            let magnitude = steps as f32 / one as f32 * 2f32.powi(power);
            let magnitude = if magnitude > self.largest() { f32::NAN } else { magnitude };
            if code < sign { magnitude } else { -magnitude }
        };
        (0..2 * sign).map(value).collect()
    }
}

impl fmt::Display for Minifloat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (exponent, mantissa) = self.exponent_and_mantissa_bits();
        write!(formatter, "fp{}_e{exponent}m{mantissa}", self.bits())
    }
}
