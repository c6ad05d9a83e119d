//! RoPE and its scaling, as a config.json gives them.

use std::f32::consts::TAU;

use crate::container::Problem;
use crate::container::checkpoint::json::Object;
use crate::container::checkpoint::setting::setting_of;
use crate::model::config::{Config, SLIDING_ATTENTION};
use crate::model::family::Family;
use crate::model::hyperparameters::{Hyperparameters, Rope, RopeScaling};
use crate::model::structure::{Pairs, Positions};

/// The values of `rope_type` that llama.cpp supports in every architecture.
const COMMON_TYPES: [&str; 4] = ["default", "dynamic", "linear", "yarn"];

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// The settings of YaRN that llama.cpp hard-codes.
const YARN_BETAS: [(&str, f64); 2] = [("beta_fast", 32.0), ("beta_slow", 1.0)];

/// A frequency divisor so large that its pair does not rotate at all.
const STILL: f32 = 1e30;

pub fn read_rope(
    family: &Family,
    config: &Config,
    model: &mut Hyperparameters,
) -> Result<(), Problem> {
    let Positions::Rope { in_checkpoint: pairs, .. } = family.positions else { return Ok(()) };
    if family.layer_pattern.has_sliding_rope() {
        model.sliding_rope = Some(sliding_rope(config, model, pairs)?);
    } else if let Some(by_type) = config.rope_by_layer_type()? {
        let types: Vec<_> = by_type.keys().map(String::as_str).collect();
        return Err(format!(
            "its rope_parameters differ by layer type ({}), and llama.cpp has one RoPE for {}",
            types.join(", "),
            family.name
        ));
    }

    let rope_type = rope_type(config)?;
    if !COMMON_TYPES.contains(&rope_type) && !family.rope_types.contains(&rope_type) {
        return Err(format!("llama.cpp has no RoPE scaling '{rope_type}' for {}", family.name));
    }
    let heads = model.heads();
    let rotated = rotated_len(family, config, model)?;
    // Proportional RoPE pairs values across the whole head, and gives the last pairs no rotation.
    let len = if rope_type == "proportional" { heads.len } else { rotated };
    let base = number(config, "rope_theta")?.unwrap_or(Rope::USUAL_BASE);
    let mut rope = Rope::new(base, len, heads, pairs)?;
    rope.scaling = match rope_type {
        "linear" => RopeScaling::Linear(need(config, "factor")?),
        "llama3" => llama3(config, &rope)?,
        "proportional" => {
            let factor = number(config, "factor")?.unwrap_or(1.0) as f32;
            let divisor = |pair| if pair < rotated / 2 { factor } else { STILL };
            RopeScaling::PerPair((0..len / 2).map(divisor).collect())
        }
        "dynamic" => dynamic_ntk(config, model)?,
        "yarn" => yarn(config, model)?,
        "longrope" => long_rope(config, len / 2, model.context)?,
        _ => RopeScaling::None,
    };
    model.rope = Some(rope);
    Ok(())
}

/// Reads a setting of RoPE that has to be positive.
fn number(config: &Config, key: &str) -> Result<Option<f64>, Problem> {
    // For the original context alone, transformers prefers the config's top-level value to the one
    // among the RoPE settings.
    let of_model = if key == ORIGINAL_CONTEXT { config.get(key)? } else { None };
    match of_model.or(config.rope_setting(key)?) {
        Some(number) if number <= 0f64 => Err(format!("its {key} ({number}) is not positive")),
        found => Ok(found),
    }
}

fn need(config: &Config, key: &str) -> Result<f64, Problem> {
    number(config, key)?.ok_or_else(|| format!("its RoPE scaling has no {key}"))
}

fn type_in(rope: &Object) -> Result<Option<&str>, Problem> {
    Ok(setting_of(rope, "rope_type")?.or(setting_of(rope, "type")?))
}

fn rope_type<'a>(config: &'a Config) -> Result<&'a str, Problem> {
    let stated = config.rope_objects()?.find_map(|rope| type_in(rope).transpose()).transpose()?;
    Ok(match stated.unwrap_or("default") {
        // Phi-3's first configs had these two names for LongRoPE.
        "su" => "longrope",
        "yarn" if config.rope_setting::<Vec<f64>>("long_factor")?.is_some() => "longrope",
        other => other,
    })
}

/// How many values of a head rotate.
fn rotated_len(
    family: &Family,
    config: &Config,
    model: &Hyperparameters,
) -> Result<usize, Problem> {
    const KEY: &str = "partial_rotary_factor";
    let share = number(config, KEY)?.unwrap_or(1.0);
    // The setting may be inside `rope_parameters`, where the check of hard-coded settings does not
    // look.
    if share != 1.0 && (family.built_in)().get(KEY).is_some() {
        return Err(format!("llama.cpp has no {KEY} for {}", family.name));
    }
    Ok(match model.latent {
        Some(latent) => latent.rope_len,
        None => (model.heads().len as f64 * share) as usize,
    })
}

