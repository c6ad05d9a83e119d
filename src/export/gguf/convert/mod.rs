//! A checkpoint as the 16-bit GGUF model that llama.cpp's `convert_hf_to_gguf.py` would write.
//!
//! That model exists only as views of the checkpoint's tensors. Whatever can be done with a GGUF
//! file can be done with it, and no file is written in between.

mod ace_step;
mod conversion;
mod denoiser;
mod general;
pub mod ggml;
mod hyperparameters;
mod limits;
mod mmproj;
mod mtp;
mod tensors;

use crate::container::checkpoint::Checkpoint;
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, Metadata, Value};
use crate::container::{Fault, Problem};
use crate::error::terms::LORA;
use crate::error::{Error, Result};
use crate::model::denoiser::FoundDenoiser;
use crate::model::gguf_keys::GgufKeys;
use crate::model::import::{
    Readout, fold_score_correction, from_checkpoint, has_mtp_tensors, prompts,
};
use crate::model::source::{Adapter, dequantize};
use crate::model::vision::TextModel;
use crate::model::vocabulary::{self, VocabularyTarget};
use crate::model::{Arrangement, Pooling, Role, Transformer, families};
use crate::recipe::ConversionOptions;
use crate::recipe::gguf::mtp_layers;
use ace_step::AceStepPart;
pub use conversion::{ADAPTERS_KEY, Conversion};
use limits::check_loads;
use tensors::tensors_of;

pub fn convert(checkpoint: &Checkpoint, options: &ConversionOptions) -> Result<Conversion> {
    if let Some(part) = AceStepPart::of(checkpoint, options.is_for_ace_step) {
        ace_step::convert(checkpoint, part)
    } else if FoundDenoiser::is_in(checkpoint) {
        denoiser::convert(checkpoint, options.allow_requantize)
            .map_err(|fault| fault.in_file(&checkpoint.path))
    } else {
        convert_transformer(checkpoint, options)
    }
}

fn convert_transformer(checkpoint: &Checkpoint, options: &ConversionOptions) -> Result<Conversion> {
    let readout = Readout::of(checkpoint, options.pooling)?;
    let model = import(checkpoint, &readout, options.allow_requantize)?;
    let mut warnings = Vec::new();
    let target = VocabularyTarget {
        len: model.embedding().weights.rows,
        architecture: model.family.architecture,
        pre_tokenizer: options.pre_tokenizer.as_deref(),
        generates: model.is_causal() && readout.needs_lm_head(),
    };
    let mut vocabulary = vocabulary::from_checkpoint(checkpoint, target, &mut warnings)?;
    prompts::settle(&mut vocabulary, &model, &readout, &mut warnings)
        .map_err(|problem| Error::input(&checkpoint.path, refusal(problem)))?;
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::text(model.family.architecture));
    let tensors = tensors_of(&checkpoint.shards, &model);
    let cards = general::add_to(
        &mut metadata,
        checkpoint,
        model.family,
        &tensors,
        &vocabulary,
        &mut warnings,
    );
    if let Some(fingerprint) = checkpoint.overlay.fingerprint {
        metadata.set(ADAPTERS_KEY, Value::text(&format!("{fingerprint:016x}")));
    }
    hyperparameters::add_to(&mut metadata, &model, &mut warnings);
    vocabulary::gguf_keys::add_to(&mut metadata, &vocabulary);
    let gguf = Gguf {
        path: checkpoint.path.clone(),
        metadata,
        name: checkpoint.name(),
        shards: checkpoint.shards.iter().map(|shard| shard.file.clone()).collect(),
        alignment: DEFAULT_ALIGNMENT,
        tensors,
    };
    let mut inputs = Vec::new();
    if let Some(folder) = &checkpoint.folder {
        inputs.extend(checkpoint.index.as_ref().map(|index| folder.join(index)));
        inputs.push(folder.join(checkpoint.config_file()));
    }
    inputs.extend_from_slice(&vocabulary.files);
    inputs.extend(cards);
    inputs.extend_from_slice(readout.files());
    let mut conversion = Conversion {
        model: gguf,
        companions: Vec::new(),
        inputs,
        warnings,
        ignored_window: model.hyperparameters.ignored_window,
    };
    let text_model = TextModel { embedding: &model.embedding().weights, vocabulary: &vocabulary };
    mmproj::add_to(&mut conversion, checkpoint, text_model, options.mmproj)?;
    // An embedder or a reranker generates nothing, so drafts are of no use to it.
    if target.generates {
        mtp::add_to(&mut conversion, checkpoint, model, options)?;
    }
    Ok(conversion)
}

/// Converts only the tensors, as they were converted for `file`: with its pooling, and with an MTP
/// layer if it has one.
pub fn convert_tensors(checkpoint: &Checkpoint, file: &Gguf) -> Result<Vec<GgufTensor>> {
    if let Some(part) =
        AceStepPart::of(checkpoint, file.metadata.architecture().starts_with("acestep-"))
    {
        return Ok(ace_step::convert(checkpoint, part)?.model.tensors);
    } else if FoundDenoiser::is_in(checkpoint) {
        let conversion = denoiser::convert(checkpoint, true);
        return Ok(conversion.map_err(|fault| fault.in_file(&checkpoint.path))?.model.tensors);
    }
    let keys = GgufKeys::read(&file.metadata).ok();
    let pooling = keys.and_then(|keys| keys.pooling_type.value).unwrap_or_default();
    let readout = Readout::of(checkpoint, Some(pooling))?;
    let mut model = import(checkpoint, &readout, true)?;
    if !mtp_layers(&file.tensors).is_empty() && has_mtp_tensors(checkpoint, model.family) {
        model = mtp::import(model, checkpoint).map_err(|fault| fault.in_file(&checkpoint.path))?;
    }
    Ok(tensors_of(&checkpoint.shards, &model))
}

fn import(
    checkpoint: &Checkpoint,
    readout: &Readout,
    allows_requantizing: bool,
) -> Result<Transformer> {
    let path = &checkpoint.path;
    if Adapter::is_in(checkpoint) {
        let advice = format!("give its base model as the input, and this folder to {LORA}");
        return Err(Error::input(path, format!("it is a LoRA adapter; {advice}")));
    }
    checkpoint.check_format().map_err(|problem| Error::input(path, problem))?;
    if let Err(problem) = families::of_checkpoint(checkpoint) {
        let known = families::list(|_| true);
        return Err(Error::input(path, format!("{}; it converts {known}", refusal(problem))));
    }
    let source =
        dequantize(checkpoint, allows_requantizing).map_err(|fault| fault.in_file(path))?;
    as_llama_cpp_runs_it(&source, readout).map_err(|fault| fault.within(refusal).in_file(path))
}

fn as_llama_cpp_runs_it(checkpoint: &Checkpoint, readout: &Readout) -> Result<Transformer, Fault> {
    let mut model = from_checkpoint(checkpoint, readout, Arrangement::Gguf)?;
    // A reranker needs only its classifier, and llama.cpp loads a Qwen3 without an LM head.
    if readout.pooling == Pooling::Rank {
        model.outer.remove(Role::Output);
    }
    check_loads(&model, readout)?;
    fold_score_correction(&mut model)?;
    Ok(model)
}

fn refusal(problem: Problem) -> Problem {
    format!("requant cannot convert it to GGUF: {problem}")
}
