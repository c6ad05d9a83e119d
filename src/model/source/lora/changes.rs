//! Sorts an adapter's tensors by what they do to the model.

use std::collections::BTreeMap;

use super::settings::LoraSettings;
use crate::container::Fault;
use crate::container::checkpoint::{ADAPTER_CONFIG, Tensor};
use crate::tensor::{Matrix, Tile};

/// The parts that `torch.compile`, activation checkpointing and FSDP insert into the names of
/// parameters.
const TORCH_WRAPPERS: [&str; 3] =
    ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];

/// The parts that PEFT inserts between a module's name and the names of its parameters.
const PEFT_WRAPPERS: [&str; 4] =
    ["base_layer", "original_module", "modules_to_save", "token_adapter"];

#[derive(Default)]
pub struct Changes {
    /// The base model's own parameters. PEFT saves the embedding and the head if the vocabulary may
    /// have been resized, and any biases that were trained.
    pub bases: Vec<WholeTensor>,
    /// The trained copies of `modules_to_save`.
    pub copies: Vec<WholeTensor>,
    pub low_ranks: Vec<LoraFactors>,
    pub tokens: Vec<TokenRows>,
}

/// A tensor that the adapter holds in full, and that replaces a parameter of the model.
pub struct WholeTensor {
    pub parameter: String,
    pub tensor: Tensor,
}

pub struct LoraFactors {
    pub module: String,
    /// The name of `lora_A`, for messages.
    pub tensor_name: String,
    /// `[rank, inputs]`, where the inputs of a convolution include its kernel.
    pub a: Matrix,
    /// `[outputs, rank]`.
    pub b: Matrix,
    pub is_embedding: bool,
    /// DoRA's norm for each output, as one row.
    pub magnitudes: Option<Matrix>,
    /// The bias of `lora_B`, as one row.
    pub bias: Option<Matrix>,
}

/// The embedding rows that `trainable_token_indices` has trained. PEFT calls them deltas, but they
/// replace the old rows.
pub struct TokenRows {
    pub module: String,
    pub tensor_name: String,
    pub indices: Vec<usize>,
    pub rows: Matrix,
}

/// A module's tensors, keyed by the part of their name after the module's.
type LoraTensors = BTreeMap<String, Tensor>;

impl Changes {
    pub fn of(tensors: Vec<Tensor>, settings: &LoraSettings) -> Result<Self, Fault> {
        if tensors.is_empty() {
            return Err("it holds no tensors".into());
        }
        let mut changes = Self::default();
        let mut by_module = BTreeMap::<String, LoraTensors>::new();
        for tensor in tensors {
            let name = without_torch_wrappers(&tensor.name);
            if let Some((module, end)) = name.rsplit_once(".lora_") {
                let parts = by_module.entry(module.into()).or_default();
                if let Some(first) = parts.insert(end.trim_end_matches(".weight").into(), tensor) {
                    return Err(Fault::of_tensor(&first.name, "is there under two names"));
                }
            } else if let Some(module) = name.strip_suffix(".trainable_tokens_delta") {
                changes.tokens.extend(TokenRows::of(module, &tensor, settings)?);
            } else {
                let parameter = without_peft_wrappers(&name);
                let is_copy = name.contains(".modules_to_save.")
                    || (!name.contains(".original_module.") && settings.trains_whole(&parameter));
                let wholes = if is_copy { &mut changes.copies } else { &mut changes.bases };
                wholes.push(WholeTensor { parameter, tensor });
            }
        }
        for (module, parts) in by_module {
            changes.low_ranks.push(LoraFactors::of(&module, parts, settings)?);
        }
        Ok(changes)
    }
}

