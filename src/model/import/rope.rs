//! RoPE and its scaling, as a config.json gives them.

use std::f32::consts::TAU;

use crate::container::Problem;
use crate::container::checkpoint::json::Object;
use crate::container::checkpoint::setting::setting_of;
use crate::model::config::{Config, SLIDING_ATTENTION};
use crate::model::family::Family;
use crate::model::hyperparameters::{Hyperparameters, Rope, RopeScaling, Temperature, Yarn};
use crate::model::structure::{LayerPattern, Positions};

/// The values of `rope_type` that llama.cpp supports in every architecture.
const COMMON_TYPES: [&str; 4] = ["default", "dynamic", "linear", "yarn"];

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// How far a stated `attention_factor` may be from llama.cpp's. Some configs round it.
const FACTOR_TOLERANCE: f64 = 1e-4;

/// A frequency divisor so large that its pair does not rotate at all.
const STILL: f32 = 1e30;

pub fn read_rope(
    family: &Family,
    config: &Config,
    model: &mut Hyperparameters,
) -> Result<(), Problem> {
    let Positions::Rope { in_checkpoint: pairs, .. } = family.positions else { return Ok(()) };
    if model.is_rope_off {
        return Ok(());
    }
    let base = number(config, "rope_theta")?.unwrap_or(Rope::USUAL_BASE);
    if family.layer_pattern.has_sliding_rope() {
        let own_base =
            sliding_base(config)?.map_or_else(|| config.need("rope_local_base_freq"), Ok)?;
        let heads = model.sliding_heads();
        model.sliding_rope = Some(Rope::new(own_base, heads.len, heads, pairs)?);
    } else if let LayerPattern::SlidingUnscaled { .. } = family.layer_pattern {
        if sliding_base(config)?.is_some_and(|own_base| own_base != base) {
            return Err(format!("llama.cpp has one rope_theta for all layers of {}", family.name));
        }
        let heads = model.sliding_heads();
        model.sliding_rope = Some(Rope::new(base, heads.len, heads, pairs)?);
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
        "yarn" => RopeScaling::Yarn(yarn(family, config, model)?),
        "longrope" => long_rope(config, len / 2, model.context)?,
        _ => RopeScaling::None,
    };
    model.rope = Some(rope);
    if family.scaling.has_temperature {
        let beta = config.rope_setting("llama_4_scaling_beta")?.unwrap_or(0.0);
        let original_context = number(config, ORIGINAL_CONTEXT)?.unwrap_or(0.0);
        model.scales.temperature = Temperature::new(beta, original_context as usize)?;
    }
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
    let stated_share = number(config, KEY)?;
    if let (None, Some(len)) = (stated_share, model.rotary_dim) {
        return Ok(len);
    }
    let share = stated_share.unwrap_or(1.0);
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

/// The base of the sliding layers' RoPE, if `rope_parameters` has one for them.
fn sliding_base(config: &Config) -> Result<Option<f64>, Problem> {
    let Some(by_type) = config.rope_by_layer_type()? else { return Ok(None) };
    let Some(own) = setting_of::<&Object>(by_type, SLIDING_ATTENTION)? else { return Ok(None) };
    if let Some(scaling) = type_in(own)?.filter(|&name| name != "default") {
        return Err(format!("llama.cpp has no RoPE scaling '{scaling}' for sliding layers"));
    }
    setting_of(own, "rope_theta")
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

fn yarn(family: &Family, config: &Config, model: &mut Hyperparameters) -> Result<Yarn, Problem> {
    let original_context = number(config, ORIGINAL_CONTEXT)?;
    let yarn = Yarn {
        factor: need(config, "factor")?,
        original_context: original_context.map_or(model.context, |tokens| tokens as usize),
        beta_fast: number(config, "beta_fast")?.unwrap_or(Yarn::BETA_FAST),
        beta_slow: number(config, "beta_slow")?.unwrap_or(Yarn::BETA_SLOW),
        mscale_all_dim: mscale_all_dim(family, config, model)?,
    };
    if !family.reads_yarn_keys {
        check_beta("fast", yarn.beta_fast, Yarn::BETA_FAST, model)?;
        check_beta("slow", yarn.beta_slow, Yarn::BETA_SLOW, model)?;
    }
    if let Some(stated) = number(config, "attention_factor")? {
        let computed = if model.latent.is_some() { 1.0 } else { yarn.attention_factor() };
        if (stated - computed).abs() > FACTOR_TOLERANCE {
            return Err(format!(
                "its YaRN has an attention_factor of {stated}, and llama.cpp's is {computed:.4}"
            ));
        }
    }
    if config.rope_setting("truncate")? == Some(false) {
        let caveat = "llama.cpp rounds the ends of YaRN's ramp to whole pairs and this model does not, so a few of RoPE's frequencies differ";
        model.caveats.push(caveat.into());
    }
    // Qwen's model cards tell users to add YaRN and leave max_position_embeddings as it is.
    // llama-server caps every request at the file's context, so that has to be raised.
    model.context = model.context.max((yarn.original_context as f64 * yarn.factor) as usize);
    Ok(yarn)
}

/// Refuses a beta that is not the one that llama.cpp has built in. With MLA it only warns, because
/// Kimi K2 was published with such a beta, and llama.cpp can be told it at run time.
fn check_beta(
    which: &str,
    stated: f64,
    built_in: f64,
    model: &mut Hyperparameters,
) -> Result<(), Problem> {
    if stated == built_in {
        return Ok(());
    }
    let problem = format!("its YaRN has a beta_{which} of {stated}, and llama.cpp's is {built_in}");
    if model.latent.is_none() {
        return Err(problem);
    }
    model.caveats.push(format!(
        "{problem}; build 9222 does not read it from the file, so run llama.cpp with LLAMA_ARG_YARN_BETA_{}={stated} in its environment",
        which.to_uppercase()
    ));
    Ok(())
}

/// Reads the value for [`Yarn::mscale_all_dim`]. transformers multiplies Q and K by the mscale of
/// `mscale` over that of `mscale_all_dim`, and GGUF has a key only for the second.
fn mscale_all_dim(
    family: &Family,
    config: &Config,
    model: &Hyperparameters,
) -> Result<f64, Problem> {
    let mscale = config.rope_setting::<f64>("mscale")?.unwrap_or(0.0);
    let all_dim = config.rope_setting::<f64>("mscale_all_dim")?.unwrap_or(0.0);
    if model.latent.is_some() {
        // llama.cpp puts the mscale on the whole of Q Kᵀ, as DeepSeek does.
        if mscale == all_dim && mscale > 0.0 {
            return Ok(all_dim);
        }
        Err("with MLA, llama.cpp needs YaRN's mscale and mscale_all_dim equal and positive".into())
    } else if mscale == 0.0 || all_dim == 0.0 {
        // transformers ignores either without the other.
        Ok(0.0)
    } else if !family.reads_yarn_keys {
        Err(format!("llama.cpp has no mscale and mscale_all_dim in the YaRN of {}", family.name))
    } else if mscale == all_dim {
        Ok(1.0)
    } else if mscale == 1.0 && all_dim > 0.0 {
        Ok(all_dim)
    } else {
        Err(format!("its YaRN has an mscale of {mscale}, and llama.cpp's is 1"))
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
