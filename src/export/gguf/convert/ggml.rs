//! Converts a ggml, ggmf or ggjt file, the formats before GGUF, to a 16-bit GGUF model.

use std::ffi::OsString;

use super::conversion::Conversion;
use super::limits::check_loads;
use super::tensors::tensors_of;
use super::{general, hyperparameters};
use crate::container::Fault;
use crate::container::ggml::{Dialect, Ggml};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, Metadata, Value};
use crate::error::terms::{FAMILY, OVERRIDE_KV};
use crate::error::{Error, Result};
use crate::export::gguf::override_kv;
use crate::model::gguf_keys::GgufKeys;
use crate::model::import::{Readout, from_ggml};
use crate::model::{Transformer, vocabulary};
use crate::recipe::ConversionOptions;

pub fn convert(file: &Ggml, options: &ConversionOptions) -> Result<Conversion> {
    if let Some(family) = &options.family {
        check_family(file, family)?;
    }
    let model = import(file)?;
    let mut warnings = Vec::new();
    let given_tokenizer = options.tokenizer.as_deref();
    let pre_tokenizer = options.pre_tokenizer.as_deref();
    let vocabulary = vocabulary::from_ggml(file, given_tokenizer, pre_tokenizer, &mut warnings)?;
    let name = name_of(file);
    let tensors = tensors_of(&[], &model);
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::text(model.family.architecture));
    general::add_name(&mut metadata, &name.to_string_lossy(), &tensors);
    hyperparameters::add_to(&mut metadata, &model, &mut warnings);
    warnings.extend(settle_defaults(&mut metadata, file, &model, options)?);
    vocabulary::gguf_keys::add_to(&mut metadata, &vocabulary);
    let model = Gguf {
        path: file.path().into(),
        name,
        shards: vec![file.file.clone()],
        metadata,
        alignment: DEFAULT_ALIGNMENT,
        tensors,
    };
    Ok(Conversion {
        companions: Vec::new(),
        model,
        inputs: vocabulary.files,
        warnings,
        ignored_window: None,
    })
}

/// Converts only the tensors, which needs no tokenizer.
pub fn convert_tensors(file: &Ggml) -> Result<Vec<GgufTensor>> {
    Ok(tensors_of(&[], &import(file)?))
}

fn check_family(file: &Ggml, name: &str) -> Result<()> {
    let is_named = |dialect: &Dialect| dialect.name().eq_ignore_ascii_case(name);
    let Some(named) = Dialect::ALL.into_iter().find(is_named) else {
        return Err(Error::Usage(format!("{FAMILY} is {}, not '{name}'", Dialect::NAMES)));
    };
    if named == file.dialect {
        return Ok(());
    }
    let own = file.dialect.name();
    let problem = format!("its header and tensors are {own}'s, not {name}'s; leave out {FAMILY}");
    Err(Error::input(file.path(), problem))
}

/// The header does not count the tensors, so a truncated file may look like a model that lacks some.
fn import(file: &Ggml) -> Result<Transformer> {
    let refuse = |fault: Fault| {
        let family = file.dialect.name();
        let causes = "the file may be truncated, damaged, or one part of several";
        let sentence = |problem| format!("it is a {family} model, but {problem}; {causes}");
        fault.within(sentence).in_file(file.path())
    };
    let model = from_ggml(file).map_err(refuse)?;
    check_loads(&model, &Readout::default()).map_err(refuse)?;
    Ok(model)
}

/// The file's name without the type that converters put at its end, such as the `-f16` of
/// `ggml-model-f16.bin`.
fn name_of(file: &Ggml) -> OsString {
    let stem = file.path().file_stem().unwrap_or_default();
    let bare = ["-f16", "-f32"].iter().find_map(|end| stem.to_str()?.strip_suffix(end));
    bare.map_or(stem.into(), Into::into)
}

/// Handles the settings that an old file does not store, which were given the family's defaults. If
/// the user overrides one, the override is applied now, so that calibration runs with it. A warning
/// lists the defaults that remain.
fn settle_defaults(
    metadata: &mut Metadata,
    file: &Ggml,
    model: &Transformer,
    options: &ConversionOptions,
) -> Result<Option<String>> {
    let Transformer { family, hyperparameters, .. } = model;
    let keys = GgufKeys::new(family.architecture);
    let mut guesses = Vec::new();
    let mut guess = |key, value| guesses.push(Guess { key, value });
    if file.field("n_ctx") == 0 {
        guess(&keys.context_length.name, format!("int:{}", hyperparameters.context));
    }
    if let Some(rope) = &hyperparameters.rope {
        guess(&keys.rope_freq_base.name, format!("float:{}", rope.base));
    }
    guess(&keys.epsilon(family.norm).name, format!("float:{:e}", hyperparameters.epsilon));

    for argument in &options.override_kv {
        let (key, value) = override_kv::parse(argument)?;
        if let Some(index) = guesses.iter().position(|guess| guess.key == key) {
            metadata.set(guesses.remove(index).key, value);
        }
    }
    if guesses.is_empty() {
        return Ok(None);
    }
    let listed: Vec<_> =
        guesses.iter().map(|Guess { key, value }| format!("{key}={value}")).collect();
    Ok(Some(format!(
        "the file lacks some settings, so they have {}'s defaults: {}; if the model's config.json has others, set them with {OVERRIDE_KV}",
        family.name,
        listed.join(", ")
    )))
}

/// A setting that the file lacks, with the default that was assumed for it.
struct Guess<'a> {
    key: &'a str,
    /// The default, spelt as in a metadata override.
    value: String,
}
