//! Reads `adapter_config.json`. PEFT gains variants of LoRA with each release, so a setting that is
//! switched on and is not listed here is refused.

use super::patterns::{ModulePatterns, ends_with_parts};
use super::refusal::cannot_merge;
use crate::container::Problem;
use crate::container::checkpoint::json::{Json, Object};
use crate::container::checkpoint::setting::{Setting, setting_of};
use crate::container::checkpoint::{ADAPTER_CONFIG, CONFIG};

/// The settings that the merge implements.
const FOLLOWED: &[&str] = &[
    "peft_type",
    "peft_version",
    "init_lora_weights",
    "r",
    "rank_pattern",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "fan_in_fan_out",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "ensure_weight_tying",
    "auto_mapping",
    "lora_B_layout",
    "unsloth_fused_expert_lora",
];

/// The settings that a merge can ignore. They only steer the training, or say which tensors the
/// adapter has, which its file shows too.
const HARMLESS: &[&str] = &[
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "lora_bias",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "lora_dropout",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "modules_to_tie",
    "target_modules_to_tie",
    // Early PEFT
    "merge_weights",
    // ms-swift
    "lora_dtype",
    "lorap_lr_ratio",
    "lorap_emb_lr",
    // Unsloth
    "unsloth_training_method",
    "unsloth_load_in_4bit",
];

/// Initialisations that leave the base weights as they are. PiSSA, OLoRA, LoftQ and their kin train
/// against other weights, which the adapter does not hold.
const SAFE_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// The setting in which Unsloth records how it ordered the columns of B for fused experts.
const EXPERT_RECORD: &str = "unsloth_fused_expert_lora";

pub struct LoraSettings {
    rank: Option<usize>,
    rank_patterns: ModulePatterns,
    alpha: f64,
    alpha_patterns: ModulePatterns,
    use_rslora: bool,
    pub use_dora: bool,
    pub fan_in_fan_out: bool,
    pub ensure_weight_tying: bool,
    modules_to_save: Vec<String>,
    target_parameters: Vec<String>,
    /// The major, minor and patch numbers of the PEFT that saved the adapter. Older releases do not
    /// state them.
    pub peft_version: Option<Vec<u32>>,
    /// The whole config, for the settings whose values can have several JSON types.
    config: Json,
}

/// The order of the columns of B, where one B serves all the experts of a layer.
#[derive(Clone, Copy)]
pub enum ExpertColumnOrder {
    /// PEFT's order: column j is for expert j mod the number of experts.
    RankMajor,
    /// Each expert's columns are together.
    GroupedByExpert,
}

impl LoraSettings {
    pub fn read(config: &Object) -> Result<Self, Problem> {
        check_is_known(config)?;
        let is_on = |key| Ok::<_, Problem>(get(config, key)? == Some(true));
        let names = |key| {
            let names: Vec<&str> = get(config, key)?.unwrap_or_default();
            Ok::<_, Problem>(names.into_iter().map(String::from).collect())
        };
        let patterns = |key| ModulePatterns::read(key, get(config, key)?);
        let numbers_of =
            |version: &str| version.split('.').map_while(|part| part.parse().ok()).collect();
        Ok(Self {
            rank: get(config, "r")?,
            rank_patterns: patterns("rank_pattern")?,
            alpha: get(config, "lora_alpha")?.unwrap_or(8.0),
            alpha_patterns: patterns("alpha_pattern")?,
            use_rslora: is_on("use_rslora")?,
            use_dora: is_on("use_dora")?,
            fan_in_fan_out: is_on("fan_in_fan_out")?,
            ensure_weight_tying: is_on("ensure_weight_tying")?,
            modules_to_save: names("modules_to_save")?,
            target_parameters: names("target_parameters")?,
            peft_version: get(config, "peft_version")?.map(numbers_of),
            config: config.clone().into(),
        })
    }

    /// α/r, or α/√r for rank-stabilized LoRA. `target` names a module or a parameter.
    pub fn scale(&self, target: &str, rank: usize) -> Result<f32, Problem> {
        let rank = rank as f64;
        let stated = self.rank_patterns.value_for(target)?.or(self.rank.map(|rank| rank as f64));
        if let Some(stated) = stated.filter(|&stated| stated != rank) {
            return Err(format!(
                "'{target}' has the rank {rank}, but its {ADAPTER_CONFIG} says {stated}; use the config that was saved with it"
            ));
        }
        let alpha = self.alpha_patterns.value_for(target)?.unwrap_or(self.alpha);
        let divisor = if self.use_rslora { rank.sqrt() } else { rank };
        let scale = (alpha / divisor) as f32;
        if !scale.is_finite() {
            return Err(format!("the lora_alpha of '{target}' is too large"));
        }
        Ok(scale)
    }

