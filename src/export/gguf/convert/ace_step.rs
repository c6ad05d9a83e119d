//! ACE-Step's four models as acestep.cpp's `convert.py` writes them: the checkpoint's own names and
//! floats, with its config, its tokenizer and the DiT's latent of silence inside the file.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::conversion::Conversion;
use crate::container::Problem;
use crate::container::checkpoint::json::Json;
use crate::container::checkpoint::{Checkpoint, Tensor, local_paths, pytorch};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, Metadata, Value};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::io::{Source, read_text};
use crate::model::source::check_is_float;
use crate::model::vocabulary::LARGEST_TOKENIZER;

const SILENCE: &str = "silence_latent";
const LATENT_CHANNELS: usize = 64;

/// Pairs of a setting of the config, and its key after the architecture's name.
const SIZES: [(&str, &str); 8] = [
    ("num_hidden_layers", "block_count"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("vocab_size", "vocab_size"),
    ("max_position_embeddings", "context_length"),
];

/// The DiT's settings that keep their names, after `acestep.`.
const DIT_SIZES: [&str; 11] = [
    "in_channels",
    "audio_acoustic_hidden_dim",
    "patch_size",
    "sliding_window",
    "fsq_dim",
    "text_hidden_dim",
    "timbre_hidden_dim",
    "num_lyric_encoder_hidden_layers",
    "num_timbre_encoder_hidden_layers",
    "num_audio_decoder_hidden_layers",
    "num_attention_pooler_hidden_layers",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AceStepPart {
    Dit,
    Vae,
    LanguageModel,
    TextEncoder,
}

impl AceStepPart {
    /// The two Qwen3 models count only if `is_requested`, since llama.cpp runs them too. As in
    /// acestep.cpp, only their names tell them apart.
    pub fn of(model: &Checkpoint, is_requested: bool) -> Option<Self> {
        let says = |key: &str, name: &str| model.config.get(key).is_some_and(|own| own == name);
        if says("model_type", "acestep") {
            Some(Self::Dit)
        } else if says("_class_name", "AutoencoderOobleck") {
            Some(Self::Vae)
        } else if !is_requested || !says("model_type", "qwen3") {
            None
        } else if model.name().to_string_lossy().to_lowercase().contains("embedding") {
            Some(Self::TextEncoder)
        } else {
            Some(Self::LanguageModel)
        }
    }

    fn architecture(self) -> &'static str {
        match self {
            Self::Dit => "acestep-dit",
            Self::Vae => "acestep-vae",
            Self::LanguageModel => "acestep-lm",
            Self::TextEncoder => "acestep-text-enc",
        }
    }
}

pub fn convert(source: &Checkpoint, part: AceStepPart) -> Result<Conversion> {
    let blame = |problem| Error::input(&source.path, problem);
    check_is_float(source, &[]).map_err(blame)?;
    let mut metadata = metadata_of(source, part).map_err(blame)?;
    let mut tensors = Vec::from_iter(source.tensors.iter().filter_map(|tensor| {
        let lacks_wrapper =
            part == AceStepPart::LanguageModel && !tensor.name.starts_with("model.");
        gguf_tensor(if lacks_wrapper { "model." } else { "" }, tensor)
    }));
    tensors.sort_by(|a, b| a.raw_name.cmp(&b.raw_name));
    let mut shards = Vec::from_iter(source.shards.iter().map(|shard| shard.file.clone()));

    let mut inputs = Vec::new();
    let mut needed = |name: &str| -> Result<PathBuf> {
        let missing = || blame(format!("its folder has no {name}, which acestep.cpp needs"));
        inputs.push(source.side_file(name).ok_or_else(missing)?);
        Ok(inputs[inputs.len() - 1].clone())
    };
    match part {
        AceStepPart::Dit => {
            let file = Arc::new(Source::open(&needed(&format!("{SILENCE}.pt"))?)?);
            tensors.push(silence_of(&file)?);
            shards.push(file);
        }
        AceStepPart::LanguageModel | AceStepPart::TextEncoder => {
            add_tokenizer(&mut metadata, needed("vocab.json")?, needed("merges.txt")?)?;
        }
        AceStepPart::Vae => {}
    }
    let model = Gguf {
        path: source.path.clone(),
        name: source.name(),
        shards,
        metadata,
        alignment: DEFAULT_ALIGNMENT,
        tensors,
    };
    Ok(Conversion {
        model,
        companions: Vec::new(),
        inputs,
        warnings: Vec::new(),
        ignored_window: None,
    })
}

/// None for a tensor that is not floats, which acestep.cpp never reads.
fn gguf_tensor(wrapper: &str, tensor: &Tensor) -> Option<GgufTensor> {
    let mut shape = Vec::from_iter(tensor.shape.iter().rev().copied());
    if shape.is_empty() {
        shape.push(1);
    }
    let raw_name = format!("{wrapper}{}", tensor.name).into();
    Some(GgufTensor { raw_name, shape, matrix: tensor.matrix()?, shard: 0, passes_through: false })
}

fn metadata_of(source: &Checkpoint, part: AceStepPart) -> Result<Metadata, Problem> {
    let architecture = part.architecture();
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::text(architecture));
    metadata.set("general.name", Value::text(&source.name().to_string_lossy()));
    let mut sizes =
        Vec::from_iter(SIZES.map(|(setting, key)| (setting, format!("{architecture}.{key}"))));
    if part == AceStepPart::Dit {
        sizes.extend(DIT_SIZES.map(|setting| (setting, format!("acestep.{setting}"))));
    }
    for (setting, key) in sizes {
        if let Some(size) = source.setting(setting)? {
            metadata.set(&key, Value::count(size));
        }
    }
    for (setting, key) in
        [("rms_norm_eps", "attention.layer_norm_rms_epsilon"), ("rope_theta", "rope.freq_base")]
    {
        if let Some(number) = source.setting::<f64>(setting)? {
            metadata.set(&format!("{architecture}.{key}"), Value::f32(number as f32));
        }
    }
    for (owner, setting) in
        [(AceStepPart::LanguageModel, "tie_word_embeddings"), (AceStepPart::Dit, "is_turbo")]
    {
        if part == owner && source.setting(setting)? == Some(true) {
            metadata.set(&format!("acestep.{setting}"), Value::bool(true));
        }
    }
    if let Some(levels) = source.setting::<Vec<usize>>("fsq_input_levels")? {
        metadata.set("acestep.fsq_input_levels", Value::i32s(levels.iter().map(|&it| it as i32)));
    }
    let mut config = Json::from(source.config.clone());
    local_paths::shorten_in_json(&mut config);
    metadata.set("acestep.config_json", Value::text(&config.to_string()));
    Ok(metadata)
}

