//! A LoRA adapter (Hu et al., 2021) as PEFT saves it. Merged, a weight is W + α/r · B A.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use regress::Regex;

use crate::container::checkpoint::setting::{Object, setting_of};
use crate::container::checkpoint::{Checkpoint, Tensor, json, safetensors};
use crate::container::{Fault, Problem, explain_non_model};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::names::bare_name;
use crate::tensor::Matrix;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// Settings under which PEFT computes something else, or trains against other weights than the
/// model's own.
const VARIANTS: [&str; 6] = [
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
];

pub struct Adapter {
    pub config_path: PathBuf,
    pub weights: Arc<Source>,
    tensors: Vec<Tensor>,
    alpha: f64,
    /// Modules that have an α of their own.
    alpha_patterns: Vec<(Regex, f64)>,
    /// Rank-stabilized LoRA divides α by √r instead.
    is_stabilized: bool,
    /// The base weights are `[inputs, outputs]`.
    is_transposed: bool,
}

impl Adapter {
    pub fn open(folder: &Path) -> Result<Self> {
        let (config_path, weights_path) = (folder.join(CONFIG), folder.join(WEIGHTS));
        if let Some(name) = [CONFIG, WEIGHTS].iter().find(|name| !folder.join(name).exists()) {
            return Err(Error::input(
                folder,
                format!("it is not a folder with a PEFT adapter: it has no {name}"),
            ));
        }
        let weights = Arc::new(Source::open(&weights_path)?);
        if !safetensors::looks_like_safetensors(&weights) {
            let problem = explain_non_model(&weights).unwrap_or("it is not a safetensors file");
            return Err(Error::input(&weights_path, problem));
        }
        let (_, tensors) =
            safetensors::read(&weights, 0).map_err(|it| it.in_file(&weights_path))?;
        let config = json::read(&config_path)?;
        let read = || -> Result<Self, Problem> {
            check_is_plain(&config)?;
            let patterns = setting_of::<&Object>(&config, "alpha_pattern")?.into_iter().flatten();
            let pattern = |(key, alpha): (&String, _)| {
                let regex = Regex::new(&format!(r"^(.*\.)?({key})$")).ok();
                regex
                    .zip(json::number(alpha))
                    .ok_or_else(|| format!("a damaged alpha_pattern for '{key}'"))
            };
            Ok(Self {
                alpha: setting_of(&config, "lora_alpha")?.unwrap_or(8.0),
                alpha_patterns: patterns.map(pattern).collect::<Result<_, _>>()?,
                is_stabilized: setting_of(&config, "use_rslora")? == Some(true),
                is_transposed: setting_of(&config, "fan_in_fan_out")? == Some(true),
                config_path: config_path.clone(),
                weights,
                tensors,
            })
        };
        read().map_err(|it| {
            Error::input(&config_path, format!("requant cannot merge an adapter with {it}"))
        })
    }

    /// Whether an adapter has been taken for a model.
    pub fn is_in(model: &Checkpoint) -> bool {
        model.shards[0].file.path().ends_with(WEIGHTS)
    }

    pub fn merge_into(&self, model: &Checkpoint) -> Result<Checkpoint> {
        let merged =
            self.merged_tensors(model).map_err(|fault| fault.in_file(self.weights.path()))?;
        Ok(model.with_tensors(merged))
    }

