//! A config.json as transformers reads it: with its family's defaults, and under older names too.

use super::hyperparameters::Mixer;
use crate::container::Problem;
use crate::container::checkpoint::Checkpoint;
use crate::container::checkpoint::json::{Json, Object};
use crate::container::checkpoint::setting::{Setting, look_up, parse_setting, setting_of};

/// Pairs of a setting's usual name and another name that some family uses for it.
const SYNONYMS: &[(&str, &str)] = &[
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
    ("max_position_embeddings", "seq_length"),
    ("hidden_act", "activation_function"),
    ("layer_norm_eps", "layer_norm_epsilon"),
    ("rope_theta", "rotary_emb_base"),
    ("rope_theta", "global_rope_theta"),
    ("rope_local_base_freq", "local_rope_theta"),
    ("partial_rotary_factor", "rotary_pct"),
    ("num_experts_per_tok", "top_k_experts"),
    ("sliding_window_pattern", "_sliding_window_pattern"),
    ("layer_types", "layers_block_type"),
    ("n_groups", "mamba_n_groups"),
    ("tie_word_embeddings", "tie_embedding"),
];

/// The values of `layer_types`.
pub const FULL_ATTENTION: &str = "full_attention";
pub const SLIDING_ATTENTION: &str = "sliding_attention";
const LINEAR_ATTENTION: &str = "linear_attention";

pub struct Config<'a> {
    stated: &'a Object,
    defaults: Json,
}

/// A setting, with the name under which the config has it.
struct Found<'a> {
    key: &'a str,
    value: &'a Json,
}

impl<'a> Config<'a> {
    /// `defaults` is a JSON object with the values to use for settings that the config lacks.
    pub fn new(model: &'a Checkpoint, defaults: serde_json::Value) -> Self {
        Self::of_object(&model.config, defaults)
    }

    /// The same for a part of a config, such as its `vision_config`.
    pub fn of_object(stated: &'a Object, defaults: serde_json::Value) -> Self {
        Self { stated, defaults: defaults.into() }
    }
}

impl Config<'_> {
    /// Looks a setting up under each of its names, and then among the defaults. As in transformers,
    /// a null in the config means no value, and not the default.
    fn find<'a>(&'a self, key: &'a str) -> Option<Found<'a>> {
        let synonyms = SYNONYMS.iter().filter(|(usual, _)| *usual == key).map(|&(_, other)| other);
        let stated = |key| Some(Found { key, value: look_up(self.stated, key)? });
        let default = || Some(Found { key, value: self.defaults.get(key)? });
        let found = [key].into_iter().chain(synonyms).find_map(stated).or_else(default);
        found.filter(|found| !found.value.is_null())
    }

    /// The setting as JSON, whatever its type.
    pub fn value<'a>(&'a self, key: &'a str) -> Option<&'a Json> {
        self.find(key).map(|found| found.value)
    }

    pub fn get<'a, T: Setting<'a>>(&'a self, key: &'a str) -> Result<Option<T>, Problem> {
        self.find(key).map(|found| parse_setting(found.key, found.value)).transpose()
    }

    pub fn need<'a, T: Setting<'a>>(&'a self, key: &'a str) -> Result<T, Problem> {
        self.get(key)?.ok_or_else(|| format!("its config.json has no {key}"))
    }

    pub fn is_on(&self, key: &str) -> Result<bool, Problem> {
        Ok(self.get(key)? == Some(true))
    }

    /// Reads a factor or a soft cap. It has to be positive, since llama.cpp takes 0 to mean none.
    pub fn scale(&self, key: &str) -> Result<f32, Problem> {
        let scale = self.need::<f64>(key)? as f32;
        if scale > 0.0 && scale.is_finite() {
            Ok(scale)
        } else {
            Err(format!("its {key} ({scale}) is not a positive number"))
        }
    }

    /// Refuses a setting unless it has the value that llama.cpp hard-codes. `built_in` maps each
    /// key to its one allowed value, or to a list of allowed values.
    pub fn check_built_in(&self, built_in: serde_json::Value) -> Result<(), Problem> {
        let built_in = Json::from(built_in);
        for (key, allowed) in built_in.as_object().into_iter().flatten() {
            let Some(Found { key, value }) = self.find(key) else { continue };
            let allowed = allowed.as_array().map_or(std::slice::from_ref(allowed), Vec::as_slice);
            let is_same = |wanted: &Json| match wanted.as_f64() {
                Some(number) => value.as_f64() == Some(number),
                None => value == wanted,
            };
            if !allowed.iter().any(is_same) {
                return Err(format!(
                    "its config.json has \"{key}\": {value}, where llama.cpp hard-codes {}",
                    allowed[0]
                ));
            }
        }
        Ok(())
    }

    /// Reads the kind of attention of each layer from `layer_types`. If the config has no such
    /// list, every `period`-th layer has full attention and the rest have `other`.
    pub fn mixers(
        &self,
        layers: usize,
        other: Mixer,
        period: usize,
    ) -> Result<Vec<Mixer>, Problem> {
        let Some(types) = self.get::<Vec<&str>>("layer_types")? else {
            let mixer =
                |number: usize| if number.is_multiple_of(period) { Mixer::Full } else { other };
            return Ok((1..=layers).map(mixer).collect());
        };
        if types.len() != layers {
            return Err(format!("it has {} layer_types for {layers} layers", types.len()));
        }
        let mixer = |name| match (name, other) {
            (FULL_ATTENTION, _) => Ok(Mixer::Full),
            (SLIDING_ATTENTION, Mixer::Sliding) | (LINEAR_ATTENTION, Mixer::DeltaNet) => Ok(other),
            (LINEAR_ATTENTION, Mixer::Mamba2) | ("conv", Mixer::ShortConv) => Ok(other),
            // The names from before transformers 5, which Granite 4 has on the hub.
            ("attention", Mixer::Mamba2) => Ok(Mixer::Full),
            ("mamba", Mixer::Mamba2) => Ok(other),
            _ => Err(format!("its layer_types has '{name}', which the architecture lacks")),
        };
        types.into_iter().map(mixer).collect()
    }

    /// Reads a setting of the full-attention layers' RoPE. Older configs have it in `rope_scaling`
    /// or at the top level, and transformers 5 saves it in `rope_parameters`.
    pub fn rope_setting<'a, T: Setting<'a>>(&'a self, key: &'a str) -> Result<Option<T>, Problem> {
        for object in self.rope_objects()? {
            if let Some(value) = setting_of(object, key)? {
                return Ok(Some(value));
            }
        }
        self.get(key)
    }

    /// The config's objects that describe the full-attention layers' RoPE, in order of precedence.
    pub fn rope_objects(&self) -> Result<impl Iterator<Item = &Object>, Problem> {
        let scaling = self.get("rope_scaling")?;
        let parameters = match self.rope_by_layer_type()? {
            Some(by_type) => setting_of(by_type, FULL_ATTENTION)?,
            // A stated scaling replaces the family's default parameters whole.
            None if scaling.is_some() => setting_of(self.stated, "rope_parameters")?,
            None => self.get("rope_parameters")?,
        };
        Ok([scaling, parameters].into_iter().flatten())
    }

    /// `rope_parameters`, if that has an object for each type of layer.
    pub fn rope_by_layer_type(&self) -> Result<Option<&Object>, Problem> {
        let parameters = self.get::<&Object>("rope_parameters")?;
        Ok(parameters.filter(|parameters| parameters.values().any(Json::is_object)))
    }
}
