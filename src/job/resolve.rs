//! Turns the public [`Options`] into what one job needs. Every option that does not apply, and every
//! pair that contradicts each other, is refused here. What depends on the type is left to `recipe`.

use std::path::{Path, PathBuf};

use super::options::Options;
use crate::backend::effort::Effort;
use crate::calibrate::CalibrationSource;
use crate::error::terms::*;
use crate::error::{Error, Result};
use crate::recipe::catalog::{ContainerKind, FileType};
use crate::recipe::gguf::is_gguf;
use crate::recipe::{
    CalibrationData, CheckpointOptions, ConversionOptions, GgufOptions, ImatrixFilter,
    MmprojChoice, Mtp, OnnxOptions, Override, Patterns, RoomToRun, Sharding, SizeLimit,
};
use crate::runtime::Sampling;

/// The container that a job reads, and the one that it writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Gguf,
    CheckpointToGguf,
    GgmlToGguf,
    Onnx,
    Checkpoint,
}

pub struct Job {
    pub lora: Option<PathBuf>,
    pub resume: bool,
    pub effort: Effort,
    /// The files that the options name, which no output may replace.
    pub inputs: Vec<PathBuf>,
    pub calibration: Option<CalibrationSource>,
    pub conversion: ConversionOptions,
    pub output: OutputOptions,
}

pub enum OutputOptions {
    Gguf(GgufOptions),
    Onnx(OnnxOptions),
    Checkpoint(CheckpointOptions),
}

impl OutputOptions {
    pub fn has_size_limit(&self) -> bool {
        match self {
            Self::Gguf(options) => options.size_limit.is_some(),
            Self::Checkpoint(options) => options.size_limit.is_some(),
            Self::Onnx(_) => false,
        }
    }
}

impl Route {
    pub fn output(self) -> ContainerKind {
        match self {
            Self::Gguf | Self::CheckpointToGguf | Self::GgmlToGguf => ContainerKind::Gguf,
            Self::Onnx => ContainerKind::Onnx,
            Self::Checkpoint => ContainerKind::Checkpoint,
        }
    }
}

