//! The layout in which transformers saves a model that bitsandbytes has taken to four bits.

use serde_json::{Value, json};

use super::claims::{Claims, claims};
use super::{Draft, torch_name};
use crate::container::Problem;
use crate::container::checkpoint::{Dtype, Tensor};
use crate::error::terms::EXCLUDE;
use crate::export::checkpoint::tensors::{Part, Stored};
use crate::export::stored::Content;
use crate::format::{Code, Codebook, Field, Format, Precision};
use crate::model::anatomy::{Anatomy, leaf_of, module_of};
use crate::recipe::checkpoint::Choice;
use crate::recipe::checkpoint::Settings;

const BLOCK_LEN: usize = 64;

pub fn fill(
    draft: &mut Draft,
    anatomy: &Anatomy,
    settings: &Settings,
    choices: &[Choice],
) -> Result<(), Problem> {
    let store = |choice: &Choice| match levels_of(choice) {
        Some((codebook, precision)) => {
            let mut stored = Stored::new(choice, parts(choice.tensor, codebook, precision));
            // Its blocks run on from one row into the next.
            if !stored.matrix.columns.is_multiple_of(BLOCK_LEN) {
                stored.matrix = stored.matrix.recut(BLOCK_LEN);
            }
            stored
        }
        None => Stored::unquantized(choice, settings.cast_of(choice.tensor)),
    };
    draft.tensors = choices.iter().map(store).collect();
    if let Some((codebook, precision)) = choices.iter().find_map(levels_of) {
        let skipped = match anatomy.is_diffusion {
            true => skipped_by_diffusers(choices)?,
            false => skipped_by_transformers(anatomy, choices)?,
        };
        draft.config.insert("quantization_config".into(), config(skipped, codebook, precision));
    }
    Ok(())
}

fn levels_of(choice: &Choice) -> Option<(Codebook, Precision)> {
    let Code::Level(codebook) = choice.to?.format.code else { return None };
    Some((codebook, choice.tensor.dtype.precision()?))
}

fn parts(
    Tensor { name, shape, .. }: &Tensor,
    codebook: Codebook,
    precision: Precision,
) -> Vec<Part> {
    let (count, quant_type) = (shape[0] * shape[1], codebook.name());
    let state = json!({ "quant_type": quant_type, "blocksize": BLOCK_LEN, "dtype": torch_name(precision), "shape": shape });
    let (state, levels) = (state.to_string(), Format::F32.to_bytes(&codebook.levels()));
    let part = |suffix: &str, dtype, shape: &[usize], content| {
        Part::named(format!("{name}{suffix}"), dtype, shape, content)
    };
    let state_suffix = format!(".quant_state.bitsandbytes__{quant_type}");
    vec![
        part("", Dtype::U8, &[count / 2, 1], Content::rows_of(Field::Codes)),
        part(".absmax", Dtype::F32, &[count / BLOCK_LEN], Content::rows_of(Field::Scales)),
        part(".quant_map", Dtype::F32, &[16], Content::Bytes(levels.into())),
        part(&state_suffix, Dtype::U8, &[state.len()], Content::Bytes(state.as_bytes().into())),
    ]
}

/// transformers replaces every linear layer that no entry matches as a regular expression.
fn skipped_by_transformers(anatomy: &Anatomy, choices: &[Choice]) -> Result<Vec<String>, Problem> {
    let groups: Vec<_> = choices.iter().map(|choice| choice.to.map(|_| 0)).collect();
    let Claims { targets, ignored } = claims(anatomy, choices, &groups)?;
    let all_others = format!("(?!{}).*", Vec::from_iter(targets.into_iter().flatten()).join("|"));
    Ok(["lm_head".into(), all_others].into_iter().chain(ignored).collect())
}

/// diffusers compares as plain text: an entry skips the module of that name, every one whose name
/// ends in it, and all that is below those.
fn skipped_by_diffusers(choices: &[Choice]) -> Result<Vec<String>, Problem> {
    let modules = |is_quantized: bool| {
        let matrices = choices
            .iter()
            .filter(move |it| it.tensor.shape.len() == 2 && it.to.is_some() == is_quantized);
        matrices.filter_map(|it| module_of(it.tensor))
    };
    let entry = |kept: &str| {
        let start = format!("{kept}.");
        match modules(true).find(|it| leaf_of(it) == kept || it.contains(&start)) {
            Some(other) => Err(format!(
                "diffusers cannot skip '{kept}' without skipping '{other}'; add {EXCLUDE} '{}\\b'",
                regress::escape(kept)
            )),
            None => Ok(kept.into()),
        }
    };
    modules(false).map(entry).collect()
}

fn config(skipped: Vec<String>, codebook: Codebook, precision: Precision) -> Value {
    json!({
        "quant_method": "bitsandbytes",
        "load_in_4bit": true,
        "load_in_8bit": false,
        "bnb_4bit_quant_type": codebook.name(),
        "bnb_4bit_compute_dtype": torch_name(precision),
        "bnb_4bit_use_double_quant": false,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": skipped,
    })
}
