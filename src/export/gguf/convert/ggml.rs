//! A file from before GGUF as a 16-bit GGUF model.

use std::ffi::OsString;

use super::tensors::tensors_of;
use super::{Conversion, check_loads, general, hyperparameters, tokenizer};
use crate::container::ggml::{Dialect, Ggml};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, Metadata, Value};
use crate::error::terms::{FAMILY, OVERRIDE_KV};
use crate::error::{Error, Result};
use crate::export::gguf::override_kv;
use crate::model::Transformer;
use crate::model::vocabulary::Vocabulary;
use crate::recipe::Options;

pub fn convert(file: &Ggml, options: &Options) -> Result<Conversion> {
    options.family.iter().try_for_each(|family| check_family(file, family))?;
    let (model, mut warnings) = (import(file)?, Vec::new());
    let (given, pre_tokenizer) = (options.tokenizer.as_deref(), options.pre_tokenizer.as_deref());
    let vocabulary = Vocabulary::from_ggml(file, given, pre_tokenizer, &mut warnings)?;
    let (name, tensors) = (name_of(file), tensors_of(&[], &model));
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::text(model.family.architecture));
    general::add_name(&mut metadata, &name.to_string_lossy(), &tensors);
    hyperparameters::add_to(&mut metadata, &model, &mut warnings);
    warnings.extend(settle_defaults(&mut metadata, file, &model, options)?);
    tokenizer::add_to(&mut metadata, &vocabulary);
    let (path, shards) = (file.path().into(), vec![file.file.clone()]);
    let model = Gguf { path, name, shards, metadata, alignment: DEFAULT_ALIGNMENT, tensors };
    Ok(Conversion { model, inputs: vocabulary.files, warnings })
}

/// The tensors alone, which need no tokenizer.
pub fn convert_tensors(file: &Ggml) -> Result<Vec<GgufTensor>> {
    Ok(tensors_of(&[], &import(file)?))
}

fn check_family(file: &Ggml, name: &str) -> Result<()> {
    let named = Dialect::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name));
    let unknown = || Error::Usage(format!("{FAMILY} is {}, not '{name}'", Dialect::NAMES));
    if named.ok_or_else(unknown)? == file.dialect {
        return Ok(());
    }
    let own = file.dialect.name();
    let problem = format!("its header and tensors are {own}'s, not {name}'s; leave out {FAMILY}");
    Err(Error::input(file.path(), problem))
}

/// Nothing counts the tensors, so a file that is cut between two of them only lacks the rest.
fn import(file: &Ggml) -> Result<Transformer> {
    let model = Transformer::from_ggml(file).and_then(|it| check_loads(&it).map(|()| it));
    let refusal = |what| {
        let family = file.dialect.name();
        format!(
            "it is a {family} model with {what}; the file may be truncated, damaged, or one part of several"
        )
    };
    model.map_err(|fault| fault.within(refusal).in_file(file.path()))
}

/// Without the type that converters put at its end, as in `ggml-model-f16.bin`.
fn name_of(file: &Ggml) -> OsString {
    let stem = file.path().file_stem().unwrap_or_default();
    let bare = ["-f16", "-f32"].iter().find_map(|end| stem.to_str()?.strip_suffix(end));
    bare.map_or(stem.into(), Into::into)
}

/// The settings that the file lacks have the family's defaults. Those that the user overrides are
/// set here already, so that calibration runs with them, and a warning lists the rest.
fn settle_defaults(
    metadata: &mut Metadata,
    file: &Ggml,
    model: &Transformer,
    options: &Options,
) -> Result<Option<String>> {
    let (family, model) = (model.family, &model.hyperparameters);
    let defaults = [
        (file.field("n_ctx") == 0).then(|| ("context_length", format!("int:{}", model.context))),
        model.rope.as_ref().map(|rope| ("rope.freq_base", format!("float:{}", rope.base))),
        Some((family.norm.gguf_epsilon_key(), format!("float:{:e}", model.epsilon))),
    ];
    let in_full = |(key, value)| (format!("{}.{key}", family.architecture), value);
    let mut defaults: Vec<_> = defaults.into_iter().flatten().map(in_full).collect();
    for argument in &options.override_kv {
        let (key, value) = override_kv::parse(argument)?;
        if let Some(index) = defaults.iter().position(|it| it.0 == key) {
            metadata.set(&defaults.remove(index).0, value);
        }
    }
    let listed: Vec<_> = defaults.iter().map(|(key, value)| format!("{key}={value}")).collect();
    Ok((!listed.is_empty()).then(|| {
        let (name, listed) = (family.name, listed.join(", "));
        format!("the file lacks some settings, so they have {name}'s defaults: {listed}; if the model's config.json has others, set them with {OVERRIDE_KV}")
    }))
}
