//! A checkpoint as the 16-bit GGUF model that llama.cpp's `convert_hf_to_gguf.py` would write.
//!
//! That model exists only as views of the checkpoint's tensors. Whatever can be done with a GGUF
//! file can be done with it, and no file is written in between.

mod general;
pub mod ggml;
mod hyperparameters;
mod pooling;
mod tensors;
mod tokenizer;

use std::ffi::OsStr;
use std::path::PathBuf;

use crate::container::Fault;
use crate::container::checkpoint::{CONFIG, Checkpoint};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, Metadata, Value};
use crate::error::Result;
use crate::error::terms::LORA;
use crate::model::source::{Adapter, dequantize};
use crate::model::vocabulary::Vocabulary;
use crate::model::{Family, Role, Transformer, bias_of, missing, stray};
use crate::recipe::Options;
use crate::runtime;
use tensors::tensors_of;

pub struct Conversion {
    pub model: Gguf,
    /// The files that were read besides the weights.
    pub inputs: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

pub fn convert(checkpoint: &Checkpoint, options: &Options) -> Result<Conversion> {
    let model = import(checkpoint, options.allow_requantize)?;
    if options.calibration.is_some() {
        // The GGUF form no longer tells of a sliding window.
        runtime::check_window(&model, options.context)?;
    }
    let (name, mut warnings) = (checkpoint.name(), Vec::new());
    let vocabulary = Vocabulary::from_checkpoint(
        checkpoint,
        model.embedding().weights.rows,
        model.family.architecture,
        options.pre_tokenizer.as_deref(),
        &mut warnings,
    )?;
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::text(model.family.architecture));
    let tensors = tensors_of(&checkpoint.shards, &model);
    let cards = general::add_to(&mut metadata, checkpoint, &tensors, &vocabulary, &mut warnings);
    if let Some(fingerprint) = checkpoint.overlay.fingerprint {
        metadata.set(ADAPTERS_KEY, Value::text(&format!("{fingerprint:016x}")));
    }
    hyperparameters::add_to(&mut metadata, &model, &mut warnings);
    let pooling_files = pooling::add_to(&mut metadata, checkpoint)?;
    tokenizer::add_to(&mut metadata, &vocabulary);
    let gguf = Gguf {
        path: checkpoint.path.clone(),
        metadata,
        name,
        shards: checkpoint.shards.iter().map(|shard| shard.file.clone()).collect(),
        alignment: DEFAULT_ALIGNMENT,
        tensors,
    };
    let names = checkpoint.index.iter().map(AsRef::as_ref).chain([OsStr::new(CONFIG)]);
    let described = names.filter_map(|name| Some(checkpoint.folder.as_ref()?.join(name)));
    let inputs = described.chain(vocabulary.files).chain(cards).chain(pooling_files).collect();
    Ok(Conversion { model: gguf, inputs, warnings })
}

/// Holds a hash of the adapters that were merged in, which tells their outputs apart.
pub const ADAPTERS_KEY: &str = "requant.adapters";

/// The tensors alone, which need no tokenizer.
pub fn convert_tensors(checkpoint: &Checkpoint) -> Result<Vec<GgufTensor>> {
    Ok(tensors_of(&checkpoint.shards, &import(checkpoint, true)?))
}

fn import(checkpoint: &Checkpoint, allows_requantizing: bool) -> Result<Transformer> {
    let blame = |fault: Fault| fault.in_file(&checkpoint.path);
    let refusal = |what| format!("requant cannot convert a model with {what} to GGUF");
    if Adapter::is_in(checkpoint) {
        let advice = format!("give its base model as the input, and this folder to {LORA}");
        return Err(blame(format!("it is a LoRA adapter; {advice}").into()));
    } else if let Err(what) = Family::of_checkpoint(checkpoint) {
        return Err(blame(
            format!("{}; it converts {}", refusal(what), Family::list(|_| true)).into(),
        ));
    }
    let source = dequantize(checkpoint, allows_requantizing).map_err(blame)?;
    let model = Transformer::from_checkpoint(&source).and_then(|mut model| {
        check_loads(&model)?;
        model.fold_score_factor()?;
        Ok(model)
    });
    model.map_err(|fault| blame(fault.within(refusal)))
}

/// Refuses what transformers has, but llama.cpp's code for the architecture does not.
fn check_loads(model: &Transformer) -> Result<(), Fault> {
    let (family, hyperparameters) = (model.family, &model.hyperparameters);
    for module in model.modules().filter(|it| !it.role.is_norm()) {
        match (family.biases.contains(&module.role), &module.bias) {
            (false, Some(_)) => return Err(stray(&bias_of(&module.name))),
            (true, None) if family.needs_biases => return Err(missing(&bias_of(&module.name))),
            _ => {}
        }
    }
    if let Some(head) = model.outer.get(Role::Output).filter(|_| family.ties_output) {
        let what = format!(
            "a head of its own ('{}', for which llama.cpp's {} has no place)",
            head.name, family.name
        );
        return Err(Fault::naming(&head.name, what));
    } else if hyperparameters.lacks_output {
        let problem = |it| format!("{it}, and an embedding that is not tied to it");
        return Err(missing("lm_head.weight").within(problem));
    } else if hyperparameters.context == 0 && !family.has(Role::Positions) {
        return Err("no max_position_embeddings in its config.json".into());
    }
    let mut downs = model.modules().filter(|it| it.role == Role::Down);
    let width = downs.next().map(|it| it.weights.columns);
    if family.architecture != "gemma4" && downs.any(|it| Some(it.weights.columns) != width) {
        return Err("feed-forward layers of several widths".into());
    }
    let experts = model.find(Role::Router).map_or(0, |router| router.weights.rows);
    if experts > 0 && !(1..=experts).contains(&hyperparameters.experts_used) {
        return Err(format!(
            "{} of {experts} experts for each token",
            hyperparameters.experts_used
        )
        .into());
    }
    let has_free_heads = !["qwen2", "qwen2moe", "phi3"].contains(&family.architecture);
    match has_free_heads || hyperparameters.heads().widths()[0] == model.width() {
        true => Ok(()),
        false => Err("a head_dim that is not hidden_size / num_attention_heads".into()),
    }
}
