//! ComfyUI's layout: one file with the source's names, and a marker beside each quantized weight.

use serde_json::{Value, json};

use super::draft::{Draft, Storage};
use super::formats::{code_of, scaling_of};
use super::interface::{Layout, Uptake};
use crate::container::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::container::{Fault, Problem};
use crate::format::scheme::{ActivationScale, Granularity, Number, Scheme, weights};
use crate::format::{
    Code, Content, Field, Format, LLOYD_MAX_LEVELS, Packing, Plane, Precision, Rtn, Rule, Scaling,
    swizzled_shape,
};
use crate::loader::comfyui::{ComfyQuantizer, ComfyUiOps};
use crate::loader::{Assignment, Loader, Obstacle, Quantized, QuantizedModel};
use crate::model::anatomy::{Anatomy, Restated, TensorKind, parent_of};
use crate::model::denoiser::{Architecture, FoundDenoiser};
use crate::model::source::{FULL_PRECISION, decode_denoiser, wants_full_precision};

/// How many columns are rotated together: the first of these that divides a row. comfy-kitchen's
/// fused kernels are for 256.
const ROTATIONS: [usize; 2] = [256, 64];

const INT8: Scheme =
    weights(Number::Int(8), Granularity::Channel).and(Number::Int(8), ActivationScale::PerToken);

pub struct ComfyUi;

impl Layout for ComfyUi {
    fn name(&self) -> &'static str {
        "comfyui"
    }

    fn loaders(&self) -> &'static [&'static dyn Loader] {
        &[&ComfyUiOps, &ComfyQuantizer]
    }

    fn is_one_file(&self) -> bool {
        true
    }

    fn decode(&self, source: &Checkpoint) -> Result<Option<Checkpoint>, Fault> {
        FoundDenoiser::check_is_no_adapter(source)?;
        if source.config.contains_key("quantization_config") {
            return Ok(None);
        }
        decode_denoiser(source, false).map(Some)
    }

    fn takes(&self, kind: TensorKind) -> Uptake {
        use TensorKind::*;
        match kind {
            NotFloat | Vector | OtherParameter | FusedExperts | TowerExperts | Heads => {
                Uptake::Never
            }
            Embedding | MultiheadOutput => Uptake::Never,
            _ => Uptake::ByDefault,
        }
    }

    fn reason_to_spare(&self, anatomy: &Anatomy, tensor: &Tensor) -> Option<&'static str> {
        let denoiser = FoundDenoiser::in_checkpoint(anatomy.model);
        let architecture = denoiser.architecture;
        let Some(name) = denoiser.own_name(&tensor.name) else {
            return Some("outside the denoiser");
        };
        let is_in_block =
            architecture.is_in_block(&tensor.name, |name| anatomy.model.tensor(name).is_some());
        let reason = architecture.reason_to_spare(name, tensor.shape[0], tensor.shape[1]);
        reason.or((!is_in_block).then_some("outside the repeated blocks"))
    }

    fn obstacle(&self, _: &Anatomy, _: &Tensor) -> Option<Obstacle> {
        None
    }

    fn restate<'a>(
        &self,
        _: &Anatomy<'a>,
        _: &dyn Fn(&Tensor) -> bool,
    ) -> Result<Option<Restated<'a>>, Fault> {
        Ok(None)
    }

    /// comfy-kitchen divides in the model's precision. F32 gives slightly better codes.
    fn format(&self, scheme: Scheme, _: Precision) -> Option<Rtn> {
        let weights = scheme.weights()?;
        let (code, scaling) = match weights.format {
            Number::Table(4) => (Code::LloydMax, Scaling::E4M3InRow),
            _ => (code_of(weights, false)?, scaling_of(weights)),
        };
        Some(Rtn { code, scaling, precision: Precision::F32, rule: Rule::ComfyKitchen })
    }

    fn mix(&self, _: &Anatomy, tensor: &Tensor, base: Quantized) -> Option<(Scheme, &'static str)> {
        let is_packed = base.format.code.stored_bits() < 8;
        (is_packed && Architecture::is_measured(&tensor.name))
            .then_some((INT8, "a weight whose shape ComfyUI reads"))
    }

    /// The tensor cores that read block scales want whole groups along both axes.
    fn leaves_misfit(&self, tensor: &Tensor, Quantized { format, .. }: Quantized) -> bool {
        match format.scaling {
            Scaling::Tensor => false,
            Scaling::Mx | Scaling::Nvfp4 => {
                !tensor.shape.iter().all(|len| len.is_multiple_of(format.group_len()))
            }
            _ => rotation_of(tensor).is_none(),
        }
    }

    fn draft(&self, model: &QuantizedModel, _: usize) -> Result<Draft, Problem> {
        let store = |assignment: &Assignment| match assignment.to {
            Some(to) => store_quantized(model.anatomy.model, assignment.tensor, to.format),
            None => Storage::unquantized(assignment),
        };
        Ok(Draft::new(model, model.assignments.iter().map(store).collect()))
    }
}

