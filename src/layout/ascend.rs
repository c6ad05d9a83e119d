//! msModelSlim's layout for Ascend NPUs: one file of weights, and a label for each of its tensors.

use std::collections::HashSet;

use super::draft::{Draft, DraftPart, Measured, Shards, Storage};
use super::formats::{code_of, scaling_of};
use super::interface::{Grouping, Layout, Uptake};
use super::pytorch;
use crate::container::checkpoint::json::Object;
use crate::container::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::container::{Fault, Problem};
use crate::format::scheme::{Data, Method, Scheme};
use crate::format::{Code, Content, Field, Minifloat, Precision, Rtn, Rule, Scaling};
use crate::loader::mindie::{DUAL_SCALE_ROW_UNIT, MindIe};
use crate::loader::{Assignment, Loader, Obstacle, Quantized, QuantizedModel};
use crate::model::anatomy::{Anatomy, Restated, TensorKind, module_of, parent_of};

/// The label of a tensor that is not quantized.
const FLOAT: &str = "FLOAT";

/// The rank of the low-rank branch: msModelSlim's default.
const RANK: usize = 32;

pub struct Ascend;

impl Layout for Ascend {
    fn name(&self) -> &'static str {
        "ascend"
    }

    fn loaders(&self) -> &'static [&'static dyn Loader] {
        &[&MindIe]
    }

    fn takes(&self, kind: TensorKind) -> Uptake {
        match kind {
            TensorKind::Linear | TensorKind::Expert | TensorKind::FusedExperts => Uptake::ByDefault,
            _ if kind.is_auxiliary() => Uptake::OnRequest,
            _ => Uptake::Never,
        }
    }

    fn obstacle(&self, anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle> {
        pytorch::obstacle(anatomy, tensor)
    }

    fn restate<'a>(
        &self,
        anatomy: &Anatomy<'a>,
        is_quantized: &dyn Fn(&Tensor) -> bool,
    ) -> Result<Option<Restated<'a>>, Fault> {
        Ok(pytorch::as_linear_layers(anatomy, is_quantized))
    }

    fn format(&self, scheme: Scheme, precision: Precision) -> Option<Rtn> {
        let weights = scheme.weights()?;
        let scaling = scaling_of(weights);
        Some(Rtn {
            code: code_of(weights, false)?,
            scaling,
            precision: if scaling == Scaling::DualMx { Precision::F32 } else { precision },
            rule: Rule::MsModelSlim,
        })
    }

    fn grouping(&self, _: &Tensor, to: Quantized) -> Grouping {
        match to.format.scaling {
            Scaling::DualMx => Grouping { unit: DUAL_SCALE_ROW_UNIT, spans_rows: false },
            _ => Grouping::within_rows(to),
        }
    }

    fn draft(&self, model: &QuantizedModel, timesteps: usize) -> Result<Draft, Problem> {
        let type_name = model.type_name;
        let quantizes_attention = model.scheme.attention.is_some();
        if quantizes_attention && !model.anatomy.model.tensors.iter().any(is_query_weight) {
            return Err(format!(
                "{type_name} labels attention modules, and it has none with a q_proj, a to_q or a q"
            ));
        }
        let quantized_modules: HashSet<_> =
            model.quantized().filter_map(|(tensor, _)| module_of(tensor)).collect();

        let mut labels = Object::from_iter([("model_quant_type".into(), type_name.into())]);
        let mut tensors = Vec::with_capacity(model.assignments.len());
        for assignment in &model.assignments {
            let mut storage = store(assignment, &quantized_modules, timesteps);
            for DraftPart { header, .. } in &storage.parts {
                let is_low_rank = matches!(
                    header.measured,
                    Some(Measured::LowRankInput | Measured::LowRankOutput)
                );
                let label = match assignment.to {
                    Some(to) if !is_low_rank => to.type_name,
                    _ => FLOAT,
                };
                labels.insert(header.name.to_string(), label.into());
            }
            if quantizes_attention && is_query_weight(assignment.tensor) {
                add_attention(&mut storage, &mut labels, assignment.tensor, model)?;
            }
            tensors.push(storage);
        }

        let suffix = type_name.to_lowercase();
        let mut draft = Draft::new(model, tensors);
        draft.files.shards = Shards::One(format!("quant_model_weight_{suffix}.safetensors"));
        let description = format!("quant_model_description_{suffix}.json");
        draft.files.documents.insert(description, labels.into());
        draft.files.are_private = true;
        Ok(draft)
    }
}

fn store(assignment: &Assignment, quantized_modules: &HashSet<&str>, timesteps: usize) -> Storage {
    let tensor = assignment.tensor;
    if let Some(to) = assignment.to {
        return match to.format.code {
            Code::Int { .. } => store_integers(tensor, to.scheme, timesteps),
            _ => store_mx(tensor, to),
        };
    }
    // The bias of a quantized layer is F32, whatever the model's precision.
    match tensor.name.strip_suffix(".bias") {
        Some(module) if quantized_modules.contains(module) => {
            Storage::unquantized(&Assignment { cast: Some(Precision::F32), ..*assignment })
        }
        _ => Storage::unquantized(assignment),
    }
}