fn sliding_rope(config: &Config, model: &Hyperparameters, pairs: Pairs) -> Result<Rope, Problem> {
    let mut base = None;
    if let Some(by_type) = config.rope_by_layer_type()?
        && let Some(own) = setting_of::<&Object>(by_type, SLIDING_ATTENTION)?
    {
        if let Some(scaling) = type_in(own)?.filter(|&name| name != "default") {
            return Err(format!("llama.cpp has no RoPE scaling '{scaling}' for sliding layers"));
        }
        base = setting_of(own, "rope_theta")?;
    }
    let base = match base {
        Some(base) => base,
        None => config.need("rope_local_base_freq")?,
    };
    let heads = model.sliding_heads();
    Rope::new(base, heads.len, heads, pairs)
}

/// Dynamic NTK raises the base only once a text is longer than `max_position_embeddings`.
fn dynamic_ntk(config: &Config, model: &mut Hyperparameters) -> Result<RopeScaling, Problem> {
    if number(config, "alpha")?.is_some() {
        return Err("llama.cpp has no dynamic RoPE scaling with an alpha".into());
    }
    model.caveats.push(format!(
        "llama.cpp has no dynamic NTK scaling, so the context ends at {} tokens, where that would begin",
        model.context
    ));
    Ok(RopeScaling::None)
}

fn yarn(config: &Config, model: &mut Hyperparameters) -> Result<RopeScaling, Problem> {
    for (key, built_in) in YARN_BETAS {
        if let Some(stated) = number(config, key)?.filter(|&stated| stated != built_in) {
            return Err(format!("its YaRN has a {key} of {stated}, and llama.cpp's is {built_in}"));
        }
    }
    if number(config, "attention_factor")?.is_some() {
        return Err("its YaRN states an attention_factor, and llama.cpp computes its own".into());
    }
    let log_multiplier = yarn_log_multiplier(config, model)?;
    if config.rope_setting("truncate")? == Some(false) {
        let caveat = "llama.cpp rounds the ends of YaRN's ramp to whole pairs and this model does not, so a few of RoPE's frequencies differ";
        model.caveats.push(caveat.into());
    }
    let original_context =
        number(config, ORIGINAL_CONTEXT)?.map_or(model.context, |it| it as usize);
    let factor = need(config, "factor")?;
    // Qwen's model cards tell users to add YaRN and leave max_position_embeddings as it is.
    // llama-server caps every request at the file's context, so that has to be raised.
    model.context = model.context.max((original_context as f64 * factor) as usize);
    Ok(RopeScaling::Yarn { factor, original_context, log_multiplier })
}

/// With MLA, llama.cpp puts YaRN's mscale on the whole of Q Kᵀ, as DeepSeek does.
fn yarn_log_multiplier(config: &Config, model: &Hyperparameters) -> Result<Option<f32>, Problem> {
    let mscale = config.rope_setting::<f64>("mscale")?;
    let mscale_all_dim = config.rope_setting::<f64>("mscale_all_dim")?;
    match (model.latent, mscale) {
        (None, None) if mscale_all_dim.is_none() => Ok(None),
        (None, _) => Err("llama.cpp has YaRN's mscale and mscale_all_dim only with MLA".into()),
        (Some(_), Some(mscale)) if mscale_all_dim == Some(mscale) && mscale > 0.0 => {
            Ok(Some(0.1 * mscale as f32))
        }
        (Some(_), _) => {
            Err("with MLA, llama.cpp needs YaRN's mscale and mscale_all_dim equal and positive"
                .into())
        }
    }
}

fn long_rope(config: &Config, pairs: usize, context: usize) -> Result<RopeScaling, Problem> {
    let divisors = |key| match config.rope_setting::<Vec<f64>>(key)? {
        Some(list) if list.len() == pairs => Ok(list.into_iter().map(|it| it as f32).collect()),
        _ => Err(format!("its RoPE scaling has no {key} of {pairs} numbers")),
    };
    let original = need(config, ORIGINAL_CONTEXT)?;
    let factor = number(config, "factor")?.unwrap_or(context as f64 / original);
    let usual_attention_factor = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
    Ok(RopeScaling::LongRope {
        short: divisors("short_factor")?,
        long: divisors("long_factor")?,
        original_context: original as usize,
        attention_factor: number(config, "attention_factor")?.unwrap_or(usual_attention_factor),
    })
}

/// Llama 3's scaling. A pair that turns `high` times or more within the original context keeps its
/// frequency, one that turns `low` times or fewer is slowed by `factor`, and those in between get a
/// blend.
fn llama3(config: &Config, rope: &Rope) -> Result<RopeScaling, Problem> {
    let factor = need(config, "factor")? as f32;
    let original_context = need(config, ORIGINAL_CONTEXT)? as f32;
    let low = need(config, "low_freq_factor")? as f32;
    let high = need(config, "high_freq_factor")? as f32;
    let divisor = |frequency: f32| match original_context * frequency / TAU {
        turns if turns >= high => 1.0,
        turns if turns <= low => factor,
        turns => {
            let kept = (turns - low) / (high - low);
            1.0 / ((1.0 - kept) / factor + kept)
        }
    };
    Ok(RopeScaling::PerPair(rope.frequencies().map(divisor).collect()))
}
