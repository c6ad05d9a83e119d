//! A config.json as transformers reads it: with its family's defaults, and under older names too.

use serde_json::Value;

use super::{Family, Mixer};
use crate::container::Problem;
use crate::container::checkpoint::setting::{Object, Setting, setting_of};
use crate::container::checkpoint::{Checkpoint, json};

/// The usual name of a setting, and one that some family has for it.
const SYNONYMS: [(&str, &str); 10] = [
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
    ("max_position_embeddings", "seq_length"),
    ("layer_norm_epsilon", "layer_norm_eps"),
    ("hidden_act", "activation_function"),
    ("rope_theta", "rotary_emb_base"),
    ("partial_rotary_factor", "rotary_pct"),
    ("num_experts_per_tok", "top_k_experts"),
    ("sliding_window_pattern", "_sliding_window_pattern"),
];

pub struct Config {
    pub family: &'static Family,
    stated: Object,
    defaults: Object,
}

impl Config {
    /// Of a multimodal model, this is the text model's.
    pub fn of(model: &Checkpoint) -> Result<Self, Problem> {
        let inner: Option<&Object> = setting_of(&model.config, "text_config")?;
        let inner = inner.filter(|it| it.contains_key("model_type"));
        let mut stated = inner.unwrap_or(&model.config).clone();
        stated.extend(
            model
                .config
                .get_key_value("tie_word_embeddings")
                .map(|(key, it)| (key.clone(), it.clone())),
        );

        let model_type: Option<&str> = setting_of(&stated, "model_type")?;
        let model_type = model_type.ok_or("no model_type in a config.json")?;
        let family = Family::ALL.into_iter().find(|it| it.model_type == model_type);
        let family = family.ok_or_else(|| format!("the architecture '{model_type}'"))?;
        let defaults = (family.defaults)().as_object().cloned().unwrap_or_default();
        Ok(Self { family, stated, defaults })
    }

    /// The object that holds a setting, and its key there. A null hides the default.
    fn place<'a>(&'a self, key: &'a str) -> (&'a Object, &'a str) {
        let synonyms = SYNONYMS.iter().filter(|it| it.0 == key).map(|it| it.1);
        let stated = [key].into_iter().chain(synonyms).find(|it| self.stated.contains_key(*it));
        stated.map_or((&self.defaults, key), |key| (&self.stated, key))
    }

    pub fn get<'a, T: Setting<'a>>(&'a self, key: &'a str) -> Result<Option<T>, Problem> {
        let (object, key) = self.place(key);
        setting_of(object, key)
    }

    pub fn need<'a, T: Setting<'a>>(&'a self, key: &'a str) -> Result<T, Problem> {
        self.get(key)?.ok_or_else(|| format!("no {key} in its config.json"))
    }

    pub fn is_on(&self, key: &str) -> Result<bool, Problem> {
        Ok(self.get(key)? == Some(true))
    }

    /// Refuses a setting that has another value than the one which llama.cpp has built in.
    pub fn check_built_in(&self) -> Result<(), Problem> {
        let mut built_in = (self.family.built_in)();
        built_in["is_causal"] = self.family.is_decoder().into();
        built_in.as_object().into_iter().flatten().try_for_each(|(key, wanted)| {
            let (object, key) = self.place(key);
            let is_same = |value: &Value, wanted: &Value| {
                value == wanted || json::number(value).is_some_and(|it| Some(it) == wanted.as_f64())
            };
            let alternatives = wanted.as_array().into_iter().flatten().chain([wanted]);
            match object.get(key).filter(|it| !it.is_null()) {
                Some(value) if !alternatives.into_iter().any(|wanted| is_same(value, wanted)) => {
                    Err(format!("\"{key}\": {} in its config.json", json::to_line(value)))
                }
                _ => Ok(()),
            }
        })
    }

    /// For each layer, from `layer_types`. Without that, every `period`-th layer is a full one and
    /// the rest are `other`.
    pub fn mixers(
        &self,
        layers: usize,
        other: Mixer,
        period: usize,
    ) -> Result<Vec<Mixer>, Problem> {
        let Some(types) = self.get::<Vec<&str>>("layer_types")? else {
            let is_full = |layer: usize| layer.is_multiple_of(period);
            return Ok((1..=layers)
                .map(|it| if is_full(it) { Mixer::Full } else { other })
                .collect());
        };
        if types.len() != layers {
            return Err(format!("{} layer_types for {layers} layers", types.len()));
        }
        let mixer = |name| match (name, other) {
            ("full_attention", _) => Ok(Mixer::Full),
            ("sliding_attention", Mixer::Sliding) | ("linear_attention", Mixer::DeltaNet) => {
                Ok(other)
            }
            _ => Err(format!("a layer of the type '{name}'")),
        };
        types.into_iter().map(mixer).collect()
    }
}