fn store_integers(tensor: &Tensor, scheme: Scheme, timesteps: usize) -> Storage {
    let name = |part: &str| format!("{}.{part}", parent_of(&tensor.name));
    let rows = tensor.shape[0];
    let mut storage = Storage::of(tensor);
    storage.add(name("weight"), Dtype::I8, &tensor.shape, Content::rows_of(Field::Codes));
    // With one static scale for the input, the loader needs only that scale times the weight's
    // scales, so the weight's own are not stored.
    if scheme.data() != Data::Ranges {
        storage.add(name("weight_scale"), Dtype::F32, &[rows, 1], Content::rows_of(Field::Scales));
        storage.add(name("weight_offset"), Dtype::F32, &[rows, 1], Content::Blank);
    }
    if scheme.data() != Data::None {
        let shape = |len| match scheme.data() {
            Data::Ranges => vec![len],
            _ => vec![timesteps, len],
        };
        storage.add_measured(name("input_scale"), Dtype::F32, &shape(1), Measured::InputScale);
        storage.add_measured(name("input_offset"), Dtype::F32, &shape(1), Measured::InputOffset);
        storage.add_measured(name("deq_scale"), Dtype::F32, &shape(rows), Measured::OutputScales);
        storage.add_measured(name("quant_bias"), Dtype::I32, &shape(rows), Measured::IntegerBias);
    }
    storage
}

/// MXFP8 or MXFP4, with a low-rank branch or a second level of scales if the type has one.
fn store_mx(tensor: &Tensor, Quantized { scheme, format, .. }: Quantized) -> Storage {
    let name = |part: &str| format!("{}.{part}", parent_of(&tensor.name));
    let rows = tensor.shape[0];
    let columns = tensor.shape[1];
    let mut storage = Storage::of(tensor);

    let codes = Content::rows_of(Field::Codes);
    if format.code == Code::Float(Minifloat::E4M3) {
        storage.add(name("weight"), Dtype::F8_E4M3, &[rows, columns], codes);
    } else {
        storage.add(name("weight"), Dtype::U8, &[rows, columns / 2], codes);
    }
    let scales = Content::rows_of(Field::Scales);
    storage.add(name("weight_scale"), Dtype::U8, &[rows, columns / format.group_len()], scales);

    if scheme.method() == Method::LowRank {
        let dtype = format.precision.into();
        let rank = RANK.min(rows).min(columns);
        storage.add_measured(
            name("svd_lowrank_l1"),
            dtype,
            &[rank, columns],
            Measured::LowRankInput,
        );
        storage.add_measured(name("svd_lowrank_l2"), dtype, &[rows, rank], Measured::LowRankOutput);
    }
    if format.scaling == Scaling::DualMx {
        let scales = Content::rows_of(Field::OuterScales);
        storage.add(
            name("weight_dual_scale"),
            Dtype::F32,
            &[rows, columns.div_ceil(512), 1],
            scales,
        );
    }
    storage
}

fn is_query_weight(tensor: &Tensor) -> bool {
    [".q_proj.weight", ".to_q.weight", ".q.weight"].iter().any(|end| tensor.name.ends_with(end))
}

/// Labels the attention module around `query`, and adds the rotation that the loader applies to Q
/// and K before it quantizes them.
fn add_attention(
    storage: &mut Storage,
    labels: &mut Object,
    query: &Tensor,
    model: &QuantizedModel,
) -> Result<(), Problem> {
    let attention = parent_of(parent_of(&query.name));
    labels.insert(format!("{attention}.quant_type"), model.type_name.into());

    let size = head_size(model.anatomy.model)?;
    let precision = query.dtype.precision().unwrap_or(Precision::F32);
    let rotation = precision.format().to_bytes(&hadamard(size));
    for part in ["q_rot", "k_rot"] {
        let name = format!("{attention}.{part}");
        labels.insert(name.clone(), model.type_name.into());
        storage.add(name, precision.into(), &[size, size], Content::Bytes(rotation.clone().into()));
    }
    Ok(())
}

fn head_size(model: &Checkpoint) -> Result<usize, Problem> {
    let mut size: Option<usize> = model.first_setting(&["head_dim", "attention_head_dim"])?;
    if size.is_none() {
        let width: Option<usize> = model.first_setting(&["hidden_size", "dim"])?;
        let heads = model.first_setting(&["num_attention_heads", "num_heads"])?;
        size = width.zip(heads).and_then(|(width, heads)| width.checked_div(heads));
    }
    size.filter(|size| (1..=1024).contains(size))
        .ok_or("its config.json does not give the size of an attention head".into())
}

/// Sylvester's Hadamard matrix, scaled to be orthogonal. It flattens outliers by spreading each
/// value over all the others. A size that is no power of two gets a block-diagonal of smaller ones.
fn hadamard(size: usize) -> Vec<f32> {
    let block = 1 << size.trailing_zeros();
    let magnitude = 1.0 / (block as f32).sqrt();
    let mut matrix = vec![0.0; size * size];
    for row in 0..size {
        let first = row - row % block;
        for column in first..first + block {
            let is_positive = (row & column & (block - 1)).count_ones().is_multiple_of(2);
            matrix[row * size + column] = if is_positive { magnitude } else { -magnitude };
        }
    }
    matrix
}