fn rotation_of(tensor: &Tensor) -> Option<usize> {
    ROTATIONS.into_iter().find(|&len| tensor.shape[1].is_multiple_of(len))
}

fn store_quantized(model: &Checkpoint, tensor: &Tensor, format: Rtn) -> Storage {
    let rows = tensor.shape[0];
    let columns = tensor.shape[1];
    let mut storage = Storage::of(tensor);
    let is_rotated = matches!(format.scaling, Scaling::Row | Scaling::E4M3InRow);
    let rotation = rotation_of(tensor).filter(|_| is_rotated);
    if let Some(group_len) = rotation {
        storage.matrix = storage.matrix.rotated(group_len);
    }
    let mut add = |part: &str, dtype, shape: &[usize], content| {
        storage.add(format!("{}.{part}", parent_of(&tensor.name)), dtype, shape, content);
    };
    let codes = Content::rows_of(Field::Codes);
    let scales = Content::rows_of(Field::Scales);
    let swizzled = Content::Plane(Plane { field: Field::Scales, packing: Packing::Swizzled });
    let groups = columns / format.group_len();

    let mut marker: Value = match format.scaling {
        Scaling::Row => {
            add("weight", Dtype::I8, &[rows, columns], codes);
            add("weight_scale", Dtype::F32, &[rows, 1], scales);
            json!({ "format": "int8_tensorwise", "convrot": true, "convrot_groupsize": rotation })
        }
        Scaling::E4M3InRow => {
            let codebook = Format::F32.to_bytes(&LLOYD_MAX_LEVELS);
            add("weight", Dtype::I8, &[rows, columns / 2], codes);
            add("weight_s_rel", Dtype::F8_E4M3, &[rows, groups], scales);
            add("weight_s_channel", Dtype::F32, &[rows], Content::rows_of(Field::OuterScales));
            add("weight_codebook", Dtype::F32, &[16], Content::Bytes(codebook.into()));
            json!({ "format": "asym_w4a8_int8", "group_size": 16, "convrot_groupsize": rotation })
        }
        Scaling::Mx => {
            add("weight", Dtype::F8_E4M3, &[rows, columns], codes);
            add("weight_scale", Dtype::U8, &swizzled_shape(rows, groups), swizzled);
            json!({ "format": "mxfp8" })
        }
        Scaling::Nvfp4 => {
            let codes = Plane { field: Field::Codes, packing: Packing::HighNibbleFirst };
            add("weight", Dtype::U8, &[rows, columns / 2], Content::Plane(codes));
            add("weight_scale", Dtype::F8_E4M3, &swizzled_shape(rows, groups), swizzled);
            add("weight_scale_2", Dtype::F32, &[], Content::InverseTensorScale);
            json!({ "format": "nvfp4" })
        }
        _ => {
            add("weight", Dtype::F8_E4M3, &[rows, columns], codes);
            add("weight_scale", Dtype::F32, &[], Content::TensorScale(Format::F32));
            json!({ "format": "float8_e4m3fn" })
        }
    };
    if wants_full_precision(model, tensor) {
        marker[FULL_PRECISION] = true.into();
    }
    let marker = marker.to_string().into_bytes();
    add("comfy_quant", Dtype::U8, &[marker.len()], Content::Bytes(marker.into()));
    storage
}
