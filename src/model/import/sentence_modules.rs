//! The modules that sentence-transformers runs after the transformer, as modules.json lists them.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::classifier::Answers;
use crate::container::checkpoint::json::{self, Json};
use crate::container::checkpoint::{CONFIG, Checkpoint, Tensor, check_is_inside, open_folder};
use crate::error::{Error, Result};
use crate::io::read_text;
use crate::model::pooling::Pooling;

const LIST: &str = "modules.json";
const SETTINGS: &str = "config_sentence_transformers.json";
const LONGEST_LIST: usize = 1 << 20;

struct Mode {
    /// The value of `pooling_mode`.
    name: &'static str,
    /// The key that older configs set to true instead.
    switch: &'static str,
    pooling: Pooling,
}

const MODES: [Mode; 3] = [
    Mode { name: "mean", switch: "pooling_mode_mean_tokens", pooling: Pooling::Mean },
    Mode { name: "cls", switch: "pooling_mode_cls_token", pooling: Pooling::Cls },
    Mode { name: "lasttoken", switch: "pooling_mode_lasttoken", pooling: Pooling::Last },
];

/// An entry of modules.json.
#[derive(Deserialize)]
struct ListedModule {
    path: String,
    /// The module's class with its Python package, as in `sentence_transformers.models.Pooling`.
    #[serde(rename = "type")]
    class: String,
}

/// Everything is empty for a folder that is not of sentence-transformers.
#[derive(Default)]
pub struct SentenceModules {
    pub pooling: Option<Pooling>,
    /// Whether the pooling skips the tokens of a prompt, such as `query: `.
    pub skips_prompt: bool,
    /// The weights of the Dense modules, in their order.
    pub dense: Vec<Tensor>,
    /// The tokens of a `LogitScore`.
    pub answers: Option<Answers>,
    /// The prompt that a text gets unless the caller names another.
    pub default_prompt: Option<String>,
    /// The folders of the modules that change the transformer's output.
    pub names: Vec<String>,
    /// For each module that llama.cpp cannot apply, a clause that says why.
    pub unsupported: Vec<String>,
    /// The files that were read.
    pub files: Vec<PathBuf>,
}

impl SentenceModules {
    /// `most_dense` is the number of Dense modules that llama.cpp has for the model's architecture.
    pub fn read(checkpoint: &Checkpoint, most_dense: usize) -> Result<Self> {
        let mut modules = Self::default();
        let Some(folder) = &checkpoint.folder else { return Ok(modules) };
        let list = folder.join(LIST);
        if list.symlink_metadata().is_err() {
            return Ok(modules);
        }
        check_is_inside(folder, &list)?;
        let listed: Vec<ListedModule> = serde_json::from_str(&read_text(&list, LONGEST_LIST)?)
            .map_err(|error| {
                Error::input(&list, format!("it is not a list of modules: {error}"))
            })?;
        modules.files.push(list.clone());

        for (index, ListedModule { path, class }) in listed.iter().enumerate() {
            let class = class.rsplit('.').next().unwrap_or_default();
            let is_last = index + 1 == listed.len();
            let is_subfolder = Path::new(path).file_name() == Some(path.as_ref());
            let obstacle = match class {
                "Transformer" | "Dropout" => continue,
                // llama.cpp normalizes an embedding at the very end, when its caller asks.
                "Normalize" if is_last => continue,
                "Pooling" | "Dense" | "LogitScore" if !is_subfolder => {
                    let problem =
                        format!("the path '{path}' of a module is not a folder beside it");
                    return Err(Error::input(&list, problem));
                }
                "Pooling" => modules.read_pooling(folder, path)?,
                "Dense" => modules.read_dense(folder, path, most_dense)?,
                "LogitScore" => modules.read_logit_score(folder, path)?,
                _ => Some("llama.cpp has no such step there"),
            };
            modules.names.push(path.clone());
            if let Some(why) = obstacle {
                modules.unsupported.push(format!("its module '{path}' is a {class}, and {why}"));
            }
        }
        if folder.join(SETTINGS).exists() {
            let settings = modules.read_json(folder, SETTINGS.as_ref())?;
            let name = settings["default_prompt_name"].as_str();
            let prompt = name.and_then(|name| settings["prompts"][name].as_str());
            modules.default_prompt = prompt.filter(|text| !text.is_empty()).map(Into::into);
        }
        Ok(modules)
    }

    fn read_json(&mut self, folder: &Path, name: &Path) -> Result<Json> {
        let path = folder.join(name);
        check_is_inside(folder, &path)?;
        let object = json::read(&path)?;
        self.files.push(path);
        Ok(object.into())
    }

    fn read_pooling(&mut self, folder: &Path, name: &str) -> Result<Obstacle> {
        let config = self.read_json(folder, &Path::new(name).join(CONFIG))?;
        let mut stated = Vec::new();
        for (key, value) in config.as_object().into_iter().flatten() {
            if key == "pooling_mode" {
                let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                stated.extend(names.iter().filter_map(Json::as_str));
            } else if key.starts_with("pooling_mode_") && *value == true {
                stated.push(key);
            }
        }
        let mode = MODES.iter().find(|mode| stated == [mode.name] || stated == [mode.switch]);
        let Some(mode) = mode else {
            return Ok(Some("llama.cpp pools only by the mean, the first token or the last token"));
        };
        self.pooling = Some(mode.pooling);
        self.skips_prompt = config["include_prompt"] == false;
        Ok(None)
    }

    fn read_dense(&mut self, folder: &Path, name: &str, most: usize) -> Result<Obstacle> {
        if self.pooling.is_none() || self.dense.len() == most {
            return Ok(Some("llama.cpp has those only in EmbeddingGemma: two, after the pooling"));
        }
        let config = self.read_json(folder, &Path::new(name).join(CONFIG))?;
        let module = open_folder(&folder.join(name))?;
        for shard in &module.shards {
            check_is_inside(folder, shard.file.path())?;
            self.files.push(shard.file.path().into());
        }
        // The default activation is tanh.
        let activation = config["activation_function"].as_str().unwrap_or_default();
        let is_linear = activation.ends_with(".Identity") && config["use_residual"] != true;
        match &module.tensors[..] {
            [weight] if is_linear && weight.name == "linear.weight" => {
                self.dense.push(weight.clone());
                Ok(None)
            }
            _ => Ok(Some("llama.cpp applies only a matrix, with no bias, activation or residual")),
        }
    }

    fn read_logit_score(&mut self, folder: &Path, name: &str) -> Result<Obstacle> {
        let file = Path::new(name).join(CONFIG);
        let config = self.read_json(folder, &file)?;
        let id = |key: &str| config[key].as_u64().map(|id| id as usize);
        let yes = id("true_token_id")
            .ok_or_else(|| Error::input(&folder.join(&file), "it has no true_token_id"))?;
        self.answers = Some(Answers { yes, no: id("false_token_id") });
        Ok(None)
    }
}

/// Why llama.cpp cannot apply a module, or None if it can.
type Obstacle = Option<&'static str>;
