//! RoPE as a config.json gives it: `rope_theta` and `rope_scaling` on the hub's older models, and
//! one `rope_parameters` since transformers 5, which may have an object for each type of layer.

use std::f32::consts::TAU;

use crate::container::Problem;
use crate::container::checkpoint::setting::{Object, Setting, setting_of};
use crate::container::gguf::Value;
use crate::model::config::Config;
use crate::model::{Hyperparameters, Mixer, Positions, Rope, RopeScaling};

/// The settings of YaRN that llama.cpp has built in. It works out those that have no value here.
const YARN_CONSTANTS: [(&str, Option<f64>); 3] =
    [("beta_fast", Some(32.0)), ("beta_slow", Some(1.0)), ("attention_factor", None)];

/// A divisor that keeps a pair from turning at all.
const STILL: f32 = 1e30;

impl Config {
    /// A setting of the RoPE of the full layers, wherever the config has it.
    pub fn rope_setting<'a, T: Setting<'a>>(&'a self, key: &'a str) -> Result<Option<T>, Problem> {
        let objects = [self.get("rope_scaling")?, self.rope_of("full_attention")?];
        let own = objects.into_iter().flatten().find_map(|it| setting_of(it, key).transpose());
        own.or_else(|| self.get(key).transpose()).transpose()
    }

    fn rope_of(&self, layer_type: &str) -> Result<Option<&Object>, Problem> {
        let Some(parameters) = self.get::<&Object>("rope_parameters")? else { return Ok(None) };
        match parameters.iter().find(|(_, value)| value.is_object()) {
            None => Ok(Some(parameters).filter(|_| layer_type == "full_attention")),
            Some(_) if self.family.has_sliding_rope() => setting_of(parameters, layer_type),
            Some((key, _)) => Err(format!("RoPE settings of its own for {key}")),
        }
    }

    fn rope_number(&self, key: &str) -> Result<Option<f64>, Problem> {
        // In transformers this one setting of the model wins over that of its RoPE.
        let outer = if key == "original_max_position_embeddings" { self.get(key)? } else { None };
        match outer.or(self.rope_setting(key)?) {
            Some(number) if number <= 0f64 => Err(format!("a {key} of {number}")),
            found => Ok(found),
        }
    }

    fn need_for_rope(&self, key: &str) -> Result<f64, Problem> {
        self.rope_number(key)?.ok_or_else(|| format!("no {key} in its RoPE scaling"))
    }
}

pub fn configure(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    let Positions::Rope { in_checkpoint: pairs, .. } = config.family.positions else {
        return Ok(());
    };
    let named = |object: Option<&Object>| -> Result<Option<String>, Problem> {
        let Some(object) = object else { return Ok(None) };
        Ok(setting_of::<&str>(object, "rope_type")?.or(setting_of(object, "type")?).map(Into::into))
    };
    let stated = named(config.get("rope_scaling")?)?.or(named(config.rope_of("full_attention")?)?);
    let rope_type = match stated.as_deref().unwrap_or("default") {
        // Phi-3's first configs had these names for it.
        "su" => "longrope",
        "yarn" if config.rope_setting::<Vec<f64>>("long_factor")?.is_some() => "longrope",
        other => other,
    };
    if !["default", "dynamic", "linear", "yarn"]
        .iter()
        .chain(config.family.rope_types)
        .any(|it| *it == rope_type)
    {
        return Err(format!("the RoPE scaling '{rope_type}'"));
    }

    let (heads, share) =
        (model.heads(), config.rope_number("partial_rotary_factor")?.unwrap_or(1.0));
    if share != 1.0 && !(config.family.built_in)()["partial_rotary_factor"].is_null() {
        return Err("a partial_rotary_factor".into());
    }
    let turned = model.latent.map_or((heads.len as f64 * share) as usize, |it| it.rope_len);
    let len = if rope_type == "proportional" { heads.len } else { turned };
    let mut rope =
        Rope::new(config.rope_number("rope_theta")?.unwrap_or(10_000.0), len, heads, pairs)?;
    rope.scaling = match rope_type {
        "linear" => RopeScaling::Linear(config.need_for_rope("factor")?),
        "llama3" => {
            let keys = [
                "factor",
                "original_max_position_embeddings",
                "low_freq_factor",
                "high_freq_factor",
            ];
            let [a, b, c, d] = keys.map(|key| config.need_for_rope(key).map(|it| it as f32));
            llama3(&rope, [a?, b?, c?, d?])
        }
        "proportional" => {
            let factor = config.rope_number("factor")?.unwrap_or(1.0) as f32;
            RopeScaling::PerPair(
                (0..len / 2).map(|it| if it < turned / 2 { factor } else { STILL }).collect(),
            )
        }
        "dynamic" => dynamic_ntk(config, model)?,
        "yarn" => yarn(config, model)?,
        "longrope" => long_rope(config, len / 2, model.context)?,
        _ => RopeScaling::None,
    };
    model.rope = Some(rope);

    if config.family.has_sliding_rope() {
        let own = config.rope_of("sliding_attention")?;
        if let Some(other) = named(own)?.filter(|it| it != "default") {
            return Err(format!("the RoPE scaling '{other}' in its sliding layers"));
        }
        let base = own.map(|it| setting_of(it, "rope_theta")).transpose()?.flatten();
        let base = base.map_or_else(|| config.need("rope_local_base_freq"), Ok)?;
        let sliding =
            model.layers.iter().find(|it| it.mixer == Mixer::Sliding).map_or(heads, |it| it.heads);
        model.sliding_rope = Some(Rope::new(base, sliding.len, sliding, pairs)?);
    }
    Ok(())
}

