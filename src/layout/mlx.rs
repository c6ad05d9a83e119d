//! The layout of `mlx_lm.convert`, for Apple's MLX.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::draft::{Draft, Member, Shards, Storage};
use super::interface::{Layout, Uptake};
use crate::container::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::container::{Fault, Problem};
use crate::error::terms::TENSOR_TYPES;
use crate::format::scheme::{self, Granularity, Number, Scheme, weights};
use crate::format::{Code, Content, Field, Format, Minifloat, Precision, Rtn, Rule, Scaling};
use crate::loader::mlx_lm::{self, MlxLm};
use crate::loader::{Assignment, Loader, Obstacle, Quantized, QuantizedModel};
use crate::model::LayerName;
use crate::model::anatomy::{Anatomy, Restated, TensorKind};
use crate::model::mlx::{MlxClass, arrange};
use crate::model::source::dequantize;

const LARGEST_SHARD: u64 = 5 << 30;

/// What a class gives the modules that it singles out, such as routers.
const EIGHT_BITS: Scheme = weights(Number::Int(8), Granularity::Group(64)).asymmetric();

pub struct Mlx;

impl Layout for Mlx {
    fn name(&self) -> &'static str {
        "mlx"
    }

    fn loaders(&self) -> &'static [&'static dyn Loader] {
        &[&MlxLm]
    }

    fn takes_group_options(&self) -> bool {
        true
    }

    fn adapts_to_calibration(&self) -> bool {
        true
    }

    /// gpt-oss is published with its experts in MXFP4.
    fn decode(&self, source: &Checkpoint) -> Result<Option<Checkpoint>, Fault> {
        if source.config.get("quantization_config").is_none_or(|it| it["quant_method"] != "mxfp4") {
            return Ok(None);
        }
        let mut decoded = dequantize(source, false)?;
        decoded.config.shift_remove("quantization_config");
        Ok(Some(decoded))
    }

    fn takes(&self, kind: TensorKind) -> Uptake {
        match kind {
            TensorKind::NotFloat | TensorKind::Vector | TensorKind::OtherParameter => Uptake::Never,
            _ => Uptake::ByDefault,
        }
    }

    fn obstacle(&self, anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle> {
        mlx_lm::obstacle(anatomy, tensor)
    }

    fn restate<'a>(
        &self,
        anatomy: &Anatomy<'a>,
        _: &dyn Fn(&Tensor) -> bool,
    ) -> Result<Option<Restated<'a>>, Fault> {
        arrange(anatomy.model).map(Some)
    }

    fn restates_floats(&self) -> bool {
        true
    }

    fn format(&self, scheme: Scheme, precision: Precision) -> Option<Rtn> {
        let weights = scheme.weights()?;
        let (code, scaling) = match (weights.format, weights.granularity) {
            (Number::Int(bits), Granularity::Group(len @ (32 | 64 | 128))) => {
                (Code::Affine { bits: bits.into() }, Scaling::Group(len))
            }
            (scheme::E4M3, Granularity::Microscale(_)) => {
                (Code::Float(Minifloat::E4M3), Scaling::Mx)
            }
            (scheme::E2M1, Granularity::Microscale(_)) => {
                (Code::Float(Minifloat::E2M1), Scaling::Mx)
            }
            (scheme::E2M1, Granularity::Group(16)) => (Code::Float(Minifloat::E2M1), Scaling::E4M3),
            _ => return None,
        };
        Some(Rtn { code, scaling, precision, rule: Rule::Mlx })
    }

    fn mix(
        &self,
        anatomy: &Anatomy,
        tensor: &Tensor,
        base: Quantized,
    ) -> Option<(Scheme, &'static str)> {
        if tensor.view.as_ref().is_some_and(|view| view.format == Format::MXFP4) {
            return Some((scheme::MXFP4, "experts that are published in MXFP4"));
        } else if self.leaves_misfit(tensor, base) {
            return None;
        }
        let class = MlxClass::of(anatomy.model).ok()?;
        let name = class.name_of(&tensor.name);
        let module = name.module();
        if let Some(bits) = higher_bits(base.type_name) {
            let layers = anatomy.model.first_setting(&["num_hidden_layers", "n_layer"]).ok()??;
            let raised = base.scheme.with_weights(|weights| weights.format = Number::Int(bits));
            return is_sensitive(module, layers).then_some((raised, "a sensitive projection"));
        }
        let is_singled_out = class.text.eight_bits.iter().any(|ending| module.ends_with(ending));
        let method = base.scheme.method();
        let raised = EIGHT_BITS.with_weights(|weights| weights.method = method);
        is_singled_out.then_some((raised, "a module that mlx-lm gives eight bits"))
    }

    fn leaves_misfit(&self, tensor: &Tensor, to: Quantized) -> bool {
        !self.grouping(tensor, to).fits(tensor)
    }

    fn draft(&self, model: &QuantizedModel, _: usize) -> Result<Draft, Problem> {
        let class = MlxClass::of(model.anatomy.model)?;
        let names: Vec<_> =
            model.assignments.iter().map(|it| class.name_of(&it.tensor.name)).collect();
        let mut stacks = HashMap::<&str, Vec<&Assignment>>::new();
        for (name, assignment) in names.iter().zip(&model.assignments) {
            stacks.entry(&name.tensor).or_default().push(assignment);
        }

        let usual = self.format(model.scheme, Precision::F32);
        let usual = usual.or(model.quantized().next().map(|(_, to)| to.format));
        let mut settings = usual.map(settings_of).unwrap_or_default();
        let usual_settings = settings.clone();
        let mut tensors = Vec::new();
        for (name, assignment) in names.iter().zip(&model.assignments) {
            let stack = &stacks[&*name.tensor];
            check_is_alike(stack[0], assignment)?;
            let mut storage = match assignment.to {
                Some(to) => store_quantized(assignment.tensor, name.module(), to.format),
                None => Storage::unquantized(assignment),
            };
            for part in &mut storage.parts {
                if assignment.to.is_none() {
                    part.header.name = name.tensor.as_str().into();
                }
                part.header.member = name.expert.map(|index| Member { index, count: stack.len() });
            }
            tensors.push(storage);
            if let Some(own) = assignment.to.map(|to| settings_of(to.format))
                && own != usual_settings
            {
                settings.insert(name.module().into(), own.into());
            }
        }

        let mut draft = Draft::new(model, tensors);
        draft.files.shards = Shards::AtMost(LARGEST_SHARD);
        draft.files.metadata = Some(json!({ "format": "mlx" }).into());
        // mlx-lm reads the first of these, and the Hub's model tree the second.
        draft.files.config.insert("quantization".into(), Value::from(settings.clone()).into());
        draft.set_quantization_config(settings.into());
        Ok(draft)
    }
}

