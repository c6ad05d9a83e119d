//! A quantized weight, in any layout.

use super::module::{CodedModule, Recognized};
use super::{comfyui, mlx};
use crate::container::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::tensor::Matrix;

/// The suffixes of the tensors that hold a weight's scales, zero points and other parameters.
const PARTS: [&str; 28] = [
    "weight_scale",
    "weight_shape",
    "weight_g_idx",
    "weight_zero_point",
    "weight_global_scale",
    "weight_offset",
    "weight_dual_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_s_rel",
    "weight_s_channel",
    "weight_codebook",
    "scale_weight",
    "scale_input",
    "comfy_quant",
    "biases",
    "global_scale",
    "qzeros",
    "scales",
    "g_idx",
    "SCB",
    "weight_format",
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    "weight.quant_state.bitsandbytes__nf4",
    "weight.quant_state.bitsandbytes__fp4",
];

pub struct CodedWeight<'a> {
    /// The weight's name before it was quantized.
    pub name: String,
    pub shape: Vec<usize>,
    pub type_name: String,
    /// The decoded weight. None if one of its tensors is too short for the weight's shape.
    pub matrix: Option<Matrix>,
    /// The weight's other tensors, such as its scales and zero points.
    pub parts: Vec<&'a Tensor>,
}

impl<'a> CodedWeight<'a> {
    /// Returns the quantized weight whose codes are in this tensor, or None if the tensor holds no
    /// codes.
    pub fn of(model: &'a Checkpoint, codes: &Tensor) -> Option<Self> {
        if let Some(name) = codes.name.strip_suffix("_blocks") {
            return Self::mxfp4(name, codes, model.tensor(&format!("{name}_scales"))?);
        }
        let endings = ["qweight", "weight", "weight_packed"];
        let stem = endings.into_iter().find_map(|ending| codes.name.strip_suffix(ending))?;
        let module = CodedModule { model, stem, codes };
        let is_gptq = codes.name.ends_with("qweight");
        let marker = comfyui::marker_of(&module);
        let Recognized { type_name, coded } = match &marker {
            Some(marker) => comfyui::recognize(&module, marker),
            None if is_gptq => module.gptq(),
            None if codes.dtype == Dtype::U32 => mlx::recognize(&module),
            None => module.for_pytorch(),
        }?;
        // MLX's experts are a stack, whose leading axes are those of the codes.
        let mut shape = coded.size.to_vec();
        if let [leading @ .., _] = &codes.shape[..]
            && leading.len() > 1
        {
            shape.splice(..1, leading.iter().copied());
        }
        let mut matrix = Matrix::coded(coded);
        if is_gptq {
            shape.reverse();
            matrix = matrix.map(Matrix::transposed);
        } else if let Some(group_len) = marker.and_then(|marker| marker.rotation) {
            let is_sound = |matrix: &Matrix| {
                matches!(group_len, 16 | 64 | 256) && matrix.columns.is_multiple_of(group_len)
            };
            matrix = matrix.filter(is_sound).map(|matrix| matrix.rotated(group_len));
        }
        let name = format!("{stem}weight");
        if let Some(order) = model.row_orders.get(&name) {
            let fitting = matrix.filter(|matrix| matrix.rows == order.len());
            matrix = fitting.map(|matrix| matrix.reordered(order.clone()));
        }
        let parts =
            PARTS.iter().filter_map(|suffix| model.tensor(&format!("{stem}{suffix}"))).collect();
        Some(Self { name, shape, type_name, matrix, parts })
    }

    /// Recognizes gpt-oss's MXFP4 experts, whose codes have the shape
    /// `[experts, outputs, blocks, 16]`.
    fn mxfp4(name: &str, codes: &Tensor, scales: &'a Tensor) -> Option<Self> {
        let &[experts, rows, blocks, 16] = &codes.shape[..] else { return None };
        let is_sound = [codes.dtype, scales.dtype] == [Dtype::U8; 2]
            && scales.shape == [experts, rows, blocks]
            && !scales.shape.contains(&0);
        let matrix = is_sound
            .then(|| Matrix::mxfp4(codes.data.clone(), scales.data.clone(), experts * rows));
        let shape = vec![experts, rows, 32 * blocks];
        Some(Self {
            name: name.into(),
            shape,
            type_name: "fp4_e2m1-mx".into(),
            matrix,
            parts: vec![scales],
        })
    }
}
