//! The layout in which transformers saves a model that bitsandbytes has taken to four bits.

use serde_json::{Value, json};

use super::{Draft, torch_name};
use crate::container::checkpoint::{Dtype, Tensor};
use crate::export::checkpoint::tensors::{Part, Stored};
use crate::export::stored::Content;
use crate::format::{Code, Codebook, Field, Format, Precision};
use crate::model::guess::module_of;
use crate::recipe::checkpoint::Choice;
use crate::recipe::checkpoint::Settings;

const BLOCK_LEN: usize = 64;

pub fn fill(draft: &mut Draft, settings: &Settings, choices: &[Choice]) {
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
        draft.config.insert("quantization_config".into(), config(choices, codebook, precision));
    }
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

fn config(choices: &[Choice], codebook: Codebook, precision: Precision) -> Value {
    let matrices = choices.iter().filter(|it| it.tensor.shape.len() == 2);
    let modules: Vec<_> =
        matrices.filter_map(|it| Some((module_of(it.tensor)?, it.to.is_some()))).collect();
    // transformers skips every module whose name starts or ends with an entry, or matches it.
    let entry = |kept: &str| {
        let is_ambiguous = modules.iter().any(|(other, is_quantized)| {
            *is_quantized && (other.starts_with(kept) || other.ends_with(kept))
        });
        if is_ambiguous { format!("{}$", regress::escape(kept)) } else { kept.into() }
    };
    let kept =
        modules.iter().filter(|(module, is_quantized)| !is_quantized && *module != "lm_head");
    let skipped: Vec<_> = kept.map(|(module, _)| entry(module)).chain(["lm_head".into()]).collect();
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