    /// Whether the parameter is in one of the `modules_to_save`, of which PEFT trains a copy.
    pub fn trains_whole(&self, parameter: &str) -> bool {
        let mut modules = parameter.match_indices('.').map(|(end, _)| &parameter[..end]);
        modules.any(|module| self.modules_to_save.iter().any(|end| module.ends_with(end)))
    }

    pub fn targets_parameter(&self, parameter: &str) -> bool {
        self.target_parameters.iter().any(|end| ends_with_parts(parameter, end))
    }

    pub fn has_token_indices(&self) -> bool {
        !is_off(&self.config["trainable_token_indices"])
    }

    /// Returns the trained token ids of this module. `trainable_token_indices` is either one list,
    /// for the embedding, or has a list for each module.
    pub fn token_indices(&self, module: &str) -> Option<Vec<usize>> {
        let indices = &self.config["trainable_token_indices"];
        let Some(by_module) = indices.as_object() else { return Vec::from_json(indices) };
        let own = by_module.iter().find(|(end, _)| module.ends_with(*end));
        Vec::from_json(own?.1)
    }

    /// `parameter` is `gate_up_proj` or `down_proj`.
    pub fn expert_column_order(&self, parameter: &str) -> Result<ExpertColumnOrder, Problem> {
        let config = &self.config;
        let mapping = &config["auto_mapping"];
        let records = [&config[EXPERT_RECORD], &mapping[EXPERT_RECORD]];
        let mut of_a = records.iter().map(|record| &record["lora_A_layout"]);
        if let Some(other) = of_a.find(|layout| !layout.is_null() && *layout != "grouped_by_expert")
        {
            return Err(format!("requant does not know its lora_A_layout {other}"));
        }
        let of_parameter = records.iter().map(|record| &record["parameters"][parameter]);
        let places = of_parameter.chain(records).chain([config]);
        match places.map(|place| &place["lora_B_layout"]).find(|layout| !layout.is_null()) {
            Some(layout) if layout == "rank_major" => Ok(ExpertColumnOrder::RankMajor),
            Some(layout) if layout == "grouped_by_expert" => Ok(ExpertColumnOrder::GroupedByExpert),
            Some(other) => Err(format!("requant does not know its lora_B_layout {other}")),
            None if mapping["unsloth_fixed"] == true => Err(format!(
                "Unsloth has packed fused experts in two ways, and its {ADAPTER_CONFIG} does not say which; set lora_B_layout there to \"grouped_by_expert\" if Unsloth's own MoE code trained it before September 2026, or else to \"rank_major\""
            )),
            None => Ok(ExpertColumnOrder::RankMajor),
        }
    }
}

fn get<'a, T: Setting<'a>>(config: &'a Object, key: &str) -> Result<Option<T>, Problem> {
    setting_of(config, key).map_err(|problem| {
        format!("a damaged setting: {}", problem.replace(CONFIG, ADAPTER_CONFIG))
    })
}

fn check_is_known(config: &Object) -> Result<(), Problem> {
    if let Some(peft_type) = get::<&str>(config, "peft_type")?
        && peft_type != "LORA"
    {
        return Err(cannot_merge(format!("the peft_type '{peft_type}'")));
    }
    let initialisation = config.get("init_lora_weights").unwrap_or(&Json::Null);
    let is_safe = match initialisation {
        Json::Null | Json::Bool(_) => true,
        Json::String(name) => {
            SAFE_INITIALISATIONS.iter().any(|safe| safe.eq_ignore_ascii_case(name))
        }
        _ => false,
    };
    if !is_safe {
        return Err(cannot_merge(format!("init_lora_weights {initialisation}")));
    }
    for (key, value) in config {
        let is_known = FOLLOWED.contains(&key.as_str()) || HARMLESS.contains(&key.as_str());
        if !is_known && !is_off(value) {
            return Err(cannot_merge(format!("the setting '{key}'")));
        }
    }
    Ok(())
}

/// Whether a setting has one of the values that mean "not in use". PEFT saves every setting that it
/// has, used or not.
fn is_off(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => true,
        Json::Array(items) => items.is_empty(),
        Json::Object(object) => object.is_empty(),
        _ => false,
    }
}
