//! The layout in which transformers and diffusers save bitsandbytes' `Linear4bit`, as NF4 or FP4.

use serde_json::json;

use super::claims::Claims;
use super::draft::{Draft, Storage};
use super::interface::{Grouping, Layout, Uptake};
use super::pytorch;
use crate::container::checkpoint::{Dtype, Tensor};
use crate::container::{Fault, Problem};
use crate::format::scheme::{Number, Scheme};
use crate::format::{Code, Codebook, Content, Field, Format, Precision, Rtn, Rule, Scaling};
use crate::loader::diffusers::{self, Diffusers};
use crate::loader::transformers::{self, Bnb4BitQuantizer};
use crate::loader::{Assignment, Loader, Obstacle, Quantized, QuantizedModel};
use crate::model::anatomy::{Anatomy, Restated, TensorKind, module_of};

/// How many weights share an absmax.
const BLOCK_LEN: usize = 64;

pub struct BitsAndBytes;

impl Layout for BitsAndBytes {
    fn name(&self) -> &'static str {
        "bitsandbytes"
    }

    fn loaders(&self) -> &'static [&'static dyn Loader] {
        &[&Bnb4BitQuantizer, &Diffusers]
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
            .or_else(|| Bnb4BitQuantizer::obstacle(anatomy, tensor))
            .or_else(|| diffusers::obstacle(anatomy, tensor))
    }

    /// Splits fused experts only in the models where transformers needs them split anyway. In other
    /// models they stay float.
    fn restate<'a>(
        &self,
        anatomy: &Anatomy<'a>,
        _: &dyn Fn(&Tensor) -> bool,
    ) -> Result<Option<Restated<'a>>, Fault> {
        Ok(pytorch::as_linear_layers(anatomy, |_| transformers::keeps_experts_apart(anatomy)))
    }

    /// bitsandbytes computes in F32, whatever the model's precision.
    fn format(&self, scheme: Scheme, _: Precision) -> Option<Rtn> {
        let codebook = match scheme.weights()?.format {
            Number::Normal(4) => Codebook::Nf4,
            Number::Table(4) => Codebook::Fp4,
            _ => return None,
        };
        Some(Rtn {
            code: Code::Level(codebook),
            scaling: Scaling::Group(BLOCK_LEN),
            precision: Precision::F32,
            rule: Rule::LlmCompressor,
        })
    }

    fn leader_of(
        &self,
        anatomy: &Anatomy,
        tensor: &Tensor,
        assignments: &[Assignment],
    ) -> Option<usize> {
        if !anatomy.is_diffusion {
            return None;
        }
        diffusers::namesake_of(module_of(tensor)?, assignments)
    }

    /// bitsandbytes flattens a weight before it cuts it into blocks, so a block may span rows.
    /// requant cannot read a transposed or sliced view that way, so a view's rows have to be whole
    /// blocks.
    fn grouping(&self, tensor: &Tensor, _: Quantized) -> Grouping {
        Grouping { unit: BLOCK_LEN, spans_rows: tensor.view.is_none() }
    }

    fn draft(&self, model: &QuantizedModel, _: usize) -> Result<Draft, Problem> {
        let store = |assignment| match QuantState::of(assignment) {
            Some(state) => state.store(assignment.tensor),
            None => Storage::unquantized(assignment),
        };
        let mut draft = Draft::new(model, model.assignments.iter().map(store).collect());
        let Some(first) = model.assignments.iter().find_map(QuantState::of) else {
            return Ok(draft);
        };
        let skipped = if model.anatomy.is_diffusion {
            diffusers::modules_to_skip(model)?
        } else {
            patterns_to_skip(model)?
        };
        draft.set_quantization_config(json!({
            "quant_method": "bitsandbytes",
            "load_in_4bit": true,
            "load_in_8bit": false,
            "bnb_4bit_quant_type": first.codebook.name(),
            "bnb_4bit_compute_dtype": first.decodes_to.torch_name(),
            "bnb_4bit_use_double_quant": false,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": skipped,
        }));
        Ok(draft)
    }
}

/// bitsandbytes' `QuantState`: what it needs to decode a weight.
struct QuantState {
    codebook: Codebook,
    decodes_to: Precision,
}

impl QuantState {
    fn of(assignment: &Assignment) -> Option<Self> {
        let Code::Level(codebook) = assignment.to?.format.code else { return None };
        Some(Self { codebook, decodes_to: assignment.tensor.dtype.precision()? })
    }

    fn store(&self, tensor: &Tensor) -> Storage {
        let name = |part: &str| format!("{}.{part}", tensor.name);
        let mut storage = Storage::of(tensor);
        if !storage.matrix.columns.is_multiple_of(BLOCK_LEN) {
            storage.matrix = storage.matrix.recut(BLOCK_LEN);
        }
        let count = storage.matrix.weights();
        storage.add(
            tensor.name.clone(),
            Dtype::U8,
            &[count / 2, 1],
            Content::rows_of(Field::Codes),
        );
        storage.add(
            name("absmax"),
            Dtype::F32,
            &[count / BLOCK_LEN],
            Content::rows_of(Field::Scales),
        );

        let levels = Format::F32.to_bytes(&self.codebook.levels());
        storage.add(name("quant_map"), Dtype::F32, &[16], Content::Bytes(levels.into()));

        let quant_type = self.codebook.name();
        let state = json!({
            "quant_type": quant_type,
            "blocksize": BLOCK_LEN,
            "dtype": self.decodes_to.torch_name(),
            "shape": tensor.shape,
        });
        let state = state.to_string().into_bytes();
        let state_name = name(&format!("quant_state.bitsandbytes__{quant_type}"));
        storage.add(state_name, Dtype::U8, &[state.len()], Content::Bytes(state.into()));
        storage
    }
}

/// Returns regular expressions for the modules that stay float. transformers replaces every linear
/// layer that none of them matches.
fn patterns_to_skip(model: &QuantizedModel) -> Result<Vec<String>, Problem> {
    let Claims { targets, ignored } = Claims::new(model, |_| 0)?;
    let all_others = format!("(?!{}).*", targets.concat().join("|"));
    Ok([vec!["lm_head".into(), all_others], ignored].concat())
}