/// The file has `[channels, frames]`, and acestep.cpp wants each frame's channels together.
fn silence_of(file: &Arc<Source>) -> Result<GgufTensor> {
    let tensor =
        pytorch::read_lone_tensor(file, SILENCE).map_err(|fault| fault.in_file(file.path()))?;
    let matrix =
        tensor.matrix().filter(|matrix| matrix.rows == LATENT_CHANNELS && matrix.columns > 0);
    let misfit =
        || Error::input(file.path(), format!("it is not floats of {LATENT_CHANNELS} channels"));
    let matrix = matrix.ok_or_else(misfit)?.transposed().cast(Format::F32);
    let shape = vec![matrix.columns, matrix.rows];
    Ok(GgufTensor { raw_name: SILENCE.into(), shape, matrix, shard: 0, passes_through: false })
}

/// acestep.cpp has the special tokens built in, and wants only those that BPE has learnt.
fn add_tokenizer(metadata: &mut Metadata, vocabulary: PathBuf, merges: PathBuf) -> Result<()> {
    let ids: HashMap<String, usize> =
        serde_json::from_str(&read_text(&vocabulary, LARGEST_TOKENIZER)?).map_err(|error| {
            Error::input(&vocabulary, format!("it is not a valid vocabulary ({error})"))
        })?;
    let mut tokens = vec![""; ids.len()];
    for (text, &id) in ids.iter().filter(|&(_, &id)| id < ids.len()) {
        tokens[id] = text;
    }
    let text = read_text(&merges, LARGEST_TOKENIZER)?;
    let merges = Vec::from_iter(
        text.lines().filter(|line| !line.is_empty() && !line.starts_with("#version:")),
    );
    metadata.set("tokenizer.ggml.model", Value::text("gpt2"));
    metadata.set("tokenizer.ggml.tokens", Value::strings(tokens.iter()));
    metadata.set("tokenizer.ggml.merges", Value::strings(merges.iter()));
    Ok(())
}