impl Job {
    pub fn resolve(options: &Options, route: Route, type_names: &[&str]) -> Result<Self> {
        // The pattern has no `..`, so adding an option is a compile error until it is handled here.
        let Options {
            tensor_types,
            resume,
            effort,
            calibration,
            tokenizer,
            chunks,
            context,
            parse_special,
            stats,
            imatrix,
            pure,
            recipe,
            allow_requantize,
            leave_output_tensor,
            output_tensor_type,
            token_embedding_type,
            include_weights,
            exclude_weights,
            prune_layers,
            keep_split,
            split_max_size,
            override_kv,
            target_size,
            target_bpw,
            target_memory,
            target_context,
            save_recipe,
            pre_tokenizer,
            mmproj,
            mtp,
            pooling,
            family,
            block_size,
            include,
            exclude,
            lora,
            layout,
            per_channel,
            asymmetric,
            symmetric,
            accuracy_level,
            ops,
            per_tensor,
            reduce_range,
            signed_weights,
            qdq,
            external_data,
        } = options.clone();

        let is_conversion = matches!(route, Route::CheckpointToGguf | Route::GgmlToGguf);
        if pre_tokenizer.is_some() && !is_conversion {
            return refuse(format!("{PRE_TOKENIZER} applies only to a conversion to GGUF"));
        }
        if mmproj.is_some() && route != Route::CheckpointToGguf {
            return refuse(format!(
                "{MMPROJ} applies only to converting a Hugging Face folder to GGUF"
            ));
        }
        if mtp.is_some_and(|place| place != Mtp::None) && route != Route::CheckpointToGguf {
            return refuse(format!(
                "{MTP} inside and separate apply only to converting a Hugging Face folder to GGUF"
            ));
        }
        if pooling.is_some() && route != Route::CheckpointToGguf {
            return refuse(format!(
                "{POOLING} applies only to a conversion of a checkpoint to GGUF"
            ));
        }
        if family.is_some() && route != Route::GgmlToGguf {
            return refuse(format!("{FAMILY} applies only to a legacy GGML file from before GGUF"));
        }
        if effort == Effort::Best && route == Route::Onnx {
            return refuse(format!(
                "{EFFORT} best runs the model, and requant does not run an ONNX model; use {EFFORT} high"
            ));
        }
        {
            use ContainerKind::*;
            let container = route.output();
            let only_for = |owners: &[ContainerKind], option: Term, is_set: bool| {
                if is_set && !owners.contains(&container) {
                    let container = container.with_article();
                    return refuse(format!("{option} does not apply to {container} model"));
                }
                Ok(())
            };
            only_for(&[Gguf, Checkpoint], IMATRIX, imatrix.is_some())?;
            only_for(&[Gguf, Checkpoint], CALIBRATION, calibration.is_some())?;
            only_for(&[Gguf, Checkpoint], STATS, stats.is_some())?;
            only_for(&[Gguf, Checkpoint], RECIPE, recipe.is_some())?;
            only_for(&[Gguf], PURE, pure)?;
            only_for(&[Gguf], MTP, mtp.is_some())?;
            only_for(&[Gguf], ALLOW_REQUANTIZE, allow_requantize)?;
            only_for(&[Gguf], LEAVE_OUTPUT_TENSOR, leave_output_tensor)?;
            only_for(&[Gguf], OUTPUT_TENSOR_TYPE, output_tensor_type.is_some())?;
            only_for(&[Gguf], TOKEN_EMBEDDING_TYPE, token_embedding_type.is_some())?;
            only_for(&[Gguf], INCLUDE_WEIGHTS, !include_weights.is_empty())?;
            only_for(&[Gguf], EXCLUDE_WEIGHTS, !exclude_weights.is_empty())?;
            only_for(&[Gguf], PRUNE_LAYERS, !prune_layers.is_empty())?;
            only_for(&[Gguf], SPLIT_MAX_SIZE, split_max_size.is_some())?;
            only_for(&[Gguf], KEEP_SPLIT, keep_split)?;
            only_for(&[Gguf], OVERRIDE_KV, !override_kv.is_empty())?;
            only_for(&[Gguf, Checkpoint], TARGET_SIZE, target_size.is_some())?;
            only_for(&[Gguf, Checkpoint], TARGET_BPW, target_bpw.is_some())?;
            only_for(&[Gguf], TARGET_MEMORY, target_memory.is_some())?;
            only_for(&[Gguf], SAVE_RECIPE, save_recipe.is_some())?;
            only_for(&[Onnx, Checkpoint], BLOCK_SIZE, block_size.is_some())?;
            only_for(&[Onnx, Checkpoint], INCLUDE, !include.is_empty())?;
            only_for(&[Onnx, Checkpoint], EXCLUDE, !exclude.is_empty())?;
            only_for(&[Checkpoint], LAYOUT, layout.is_some())?;
            only_for(&[Checkpoint], PER_CHANNEL, per_channel)?;
            only_for(&[Checkpoint], ASYMMETRIC, asymmetric)?;
            only_for(&[Onnx], SYMMETRIC, symmetric)?;
            only_for(&[Onnx], ACCURACY_LEVEL, accuracy_level.is_some())?;
            only_for(&[Onnx], OPS, !ops.is_empty())?;
            only_for(&[Onnx], PER_TENSOR, per_tensor)?;
            only_for(&[Onnx], REDUCE_RANGE, reduce_range)?;
            only_for(&[Onnx], SIGNED_WEIGHTS, signed_weights)?;
            only_for(&[Onnx], QDQ, qdq)?;
            only_for(&[Onnx], EXTERNAL_DATA, external_data)?;
        }

        let named_files = [&imatrix, &recipe, &calibration, &tokenizer, &stats];
        let override_files = tensor_types.iter().filter_map(|item| match item {
            Override::File(path) => Some(path),
            Override::Item(_) => None,
        });
        let inputs = named_files.into_iter().flatten().chain(override_files).cloned().collect();

        let sampling = Sampling {
            // For a file from before GGUF, the tokenizer becomes the converted model's own.
            tokenizer: tokenizer.clone().filter(|_| route != Route::GgmlToGguf),
            sequences: chunks,
            sequence_len: context,
            parses_special: parse_special,
            holds_out: effort == Effort::Best,
        };
        // For a checkpoint, an imatrix is a source of calibration. A GGUF job uses it separately,
        // as llama-quantize does, and may have calibration too.
        let imatrix_alone = imatrix.as_deref().filter(|_| route == Route::Checkpoint);
        let calibration = calibration_source(calibration, effort, sampling, stats, imatrix_alone)?;
        let data = calibration.as_ref().map(|source| match source {
            CalibrationSource::Text { .. } => CalibrationData::Text,
            CalibrationSource::Stats(_) => CalibrationData::Stats,
            CalibrationSource::Imatrix(_) => CalibrationData::Imatrix,
        });

        let size_limit = size_limit(target_size, target_bpw, target_memory)?;
        let room_to_run = room_to_run(target_memory, target_context)?;
        if type_names.len() > 1 && (size_limit.is_some() || save_recipe.is_some()) {
            return refuse(format!(
                "only one type can be given with a size target or {SAVE_RECIPE}"
            ));
        }
        if recipe.as_deref().is_some_and(is_gguf) {
            if route.output() != ContainerKind::Gguf {
                return refuse(format!(
                    "a GGUF file can be the {RECIPE} only for a GGUF output; choose a GGUF type, such as auto"
                ));
            }
            if type_names.len() > 1 || size_limit.is_some() || pure {
                return refuse(format!(
                    "a GGUF file as the {RECIPE} sets every tensor's type, so it takes no list of types, size target or {PURE}"
                ));
            }
        }
        if size_limit.is_some() && pure {
            return refuse(format!(
                "{PURE} gives every tensor one type, which leaves a size target nothing to choose"
            ));
        }
        let has_only_stats = data == Some(CalibrationData::Stats) && imatrix.is_none();
        if size_limit.is_some() && has_only_stats && route != Route::Checkpoint {
            return refuse(format!(
                "a size target needs an {IMATRIX} before it can choose; {CALIBRATE} writes one"
            ));
        }
        if calibration.is_some() && !prune_layers.is_empty() {
            return refuse("one job cannot both prune and calibrate; prune the layers first, and calibrate what is left".into());
        }
        if per_channel && block_size.is_some() {
            return cannot_be_combined(PER_CHANNEL, BLOCK_SIZE);
        }
        if let Some(size) = block_size.filter(|size| ![16, 32, 64, 128, 256].contains(size)) {
            return refuse(format!("{BLOCK_SIZE} must be 16, 32, 64, 128 or 256, not {size}"));
        }
        if accuracy_level > Some(4) {
            return refuse(format!("{ACCURACY_LEVEL} must be from 0 to 4"));
        }

        let conversion = ConversionOptions {
            allow_requantize,
            pre_tokenizer,
            pooling,
            family,
            tokenizer,
            override_kv: override_kv.clone(),
            mmproj: mmproj_choice(mmproj.as_deref(), type_names)?,
            mtp,
            is_for_ace_step: recipe
                .as_deref()
                .is_some_and(|name| name.as_os_str().eq_ignore_ascii_case("acestep")),
            mtp_file_type: only_float_type(type_names).unwrap_or(FileType::Q8_0),
        };
        let patterns = Patterns { tensor_types, include, exclude };
        let output = match route.output() {
            ContainerKind::Gguf => OutputOptions::Gguf(GgufOptions {
                patterns,
                recipe,
                pure,
                allow_requantize,
                leave_output_tensor,
                output_tensor_type,
                token_embedding_type,
                imatrix,
                imatrix_filter: imatrix_filter(include_weights, exclude_weights)?,
                prune_layers,
                drops_mtp: mtp == Some(Mtp::None),
                fixes_mtp_formats: is_conversion || data.is_some() || size_limit.is_some(),
                sharding: sharding(keep_split, split_max_size)?,
                override_kv,
                size_limit,
                room_to_run,
                save_recipe,
            }),
            ContainerKind::Onnx => OutputOptions::Onnx(OnnxOptions {
                patterns,
                block_size,
                symmetric,
                accuracy_level,
                ops,
                per_tensor,
                reduce_range,
                signed_weights,
                qdq,
                external_data,
            }),
            ContainerKind::Checkpoint => OutputOptions::Checkpoint(CheckpointOptions {
                patterns,
                recipe,
                effort,
                layout,
                block_size,
                per_channel,
                asymmetric,
                data,
                size_limit,
                listed_types: type_names.iter().map(|&name| name.into()).collect(),
            }),
        };
        Ok(Self { lora, resume, effort, inputs, calibration, conversion, output })
    }
}

