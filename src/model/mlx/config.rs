//! The config.json for mlx-lm. Its classes have other defaults than transformers', and most read
//! RoPE from where transformers 4 kept it. A setting that they miss would change the model in
//! silence, so each is stated.

use serde_json::json;

use super::classes::MlxClass;
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::container::checkpoint::json::{Json, Object};
use crate::model::config::Config;
use crate::model::hyperparameters::{Rope, RopeScaling};
use crate::model::name_parts::NameParts;
use crate::model::transformer::Transformer;

const TEXT_CONFIG: &str = "text_config";
const TIED: &str = "tie_word_embeddings";

/// transformers reads the config too, for the tokenizer, and refuses an integer for one of these.
const FLOAT_SETTINGS: NameParts =
    NameParts::anywhere(&["softcapping", "factor", "multiplier", "_scal", "eps", "_limit"]);

pub(super) fn config_for_mlx(
    source: &Checkpoint,
    model: &Transformer,
    class: MlxClass,
    is_tied: bool,
) -> Result<Object, Problem> {
    let mut outer = source.config.clone();
    // With these, LM Studio would look for a tower, and mlx-lm for the source's quantization.
    for key in ["vision_config", "audio_config", "quantization_config"] {
        outer.shift_remove(key);
    }
    let mut text = match outer.get(TEXT_CONFIG) {
        Some(Json::Object(text)) => text.clone(),
        _ => outer.clone(),
    };
    let config = model.family.config(source);
    let vocab_size = model.embedding().weights.rows;

    let head_dim = model.hyperparameters.sliding_heads().len;
    let mut implied = object_of(json!({ "vocab_size": vocab_size, "head_dim": head_dim }));
    for key in object_of((model.family.defaults)()).keys().filter(|key| is_read(key, model)) {
        let Some(value) = config.value(key) else { continue };
        let float = value.as_f64().filter(|_| FLOAT_SETTINGS.occur_in(key));
        implied.insert(key.clone(), float.map_or(value.clone(), |float| json!(float).into()));
    }
    for (key, value) in implied {
        if text.get(&key).is_none_or(Json::is_null) {
            text.insert(key, value);
        }
    }
    state_rope(&mut text, &config, model, class)?;
    text.extend(object_of((class.text.settings)(model)));
    text.insert(TIED.into(), is_tied.into());

    let Some(wrapper) = class.wrapper else { return Ok(text) };
    text.insert("model_type".into(), model.family.model_type.into());
    outer.insert("model_type".into(), wrapper.into());
    outer.insert(TIED.into(), is_tied.into());
    // Gemma's wrappers put their own `vocab_size` in the place of the text model's.
    outer.insert("vocab_size".into(), (vocab_size as u64).into());
    outer.insert(TEXT_CONFIG.into(), text.into());
    Ok(outer)
}

/// Whether one of a family's defaults is to be stated. Later Gemmas inherit a cap that they ignore.
fn is_read(key: &str, model: &Transformer) -> bool {
    let is_stale_cap = key == "attn_logit_softcapping" && model.family.model_type != "gemma2";
    !key.starts_with("rope_") && !is_stale_cap
}

fn object_of(value: serde_json::Value) -> Object {
    Json::from(value).as_object().cloned().unwrap_or_default()
}

fn state_rope(
    text: &mut Object,
    config: &Config,
    model: &Transformer,
    class: MlxClass,
) -> Result<(), Problem> {
    let hyperparameters = &model.hyperparameters;
    let Some(rope) = &hyperparameters.rope else { return Ok(()) };
    let mut state = |key: &str, value: serde_json::Value| text.insert(key.into(), value.into());
    let is_neox = model.family.model_type == "gpt_neox";
    state(if is_neox { "rotary_emb_base" } else { "rope_theta" }, rope.base.into());
    if let Some(sliding) = &hyperparameters.sliding_rope {
        state("rope_local_base_freq", sliding.base.into());
    }
    if config.rope_by_layer_type()?.is_none()
        && let Some(share) = config.rope_setting::<f64>("partial_rotary_factor")?
    {
        state(if is_neox { "rotary_pct" } else { "partial_rotary_factor" }, share.into());
    }

    let scaling = scaling_of(config, rope)?;
    if scaling.is_some() && !class.text.scales_rope {
        return Err(format!("its RoPE is scaled, which mlx-lm's {} ignores", model.family.name));
    }
    if class.text.reads_rope_parameters {
        let mut parameters = object_of(json!({
            "rope_type": "default",
            "llama_4_scaling_beta": config.rope_setting::<f64>("llama_4_scaling_beta")?.unwrap_or(0.0),
            "original_max_position_embeddings": hyperparameters.context,
            "partial_rotary_factor": rope.len as f64 / hyperparameters.heads().len as f64,
        }));
        parameters.extend(config.rope_objects()?.next().cloned().unwrap_or_default());
        parameters.extend(scaling.clone().unwrap_or_default());
        parameters.insert("rope_theta".into(), json!(rope.base).into());
        text.insert("rope_parameters".into(), parameters.into());
    }
    match scaling {
        Some(scaling) => _ = text.insert("rope_scaling".into(), scaling.into()),
        None => _ = text.entry("rope_scaling".into()).or_default(),
    }
    Ok(())
}

/// The `rope_scaling` under which mlx-lm computes what transformers does. None if there is no scaling.
fn scaling_of(config: &Config, rope: &Rope) -> Result<Option<Object>, Problem> {
    let stated =
        config.rope_objects()?.next().filter(|_| !matches!(rope.scaling, RopeScaling::None));
    let Some(mut scaling) = stated.cloned() else { return Ok(None) };
    // Some classes read only the older name of this key.
    if let Some(kind) = scaling.get("rope_type").cloned() {
        scaling.entry("type".into()).or_insert(kind);
    }
    if let RopeScaling::Yarn(yarn) = rope.scaling {
        let original = yarn.original_context as u64;
        scaling.insert("original_max_position_embeddings".into(), original.into());
        // transformers ignores `mscale` unless it has `mscale_all_dim` too.
        if yarn.mscale_all_dim == 0.0 {
            scaling.shift_remove("mscale");
        }
    }
    Ok(Some(scaling))
}
