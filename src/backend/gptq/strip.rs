//! The block floating point that makes GPTQ's matmul between two panels exact.

/// The columns in one of GPTQ's lazy batch updates. Every block length divides this.
pub const PANEL: usize = 256;

/// 256 values as integers times a `unit`, which is a power of two. The integers' squares sum to
/// under 2²⁴, so by Cauchy–Schwarz every partial sum of the dot product of two strips is exact in
/// f32. The rounding error is about 0.2% of the strip's root mean square.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Strip {
    pub integers: [i16; PANEL],
    pub unit: f32,
    padding: [u32; 3],
}

impl Strip {
    /// Rounds in place, and returns the unit. The twin of `store_strip` in `gptq/panel.wgsl`.
    pub fn round(values: &mut [f32]) -> f32 {
        let absmax = values.iter().fold(0, |absmax, value| value.abs().to_bits().max(absmax));
        let power = ((absmax >> 23) as i32 - 127).clamp(-40, 126);
        // In units of 2^(power − 6), each of these bounds a magnitude, and is at most 129.
        let coarse = power_of_two(6 - power);
        let bounds = values.iter().map(|value| i32::from(nearest(value.abs() * coarse)) + 1);
        let squares = bounds.fold(0, |sum: i32, bound| sum.wrapping_add(bound * bound));
        // Each halving of the unit takes two of the bits that the sum has to spare below 2²⁴.
        let unit_power = power - 6 - (squares.leading_zeros() as i32 - 8) / 2;
        let (unit, multiplier) = (power_of_two(unit_power), power_of_two(-unit_power));
        values.iter_mut().for_each(|value| *value = f32::from(nearest(*value * multiplier)) * unit);
        unit
    }

    /// Packs the values and unit that [`Self::round`] produced, padded with zeros.
    pub fn of_rounded(values: &[f32], unit: f32) -> Self {
        let (mut integers, multiplier) = ([0; PANEL], 1.0 / unit);
        integers.iter_mut().zip(values).for_each(|(it, value)| *it = nearest(value * multiplier));
        Self { integers, unit, padding: [0; 3] }
    }
}

fn power_of_two(power: i32) -> f32 {
    f32::from_bits(((power + 127) as u32) << 23)
}

/// Ties to even, as ggml's `nearest_int` does it, which needs no rounding instruction.
fn nearest(value: f32) -> i16 {
    (value + 12_582_912.0).to_bits() as i16
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::synthetic;

    #[test]
    fn a_strip_keeps_its_values_and_its_products_are_exact() {
        let ordinary = synthetic::weights(0, PANEL);
        let lone = (0..PANEL).map(|i| if i == 7 { 1.999 } else { ordinary[i] / 100.0 }).collect();
        for original in [ordinary.clone(), lone, vec![-1.999; PANEL], vec![1.0; PANEL]] {
            let mut values = original.clone();
            let unit = Strip::round(&mut values);
            let squares =
                |values: &[f32]| values.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>();
            let integers = Strip::of_rounded(&values, unit).integers.map(f32::from);
            assert!(integers.iter().map(|it| it * unit).eq(values.iter().copied()));
            assert!(squares(&integers) < f64::from(1 << 24));
            assert_eq!(f64::from(values.iter().map(|it| it * it).sum::<f32>()), squares(&values));
            let errors: Vec<_> = values.iter().zip(&original).map(|(a, b)| a - b).collect();
            assert!(squares(&errors).sqrt() < 0.004 * squares(&original).sqrt());
        }
    }
}
