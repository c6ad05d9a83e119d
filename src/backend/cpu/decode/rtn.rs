//! Decodes the round-to-nearest formats of checkpoints, as a kernel lays them out.

use crate::format::{Code, LLOYD_MAX_LEVELS, Minifloat, Precision, Rtn, Scaling};

pub fn decode(format: Rtn, bytes: &[u8], values: &mut [f32]) {
    let (bits, (low, high)) = (format.code.stored_bits(), format.range());
    let (levels, swap): (Vec<f32>, _) = match format.code {
        Code::Int { packed: true, .. } => ((low as i16..=high as i16).map(f32::from).collect(), 0),
        Code::Int { .. } => ((0..=u8::MAX).map(|code| code.cast_signed().into()).collect(), 0),
        Code::Affine { .. } => ((0..=high as u8).map(f32::from).collect(), 0),
        Code::LloydMax => (LLOYD_MAX_LEVELS.into(), 0),
        Code::Float(float) => (float.levels(), 0),
        Code::Level(codebook) => (codebook.levels().into(), 1),
    };
    let small_scales = match format.scaling {
        Scaling::Nvfp4 | Scaling::E4M3 | Scaling::E4M3InRow => Minifloat::E4M3.levels(),
        _ => Vec::new(),
    };
    let groups = bytes.chunks(format.geometry().sub_block_bytes());
    for (group, values) in groups.zip(values.chunks_mut(format.group_len())) {
        let (scale, other) = group[format.code_bytes()..].split_at(4);
        let power = || 2f32.powi(i32::from(scale[0]) - 127);
        let scale = match (format.scale_precision(), format.scaling) {
            (Some(precision), _) => precision.read(scale),
            (_, Scaling::Mx) => power(),
            (_, Scaling::DualMx) => power() * Precision::F32.read(other),
            (_, Scaling::Nvfp4) => small_scales[usize::from(scale[0])] / Precision::F32.read(other),
            _ => small_scales[usize::from(scale[0])],
        };
        let zero_point =
            if format.code.has_zero_point() { levels[usize::from(other[0])] } else { 0.0 };
        for (i, value) in values.iter_mut().enumerate() {
            let (byte, shift) = ((i ^ swap) * bits / 8, (i ^ swap) * bits % 8);
            let code = usize::from(u16::from_le_bytes([group[byte], group[byte + 1]]) >> shift);
            *value = (levels[code & (levels.len() - 1)] - zero_point) * scale;
        }
        if let Code::Affine { .. } = format.code {
            let offset = format.precision.read(other);
            values.iter_mut().for_each(|value| *value += offset);
        } else if format.code == Code::LloydMax {
            let row_scale = Precision::F32.read(other);
            for value in values {
                *value = value.round_ties_even().clamp(low, high) * row_scale;
            }
        }
    }
}