/// How to cut up the text for a job that only runs the model, and so needs no held-out chunks.
pub fn sampling_of(options: &Options) -> Sampling {
    Sampling {
        tokenizer: options.tokenizer.clone(),
        sequences: options.chunks,
        sequence_len: options.context,
        parses_special: options.parse_special,
        holds_out: false,
    }
}

pub fn check_for_imatrix(options: &Options) -> Result<()> {
    let Options { calibration, lora, tokenizer, chunks, context, parse_special, .. } =
        options.clone();
    let rest = Options::default();
    if *options
        != (Options { calibration, lora, tokenizer, chunks, context, parse_special, ..rest })
    {
        return refuse(format!(
            "the only options for making an imatrix are {CALIBRATION}, {LORA}, {TOKENIZER}, {CHUNKS}, {CONTEXT} and {PARSE_SPECIAL}"
        ));
    }
    Ok(())
}

fn calibration_source(
    text: Option<PathBuf>,
    effort: Effort,
    sampling: Sampling,
    stats: Option<PathBuf>,
    imatrix: Option<&Path>,
) -> Result<Option<CalibrationSource>> {
    let runs_model = text.is_some() || effort == Effort::Best;
    let runner = if text.is_some() { CALIBRATION.to_string() } else { format!("{EFFORT} best") };
    if !runs_model && sampling != Sampling::default() {
        return refuse(format!(
            "{TOKENIZER}, {CHUNKS}, {CONTEXT} and {PARSE_SPECIAL} apply only with {CALIBRATION} or {EFFORT} best"
        ));
    }
    match (runs_model, stats, imatrix) {
        (false, None, None) => Ok(None),
        (true, None, None) => Ok(Some(CalibrationSource::Text { path: text, sampling })),
        (false, Some(stats), None) => Ok(Some(CalibrationSource::Stats(stats))),
        (false, None, Some(imatrix)) => Ok(Some(CalibrationSource::Imatrix(imatrix.into()))),
        (true, Some(_), _) => refuse(format!("{runner} and {STATS} cannot be combined")),
        (_, _, Some(_)) => refuse(format!(
            "for a checkpoint, {IMATRIX} cannot be combined with {runner} or {STATS}"
        )),
    }
}

