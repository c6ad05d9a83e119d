//! A model as transformers reads it from a checkpoint.

use serde_json::Value;

use super::{Assembly, rope};
use crate::container::checkpoint::setting::{Object, Setting, setting_of};
use crate::container::checkpoint::{Checkpoint, Tensor, json};
use crate::container::{Fault, Problem};
use crate::model::families::{Positions, Window};
use crate::model::{Family, Heads, Hyperparameters, Norm, Role, Transformer};

/// Constants that older versions of transformers saved, and that none reads.
const BUFFERS: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

/// A config.json, with its family's defaults filled in.
pub struct Config {
    family: &'static Family,
    settings: Object,
}

impl Family {
    pub fn of_checkpoint(model: &Checkpoint) -> Result<&'static Self, Problem> {
        let model_type: Option<&str> = setting_of(&model.config, "model_type")?;
        let model_type = model_type.ok_or("no model_type in a config.json")?;
        let family = Self::ALL.into_iter().find(|it| it.model_type == model_type);
        family.ok_or_else(|| format!("the architecture '{model_type}'"))
    }
}

impl Transformer {
    pub fn from_checkpoint(model: &Checkpoint) -> Result<Self, Fault> {
        let config = Config::new(Family::of_checkpoint(model)?, model);
        config.check_fixed()?;
        let mut hyperparameters = config.hyperparameters()?;
        if let Positions::Rope { .. } = config.family.positions {
            hyperparameters.rope = Some(rope::from_config(&config, &hyperparameters)?);
        }
        let transformer = assemble(model, config.family, hyperparameters)?;
        if transformer.output.is_none() && config.get("tie_word_embeddings")? != Some(true) {
            let name = config.family.module_name(Role::Output, None, false) + ".weight";
            let problem = format!("no tensor '{name}', and an embedding that is not tied to it");
            return Err(Fault::naming(&name, problem));
        }
        Ok(transformer)
    }

    /// For finding out which module feeds which, so its activation and RoPE may be any. None if the
    /// family is unknown or the tensors are not that family's. Only a damaged config is an error.
    pub fn outline(model: &Checkpoint) -> Result<Option<Self>, Problem> {
        setting_of::<&str>(&model.config, "model_type")?;
        let Ok(family) = Family::of_checkpoint(model) else { return Ok(None) };
        Ok(assemble(model, family, Config::new(family, model).hyperparameters()?).ok())
    }
}

fn assemble(
    model: &Checkpoint,
    family: &'static Family,
    hyperparameters: Hyperparameters,
) -> Result<Transformer, Fault> {
    let is_used = |it: &&Tensor| !BUFFERS.iter().any(|suffix| it.name.ends_with(suffix));
    let named_matrix = |tensor: &Tensor| {
        let Tensor { name, dtype, shape, .. } = tensor;
        let not_floats = || Fault::naming(name, format!("the {dtype} tensor '{name}'"));
        let matrix = tensor.matrix().ok_or_else(not_floats)?;
        let place = name.strip_suffix(".weight").and_then(|module| family.role_of(module));
        let is_conv1d = family.is_conv1d && shape.len() == 2 && matches!(place, Some((_, Some(_))));
        Ok((name.clone(), if is_conv1d { matrix.transposed() } else { matrix }))
    };
    let tensors =
        model.tensors.iter().filter(is_used).map(named_matrix).collect::<Result<_, Fault>>()?;
    let has_prefix = model.tensors.iter().any(|it| it.name.starts_with(family.prefix));
    let name_of = |role, layer| family.module_name(role, layer, has_prefix);
    Assembly { family, tensors, name_of: &name_of, layer: None }
        .finish(&model.path, hyperparameters)
}

impl Config {
    fn new(family: &'static Family, model: &Checkpoint) -> Self {
        let mut settings = (family.defaults)().as_object().cloned().unwrap_or_default();
        settings.extend(model.config.clone());
        Self { family, settings }
    }

    /// By the name that the setting has in most families. A null hides the default.
    pub fn get<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Option<T>, Problem> {
        setting_of(&self.settings, self.own_key(key))
    }

    fn need<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<T, Problem> {
        self.get(key)?.ok_or_else(|| format!("no {} in its config.json", self.own_key(key)))
    }

    fn own_key<'a>(&self, key: &'a str) -> &'a str {
        self.family.own_keys.iter().find(|it| it.0 == key).map_or(key, |it| it.1)
    }

    fn check_fixed(&self) -> Result<(), Problem> {
        let fixed = (self.family.fixed)();
        fixed.as_object().into_iter().flatten().try_for_each(|(key, usual)| {
            let other = self.settings.get(key).filter(|it| !it.is_null() && *it != usual);
            other.map_or(Ok(()), |it| {
                Err(format!("\"{key}\": {} in its config.json", json::to_line(it)))
            })
        })
    }

    /// All but RoPE.
    fn hyperparameters(&self) -> Result<Hyperparameters, Problem> {
        let (layers, queries) =
            (self.need("num_hidden_layers")?, self.need("num_attention_heads")?);
        let share = self.need::<usize>("hidden_size")?.checked_div(queries);
        let head_len = self.get("head_dim")?.or(share).unwrap_or(0);
        let keys = self.get("num_key_value_heads")?.unwrap_or(queries);
        let slides = match self.family.window {
            Window::Never => false,
            Window::Always => true,
            Window::InLaterLayers => {
                let mut kinds = self
                    .settings
                    .get("layer_types")
                    .and_then(Value::as_array)
                    .into_iter()
                    .flatten();
                self.get("use_sliding_window")? == Some(true)
                    && (self.get("max_window_layers")? < Some(layers)
                        || kinds.any(|it| it == "sliding_attention"))
            }
        };
        let epsilon: f64 = self.need(match self.family.norm {
            Norm::Rms => "rms_norm_eps",
            Norm::Layer => "layer_norm_epsilon",
        })?;
        Ok(Hyperparameters {
            layers,
            context: self.need("max_position_embeddings")?,
            sliding_window: if slides { self.get("sliding_window")? } else { None },
            heads: Heads::new(queries, keys, head_len)?,
            epsilon: epsilon as f32,
            rope: None,
        })
    }
}
