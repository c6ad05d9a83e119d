//! ComfyUI's weights. Each quantized module has a marker: a JSON object that names its format.

use super::module::{CodedModule, Recognized, floats, positive};
use crate::container::checkpoint::json::{self, Json};
use crate::container::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::format::{LLOYD_MAX_LEVELS, Minifloat, Precision};
use crate::tensor::{Coded, CodedField, DecodeStep, Element};

/// The last part of the name of the tensor that holds a module's marker.
pub const MARKER: &str = "comfy_quant";
/// An older FP8 file has just one marker, which is a tensor of this name.
pub const LEGACY_MARKER: &str = "scaled_fp8";

/// The key of a marker that has the loader leave the module's activations unquantized.
pub const FULL_PRECISION: &str = "full_precision_matrix_mult";

const LARGEST_MARKER: usize = 1 << 16;

pub struct Marker {
    format: String,
    /// The length of the groups of columns that are rotated, if they are.
    pub rotation: Option<usize>,
}

pub fn marker_of(module: &CodedModule) -> Option<Marker> {
    if module.codes.dtype.bits() != 8 {
        return None;
    }
    let Some(marker) = stated_marker(module) else {
        return module
            .part("scale_weight")
            .map(|_| Marker { format: "float8".into(), rotation: None });
    };
    let format = marker["format"].as_str()?;
    let is_rotated = marker["convrot"] == true || format == "asym_w4a8_int8";
    let group_len = positive(&marker["convrot_groupsize"]).unwrap_or(256);
    Some(Marker { format: format.into(), rotation: is_rotated.then_some(group_len) })
}

pub fn wants_full_precision(model: &Checkpoint, weight: &Tensor) -> bool {
    let module = CodedModule { model, stem: weight.name.trim_end_matches("weight"), codes: weight };
    stated_marker(&module).is_some_and(|marker| marker[FULL_PRECISION] == true)
}

fn stated_marker(module: &CodedModule) -> Option<Json> {
    match module.part(MARKER) {
        Some(tensor) if tensor.data.range.len() > LARGEST_MARKER => None,
        Some(tensor) => json::parse(str::from_utf8(tensor.data.bytes()).ok()?).ok(),
        None => in_header(module),
    }
}

/// The header names a module without the wrapper that the file may have before its tensors.
fn in_header(module: &CodedModule) -> Option<Json> {
    let markers = &module.model.shards.get(module.codes.shard)?.comfy_markers;
    let name = module.stem.trim_end_matches('.');
    let names = [name, name.trim_start_matches("model.diffusion_model.")];
    names.into_iter().find_map(|name| markers["layers"].get(name)).cloned()
}

pub fn recognize(module: &CodedModule, marker: &Marker) -> Option<Recognized> {
    let &[rows, bytes] = &module.codes.shape[..] else { return None };
    let levels_of = |float: Minifloat| Element::Level(float.levels());
    let coded = |element, columns, scales| {
        let codes = CodedField::new(module.codes.data.clone(), element, [1, 1], columns);
        Coded::new([rows, columns], codes, scales, Precision::F32)
    };
    let for_rows = |tensor: &Tensor, columns: usize| match tensor.shape.iter().product() {
        1 => floats(tensor, [rows, columns]),
        count if count == rows => floats(tensor, [1, columns]),
        _ => None,
    };
    let swizzled = |element, columns: usize, group_len| {
        let scales = module.part("weight_scale")?.data.clone();
        let field = CodedField::new(scales, element, [1, group_len], columns.div_ceil(group_len));
        Some(CodedField { is_swizzled: true, ..field })
    };
    if rows == 0 || bytes == 0 {
        return None;
    }

    let (type_name, coded) = match (&*marker.format, module.codes.dtype) {
        ("int8_tensorwise", Dtype::I8) => {
            let scales = for_rows(module.part("weight_scale")?, bytes)?;
            ("int8-channel".into(), coded(Element::twos_complement(8), bytes, scales))
        }
        ("float8" | "float8_e4m3fn" | "float8_e5m2", dtype) => {
            let float = dtype.minifloat()?;
            let scale =
                for_rows(module.part("weight_scale").or(module.part("scale_weight"))?, bytes)?;
            (format!("{float}-tensor"), coded(levels_of(float), bytes, scale))
        }
        ("mxfp8", Dtype::F8_E4M3) => {
            let scales = swizzled(Element::e8m0(), bytes, 32)?;
            ("fp8_e4m3-mx".into(), coded(levels_of(Minifloat::E4M3), bytes, scales))
        }
        ("nvfp4", Dtype::U8) => {
            let columns = 2 * bytes;
            let codes = Element::HighFirst(Minifloat::E2M1.levels().try_into().ok()?);
            let mut coded =
                coded(codes, columns, swizzled(levels_of(Minifloat::E4M3), columns, 16)?);
            coded
                .scale
                .push((DecodeStep::Multiply, for_rows(module.part("weight_scale_2")?, columns)?));
            ("fp4_e2m1-nv".into(), coded)
        }
        ("asym_w4a8_int8", Dtype::I8) if module.part("weight_correction").is_none() => {
            let columns = 2 * bytes;
            let codebook = module.part("weight_codebook")?.matrix()?.read_all(MARKER).ok()?;
            let scales =
                module.part("weight_s_rel").filter(|it| it.shape == [rows, columns / 16])?;
            if codebook.len() != LLOYD_MAX_LEVELS.len() || scales.dtype.bits() != 8 {
                return None;
            }
            let scales = CodedField::new(
                scales.data.clone(),
                levels_of(Minifloat::E4M3),
                [1, 16],
                columns / 16,
            );
            let mut coded = coded(Element::Level(codebook), columns, scales);
            coded.int8_scales = Some(for_rows(module.part("weight_s_channel")?, columns)?);
            ("table4-16".into(), coded)
        }
        _ => return None,
    };
    Some(Recognized { type_name, coded })
}