    fn merged_tensors(&self, model: &Checkpoint) -> Result<Vec<Tensor>, Fault> {
        let mut tensors = model.tensors.clone();
        let places: HashMap<_, _> =
            model.tensors.iter().map(|it| bare_name(&it.name)).zip(0..).collect();
        let own: HashMap<_, _> = self.tensors.iter().map(|it| (it.name.as_str(), it)).collect();
        let foreign = |it: &Tensor, why: &str| {
            Fault::naming(
                &it.name,
                format!("it was made for another model: tensor '{}' {why}", it.name),
            )
        };
        let place_of = |it: &Tensor, name: &str| {
            places
                .get(bare_name(name))
                .copied()
                .ok_or_else(|| foreign(it, "belongs to no weight of this one"))
        };
        if self.tensors.is_empty() {
            return Err("it holds no tensors".into());
        }

        // Modules that were trained whole take the place of the model's.
        for tensor in self.tensors.iter().filter(|it| !it.name.contains(".lora_")) {
            let base: &mut Tensor =
                &mut tensors[place_of(tensor, &tensor.name.replace(".base_layer.", "."))?];
            let values = tensor.matrix().filter(|_| tensor.shape == base.shape).zip(base.matrix());
            let (values, old) =
                values.ok_or_else(|| foreign(tensor, "has another shape than its own"))?;
            base.view = Some(values.cast(old.float_format()).into());
        }
        for tensor in self.tensors.iter().filter(|it| it.name.contains(".lora_")) {
            let (module, part) = tensor.name.rsplit_once(".lora_").unwrap_or_default();
            let partner = match part {
                "A.weight" | "embedding_A" => part.replace('A', "B"),
                "B.weight" | "embedding_B" => part.replace('B', "A"),
                _ => {
                    return Err(Fault::of_tensor(
                        &tensor.name,
                        "is no part of a plain LoRA adapter",
                    ));
                }
            };
            let unpaired =
                || Fault::of_tensor(&tensor.name, format!("has no lora_{partner} beside it"));
            let partner = own.get(&*format!("{module}.lora_{partner}")).ok_or_else(unpaired)?;
            if part.contains('A') {
                let base: &mut Tensor =
                    &mut tensors[place_of(tensor, &format!("{module}.weight"))?];
                let is_transposed = self.is_transposed || part == "embedding_A";
                let sum = self.add(module, base, [partner, tensor], is_transposed);
                base.view =
                    Some(sum.ok_or_else(|| foreign(tensor, "does not fit its weight"))?.into());
            }
        }
        Ok(tensors)
    }

    fn add(
        &self,
        module: &str,
        base: &Tensor,
        [b, a]: [&Tensor; 2],
        is_transposed: bool,
    ) -> Option<Matrix> {
        let matrix_of = |it: &Tensor| {
            it.matrix().filter(|matrix| {
                it.shape.len() == 2 && matrix.format.is_float() && matrix.weights() > 0
            })
        };
        let (base, b, a) = (matrix_of(base)?, matrix_of(b)?, matrix_of(a)?);
        let (left, right) = if is_transposed { (a.transposed(), b.transposed()) } else { (b, a) };
        let module = module.strip_prefix("base_model.model.").unwrap_or(module);
        let own_alpha = self.alpha_patterns.iter().find(|it| it.0.find(module).is_some());
        let (alpha, rank) = (own_alpha.map_or(self.alpha, |it| it.1), left.columns as f64);
        let scale = alpha / if self.is_stabilized { rank.sqrt() } else { rank };
        let fits =
            [left.rows, left.columns, right.columns] == [base.rows, right.rows, base.columns];
        fits.then(|| base.plus_product(left, right, scale as f32))
    }
}

fn check_is_plain(config: &Object) -> Result<(), Problem> {
    let is_set = |key: &&str| {
        config.get(*key).is_some_and(|it| {
            !it.is_null() && *it != false && it.as_array().is_none_or(|it| !it.is_empty())
        })
    };
    // These start from a part of the weight, which they take out of the model.
    let changes_base =
        |it: &&str| ["pissa", "olora", "corda", "loftq"].iter().any(|name| it.starts_with(name));
    let start = config.get("init_lora_weights").and_then(json::text).filter(changes_base);
    match (
        setting_of(config, "peft_type")?.unwrap_or("LORA"),
        VARIANTS.into_iter().find(is_set),
        start,
    ) {
        ("LORA", None, None) => Ok(()),
        ("LORA", Some(key), _) => Err(key.into()),
        ("LORA", _, Some(start)) => Err(format!("init_lora_weights '{start}'")),
        (other, ..) => Err(format!("the peft_type '{other}'")),
    }
}