/// The job's type, if it has just one and that is a float type. The model's companions then get it too.
fn only_float_type(type_names: &[&str]) -> Option<FileType> {
    let [name] = type_names else { return None };
    let file_type = FileType::from_name(name).ok()?;
    matches!(file_type, FileType::F32 | FileType::F16 | FileType::BF16).then_some(file_type)
}

fn mmproj_choice(name: Option<&str>, type_names: &[&str]) -> Result<MmprojChoice> {
    let Some(name) = name else { return Ok(MmprojChoice::IfPossible(only_float_type(type_names))) };
    if name.eq_ignore_ascii_case("none") {
        return Ok(MmprojChoice::None);
    }
    match FileType::from_name(name)? {
        FileType::AUTO | FileType::COPY => {
            refuse(format!("{MMPROJ} takes none or a type such as F16 or Q8_0, and not {name}"))
        }
        file_type if file_type.needs_imatrix() => {
            refuse(format!("{MMPROJ} {name} would need an imatrix, which no vision tower has"))
        }
        file_type => Ok(MmprojChoice::Required(file_type)),
    }
}

fn size_limit(
    bytes: Option<u64>,
    bits_per_weight: Option<f64>,
    memory: Option<u64>,
) -> Result<Option<SizeLimit>> {
    match (bytes, bits_per_weight, memory) {
        (None, None, None) => Ok(None),
        (Some(bytes), None, None) | (None, None, Some(bytes)) => Ok(Some(SizeLimit::Bytes(bytes))),
        (None, Some(bits), None) if bits > 0.0 => Ok(Some(SizeLimit::BitsPerWeight(bits))),
        (None, Some(_), None) => refuse(format!("{TARGET_BPW} must be a positive number")),
        (Some(_), Some(_), _) => cannot_be_combined(TARGET_SIZE, TARGET_BPW),
        (Some(_), None, Some(_)) => cannot_be_combined(TARGET_SIZE, TARGET_MEMORY),
        (None, Some(_), Some(_)) => cannot_be_combined(TARGET_BPW, TARGET_MEMORY),
    }
}

fn room_to_run(memory: Option<u64>, context: Option<usize>) -> Result<Option<RoomToRun>> {
    const LONGEST_CONTEXT: usize = 1 << 24;
    match (memory, context) {
        (None, None) => Ok(None),
        (None, Some(_)) => refuse(format!("{TARGET_CONTEXT} applies only with {TARGET_MEMORY}")),
        (Some(_), None | Some(1..=LONGEST_CONTEXT)) => {
            Ok(Some(RoomToRun { context, companion_bytes: 0 }))
        }
        (Some(_), Some(_)) => {
            refuse(format!("{TARGET_CONTEXT} must be from 1 to {LONGEST_CONTEXT} tokens"))
        }
    }
}

fn imatrix_filter(include: Vec<String>, exclude: Vec<String>) -> Result<ImatrixFilter> {
    match (include.is_empty(), exclude.is_empty()) {
        (true, true) => Ok(ImatrixFilter::All),
        (false, true) => Ok(ImatrixFilter::Only(include)),
        (true, false) => Ok(ImatrixFilter::Except(exclude)),
        (false, false) => cannot_be_combined(INCLUDE_WEIGHTS, EXCLUDE_WEIGHTS),
    }
}

fn sharding(keeps_split: bool, most_bytes: Option<u64>) -> Result<Sharding> {
    match (keeps_split, most_bytes) {
        (false, None) => Ok(Sharding::OneFile),
        (true, None) => Ok(Sharding::AsInput),
        (false, Some(bytes)) => Ok(Sharding::AtMost(bytes)),
        (true, Some(_)) => cannot_be_combined(KEEP_SPLIT, SPLIT_MAX_SIZE),
    }
}

fn cannot_be_combined<T>(first: Term, second: Term) -> Result<T> {
    refuse(format!("{first} and {second} cannot be combined"))
}

fn refuse<T>(problem: String) -> Result<T> {
    Err(Error::Usage(problem))
}