impl LoraFactors {
    fn of(module: &str, mut parts: LoraTensors, settings: &LoraSettings) -> Result<Self, Fault> {
        let is_embedding = parts.keys().any(|end| end.starts_with("embedding_"));
        let ends = if is_embedding { ["embedding_A", "embedding_B"] } else { ["A", "B"] };
        let lacks = |end: &str| Fault::from(format!("it has no lora_{end} for '{module}'"));
        let a = parts.remove(ends[0]).ok_or_else(|| lacks(ends[0]))?;
        let b = parts.remove(ends[1]).ok_or_else(|| lacks(ends[1]))?;
        let mut magnitudes = None;
        if settings.use_dora {
            let end = "magnitude_vector";
            magnitudes = Some(as_row(&parts.remove(end).ok_or_else(|| lacks(end))?)?);
        }
        let bias = parts.remove("B.bias").as_ref().map(as_row).transpose()?;
        if let Some(other) = parts.values().next() {
            let problem = format!("is no part of the adapter that its {ADAPTER_CONFIG} describes");
            return Err(Fault::of_tensor(&other.name, problem));
        }
        let low_rank = Self {
            module: without_peft_wrappers(module),
            tensor_name: a.name.clone(),
            a: as_rows(&a)?,
            b: as_rows(&b)?,
            is_embedding,
            magnitudes,
            bias,
        };
        if low_rank.a.rows != low_rank.b.columns {
            return Err(Fault::of_tensor(&a.name, "has another rank than its lora_B"));
        }
        Ok(low_rank)
    }
}

impl TokenRows {
    /// Reads the embedding rows that were trained for a module. With a tied embedding, PEFT saves
    /// the same rows for the LM head too. That copy gives None, since the config has no indices for
    /// it.
    fn of(module: &str, tensor: &Tensor, settings: &LoraSettings) -> Result<Option<Self>, Fault> {
        let module = without_peft_wrappers(module);
        let rows = as_rows(tensor)?;
        match settings.token_indices(&module) {
            Some(indices) if indices.len() == rows.rows => {
                Ok(Some(Self { module, tensor_name: tensor.name.clone(), indices, rows }))
            }
            None if module.ends_with("lm_head") && settings.has_token_indices() => Ok(None),
            _ => Err(Fault::of_tensor(&tensor.name, "does not fit its trainable_token_indices")),
        }
    }
}

/// Returns a tensor's name within the model that PEFT wraps. It also removes the adapter's own
/// name, `default`, which a state dict has if it was saved by hand.
fn without_torch_wrappers(name: &str) -> String {
    let parts = name.split('.').filter(|part| !TORCH_WRAPPERS.contains(part) && *part != "default");
    let name = Vec::from_iter(parts).join(".");
    name.strip_prefix("base_model.model.").unwrap_or(&name).into()
}

fn without_peft_wrappers(name: &str) -> String {
    Vec::from_iter(name.split('.').filter(|part| !PEFT_WRAPPERS.contains(part))).join(".")
}

/// Views the tensor as a matrix with a row for each index of its first axis.
fn as_rows(tensor: &Tensor) -> Result<Matrix, Fault> {
    let matrix = checked(tensor)?;
    if tensor.shape.len() < 2 {
        return Err(Fault::of_tensor(&tensor.name, "is not a matrix"));
    }
    Ok(matrix.recut(tensor.shape[1..].iter().product()))
}

fn as_row(tensor: &Tensor) -> Result<Matrix, Fault> {
    Ok(checked(tensor)?.recut(tensor.shape.iter().product()))
}

/// Views the tensor as a matrix, and refuses NaN now, since after the merge it would be blamed on
/// the base model. These tensors are small enough to read while planning.
fn checked(tensor: &Tensor) -> Result<Matrix, Fault> {
    let Some(matrix) = tensor.matrix().filter(|matrix| matrix.weights() > 0) else {
        return Err(Fault::of_tensor(&tensor.name, "is empty, or is not F32, F16 or BF16"));
    };
    if matrix.read(&Tile { rows: 0..matrix.rows, columns: 0..matrix.columns }).is_err() {
        let problem = "has NaN or infinity; use an adapter from before the training diverged";
        return Err(Fault::of_tensor(&tensor.name, problem));
    }
    Ok(matrix)
}