/// The width of the sensitive modules in one of mlx-lm's mixes, such as 6 for `mixed_4_6`.
fn higher_bits(type_name: &str) -> Option<u8> {
    type_name.strip_prefix("mlx-mixed_")?.split_once('_')?.1.parse().ok()
}

/// The head, and V and down in the layers where Q4_K_M raises them. As in mlx-lm, these are any
/// parts of a name, so `qkv_proj` counts too.
fn is_sensitive(module: &str, layers: usize) -> bool {
    let layer = LayerName::of(module).map_or(0, |name| name.index);
    let is_raised_layer =
        layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
    let is_raised_role =
        ["v_proj", "v_a_proj", "v_b_proj", "down_proj"].iter().any(|part| module.contains(part));
    module.contains("lm_head") || (is_raised_layer && is_raised_role)
}

fn check_is_alike(first: &Assignment, other: &Assignment) -> Result<(), Problem> {
    let stored_as = |it: &Assignment| (it.to.map(|to| to.format), it.tensor.dtype);
    if stored_as(first) == stored_as(other) {
        return Ok(());
    }
    Err(format!(
        "MLX stacks tensors '{}' and '{}', so they need one type; give {TENSOR_TYPES} a pattern that matches this projection of every expert",
        first.tensor.name, other.tensor.name
    ))
}

fn settings_of(format: Rtn) -> Map<String, Value> {
    let mode = match (format.code, format.scaling) {
        (Code::Affine { .. }, _) => "affine",
        (_, Scaling::E4M3) => "nvfp4",
        (Code::Float(Minifloat::E2M1), _) => "mxfp4",
        _ => "mxfp8",
    };
    Map::from_iter([
        ("group_size".into(), format.group_len().into()),
        ("bits".into(), format.code.stored_bits().into()),
        ("mode".into(), mode.into()),
    ])
}

fn store_quantized(tensor: &Tensor, module: &str, format: Rtn) -> Storage {
    let mut storage = Storage::of(tensor);
    let columns = storage.matrix.columns;
    let mut add = |part: &str, dtype, row_len, field| {
        let shape = [&tensor.shape[..tensor.shape.len() - 1], &[row_len]].concat();
        storage.add(format!("{module}.{part}"), dtype, &shape, Content::rows_of(field));
    };
    let groups = columns / format.group_len();
    let scale_dtype = format.scale_precision().map_or(Dtype::U8, Dtype::from);
    add("weight", Dtype::U32, columns * format.code.stored_bits() / 32, Field::Codes);
    add("scales", scale_dtype, groups, Field::Scales);
    if let Code::Affine { .. } = format.code {
        add("biases", scale_dtype, groups, Field::Offsets);
    }
    storage
}
