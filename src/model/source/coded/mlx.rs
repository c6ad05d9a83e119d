//! MLX's weights. A row is a stream of codes in 32-bit words, and the config gives their width.

use super::module::{CodedModule, Recognized, positive};
use crate::container::checkpoint::{Dtype, Tensor};
use crate::format::{Minifloat, Precision};
use crate::tensor::{Coded, CodedField, Element};

pub fn recognize(module: &CodedModule) -> Option<Recognized> {
    let scales = module.part("scales")?;
    let (&words, leading) = module.codes.shape.split_last()?;
    let (&groups, scale_leading) = scales.shape.split_last()?;
    let all = module.model.config.get("quantization")?;
    let settings = all.get(module.stem.trim_end_matches('.')).unwrap_or(all);
    // mlx-lm's mixes state null for the default.
    let group_len =
        Some(positive(&settings["group_size"]).unwrap_or(64)).filter(|&len| len <= 128)?;
    let columns = groups.checked_mul(group_len).filter(|&columns| columns > 0)?;
    let bits = 32 * words / columns;
    let is_sound =
        leading == scale_leading && bits * columns == 32 * words && (1..=8).contains(&bits);
    // A scale for each expert is an option of mlx-lm's NVFP4 that requant does not decode.
    if !is_sound || module.part("global_scale").is_some() {
        return None;
    }

    let by_group = |tensor: &Tensor, element| {
        CodedField::new(tensor.data.clone(), element, [1, group_len], groups)
    };
    let float_field =
        |tensor: &Tensor| Some(by_group(tensor, Element::Float(tensor.dtype.precision()?)));
    let of_floats = |float: Minifloat, scaling: &str, scale| {
        (format!("{float}-{scaling}"), Element::Level(float.levels()), by_group(scales, scale))
    };
    let (type_name, element, scale_field) = match (scales.dtype, bits, group_len) {
        (Dtype::U8, 4, 32) => of_floats(Minifloat::E2M1, "mx", Element::e8m0()),
        (Dtype::U8, 8, 32) => of_floats(Minifloat::E4M3, "mx", Element::e8m0()),
        (Dtype::U8, 4, 16) => {
            of_floats(Minifloat::E2M1, "nv", Element::Level(Minifloat::E4M3.levels()))
        }
        _ => (
            format!("affine{bits}-{group_len}"),
            Element::counting_from(0, bits),
            float_field(scales)?,
        ),
    };
    let codes = CodedField::new(module.codes.data.clone(), element, [1, 1], columns);
    let mut coded =
        Coded::new([leading.iter().product(), columns], codes, scale_field, Precision::F32);
    if scales.dtype != Dtype::U8 {
        coded.offsets = Some(float_field(module.part("biases")?)?);
    }
    Some(Recognized { type_name, coded })
}