/// Dynamic NTK raises the base only once a text is longer than `max_position_embeddings`.
fn dynamic_ntk(config: &Config, model: &mut Hyperparameters) -> Result<RopeScaling, Problem> {
    if config.rope_number("alpha")?.is_some() {
        return Err("an alpha in its dynamic RoPE scaling".into());
    }
    model.caveats.push(format!(
        "llama.cpp has no dynamic NTK scaling, so the context ends at {} tokens, where that would begin",
        model.context
    ));
    Ok(RopeScaling::None)
}

fn yarn(config: &Config, model: &mut Hyperparameters) -> Result<RopeScaling, Problem> {
    for (key, usual) in YARN_CONSTANTS {
        if config.rope_number(key)?.is_some_and(|it| Some(it) != usual) {
            return Err(format!("a {key} of its own for YaRN"));
        }
    }
    // With latent attention, llama.cpp scales the whole product of query and key as DeepSeek does.
    let [of_rope, of_all] = ["mscale", "mscale_all_dim"].map(|key| config.rope_setting::<f64>(key));
    match (of_rope?, of_all?, model.latent) {
        (None, None, None) => {}
        (Some(of_rope), Some(of_all), Some(_)) if of_rope == of_all && of_all > 0.0 => {
            model.set("rope.scaling.yarn_log_multiplier", Value::f32(0.1 * of_all as f32));
        }
        _ => {
            return Err("an mscale and mscale_all_dim for YaRN that llama.cpp does not have".into());
        }
    }
    if config.rope_setting("truncate")? == Some(false) {
        let caveat = "llama.cpp rounds the ends of YaRN's ramp to whole pairs and this model does not, so a few of RoPE's frequencies differ";
        model.caveats.push(caveat.into());
    }
    let original = config.rope_number("original_max_position_embeddings")?;
    let original_context = original.map_or(model.context, |it| it as usize);
    let factor = config.need_for_rope("factor")?;
    // Qwen's cards have users add YaRN and leave max_position_embeddings as it is, but llama-server
    // caps every request at the file's context.
    model.context = model.context.max((original_context as f64 * factor) as usize);
    Ok(RopeScaling::Yarn { factor, original_context })
}

fn long_rope(config: &Config, pairs: usize, context: usize) -> Result<RopeScaling, Problem> {
    let divisors = |key| match config.rope_setting::<Vec<f64>>(key)? {
        Some(list) if list.len() == pairs => Ok(list.into_iter().map(|it| it as f32).collect()),
        _ => Err(format!("no {key} of {pairs} numbers in its RoPE scaling")),
    };
    let original = config.need_for_rope("original_max_position_embeddings")?;
    let factor = config.rope_number("factor")?.unwrap_or(context as f64 / original);
    let usual = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
    Ok(RopeScaling::LongRope {
        short: divisors("short_factor")?,
        long: divisors("long_factor")?,
        original_context: original as usize,
        attention_factor: config.rope_number("attention_factor")?.unwrap_or(usual),
    })
}

/// A pair that turns `high` times or more within the original context keeps its frequency, one that
/// turns `low` times or fewer is slowed by `factor`, and those in between get a blend.
fn llama3(rope: &Rope, [factor, original_context, low, high]: [f32; 4]) -> RopeScaling {
    let divisor = |frequency: f32| match original_context * frequency / TAU {
        turns if turns >= high => 1.0,
        turns if turns <= low => factor,
        turns => {
            let kept = (turns - low) / (high - low);
            1.0 / ((1.0 - kept) / factor + kept)
        }
    };
    RopeScaling::PerPair(rope.frequencies().map(divisor).collect())
}
