//! A model as transformers reads it from a checkpoint.

use std::collections::{BTreeSet, HashMap};

use super::rearrange::rearrange;
use super::{Tensors, assemble, misfit, missing, rope, stray};
use crate::container::checkpoint::setting::setting_of;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::container::{Fault, Problem};
use crate::model::config::Config;
use crate::model::names::bare_name;
use crate::model::{
    Family, Heads, Hyperparameters, LayerName, Module, Norm, Part, Role, Transformer, bias_of,
    has_part,
};
use crate::tensor::Matrix;

/// The ends of the names of constants that transformers has saved, and that nothing reads.
const BUFFERS: [&str; 6] = [
    ".inv_freq",
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
    ".position_ids",
    ".token_type_ids",
];

/// BERT's heads for its pretraining.
const PRETRAINING_HEADS: &str = "^pooler. ^cls.";

/// The parts of a checkpoint that a text model does without, by the starts of their names.
const OTHER_PARTS: [(&str, &str); 3] = [
    (
        "the vision encoder",
        "^visual. ^vision_ ^embed_vision. ^multi_modal_projector. ^image_newline",
    ),
    ("the audio encoder", "^audio_ ^embed_audio."),
    (NEXT_TOKEN_LAYERS, "^mtp."),
];
const NEXT_TOKEN_LAYERS: &str = "the layers for multi-token prediction";

/// llama.cpp's own limit.
const MOST_EXPERTS: usize = 512;

impl Family {
    pub fn of_checkpoint(model: &Checkpoint) -> Result<&'static Self, Problem> {
        Config::of(model).map(|config| config.family)
    }
}

impl Transformer {
    pub fn from_checkpoint(model: &Checkpoint) -> Result<Self, Fault> {
        let config = Config::of(model)?;
        config.check_built_in()?;
        let mut tensors = Named::new(model, &config)?;
        let mut hyperparameters = tensors.hyperparameters(&config)?;
        rope::configure(&config, &mut hyperparameters)?;
        if !tensors.left_out.is_empty() {
            let parts = Vec::from_iter(tensors.left_out.iter().copied()).join(" and ");
            hyperparameters
                .caveats
                .push(format!("only the text model is converted, without {parts}"));
        }
        let mut model = assemble(&model.path, config.family, hyperparameters, &mut tensors)?;
        let has_logits = config.family.is_decoder();
        model.hyperparameters.lacks_output = has_logits
            && model.outer.get(Role::Output).is_none()
            && !config.is_on("tie_word_embeddings")?;
        let repeats_embedding =
            |head: &Module| head.weights.has_values_of(&model.embedding().weights);
        if config.family.ties_output && model.outer.get(Role::Output).is_some_and(repeats_embedding)
        {
            model.outer.0.retain(|module| module.role != Role::Output);
        }
        let modules = model.layers.iter_mut().chain([&mut model.outer]).flat_map(|it| &mut it.0);
        for module in modules {
            settle_bias(module, &config)?;
            restate(module, config.family.norm)?;
        }
        Ok(model)
    }

    /// For finding out which module feeds which, so its activation and RoPE may be any. None unless
    /// it is a whole model that AWQ knows. Only a damaged config is an error.
    pub fn outline(model: &Checkpoint) -> Result<Option<Self>, Problem> {
        setting_of::<&str>(&model.config, "model_type")?;
        let Some(config) = Config::of(model).ok().filter(|it| it.family.is_plain) else {
            return Ok(None);
        };
        let Ok(mut tensors) = Named::new(model, &config) else { return Ok(None) };
        let hyperparameters = tensors.hyperparameters(&config)?;
        Ok(assemble(&model.path, config.family, hyperparameters, &mut tensors).ok())
    }
}

/// transformers ignores a bias that the model's class or config does not have, and llama.cpp would
/// add it or fail. AutoGPTQ saves one of zeros for every layer.
fn settle_bias(module: &mut Module, config: &Config) -> Result<(), Fault> {
    let (role, biases) = (module.role, config.family.biases);
    let key = if role.part() == Part::Dense { "mlp_bias" } else { "attention_bias" };
    let is_optional = biases.contains(&Role::Gate) && biases.contains(&role);
    if role.is_norm() || (biases.contains(&role) && (!is_optional || config.is_on(key)?)) {
        return Ok(());
    }
    let is_zero = |bias: Option<Vec<f32>>| bias.iter().flatten().all(|&it| it == 0.0);
    if module.read_bias().is_ok_and(is_zero) {
        module.bias = None;
    } else if is_optional {
        return Err(stray(&bias_of(&module.name)).within(|it| format!("{it} but no {key}")));
    }
    Ok(())
}

/// Works out the few vectors that GGUF stores in another form than a checkpoint does.
fn restate(module: &mut Module, norm: Norm) -> Result<(), Fault> {
    let restated: fn(f32) -> f32 = match module.role {
        Role::Decay => |log| -log.exp(),
        Role::DeltaNorm => return Ok(()),
        role if role.is_norm() && norm == Norm::RmsFromZero => |gain| gain + 1.0,
        _ => return Ok(()),
    };
    let not_finite =
        |_| Fault::naming(&module.name, format!("NaN or infinity in '{}'", module.name));
    let values = module.read_rows(0..1).map_err(not_finite)?;
    module.weights = module.weights.with_values(&Vec::from_iter(values.into_iter().map(restated)));
    Ok(())
}

/// The tensors of the text model by their bare names.
struct Named<'a> {
    family: &'static Family,
    /// Each with whether it has been used.
    tensors: HashMap<&'a str, (&'a Tensor, bool)>,
    /// What the model's embedding has before its bare name.
    prefix: &'a str,
    /// The columns of the embedding.
    width: usize,
    left_out: BTreeSet<&'static str>,
}

impl<'a> Named<'a> {
    fn new(model: &'a Checkpoint, config: &Config) -> Result<Self, Fault> {
        let (family, mut tensors, mut left_out) = (config.family, HashMap::new(), BTreeSet::new());
        // DeepSeek V3 and GLM count their layers for multi-token prediction on from the last.
        let layers = config.get::<usize>("num_hidden_layers").ok().flatten().unwrap_or(0);
        let more = config.get("num_nextn_predict_layers")?.unwrap_or(0);
        let predicting = layers..layers.saturating_add(more);
        let drops_head = !family.has(Role::Output) && config.is_on("tie_word_embeddings")?;
        for tensor in &model.tensors {
            let name = bare_name(&tensor.name);
            let is_past_end = LayerName::of(name).is_some_and(|it| predicting.contains(&it.index));
            let part = OTHER_PARTS.iter().find(|it| has_part(name, it.1)).map(|it| it.0);
            if let Some(part) = part.or(is_past_end.then_some(NEXT_TOKEN_LAYERS)) {
                left_out.insert(part);
                continue;
            }
            let is_unused = BUFFERS.iter().any(|end| name.ends_with(end))
                || has_part(name, PRETRAINING_HEADS)
                || (drops_head && name == "lm_head.weight");
            if !is_unused && tensors.insert(name, (tensor, false)).is_some() {
                return Err(stray(&tensor.name));
            }
        }
        let name = family.names_of(Role::Embedding, None).next().unwrap_or_default() + ".weight";
        let (embedding, _) = *tensors.get(&*name).ok_or_else(|| missing(&name))?;
        let prefix = &embedding.name[..embedding.name.len() - name.len()];
        let width = embedding.shape.last().copied().unwrap_or(0);
        Ok(Self { family, tensors, prefix, width, left_out })
    }

    /// All but RoPE.
    fn hyperparameters(&self, config: &Config) -> Result<Hyperparameters, Problem> {
        let queries = config.need("num_attention_heads")?;
        // The older families, which have LayerNorm, ignore these two.
        let if_newer =
            |key| config.get(key).map(|it| it.filter(|_| self.family.norm != Norm::Layer));
        let keys = if_newer("num_key_value_heads")?.unwrap_or(queries);
        let width = config.get("hidden_size")?.unwrap_or(self.width);
        let len = if_newer("head_dim")?.or(width.checked_div(queries)).unwrap_or(0);
        let epsilon = config.need(match self.family.norm {
            Norm::Rms | Norm::RmsFromZero => "rms_norm_eps",
            Norm::Layer => "layer_norm_epsilon",
        })?;
        let (layers, heads) = (config.need("num_hidden_layers")?, Heads::new(queries, keys, len)?);
        let context = config.get("max_position_embeddings")?.unwrap_or(0);
        let mut hyperparameters = Hyperparameters::dense(layers, heads, context, epsilon)?;
        (self.family.configure)(config, &mut hyperparameters).map(|()| hyperparameters)
    }

    /// The tensor with the first of these endings that the module has.
    fn take(
        &mut self,
        module: &str,
        endings: &[&str],
    ) -> Result<Option<(&'a Tensor, Matrix)>, Fault> {
        let mut names = endings.iter().map(|ending| format!("{module}{ending}"));
        let found = names.find_map(|name| {
            let (tensor, is_used) = self.tensors.get_mut(&*name)?;
            *is_used = true;
            Some(*tensor)
        });
        let Some(tensor @ Tensor { name, dtype, .. }) = found else { return Ok(None) };
        let not_floats = || Fault::naming(name, format!("the {dtype} tensor '{name}'"));
        match tensor.matrix().ok_or_else(not_floats)? {
            matrix if matrix.weights() == 0 => Err(misfit(name, &matrix)),
            matrix => Ok(Some((tensor, matrix))),
        }
    }

    /// Stacks the experts that are modules of their own, in the order of their numbers.
    fn take_experts(
        &mut self,
        pattern: &str,
    ) -> Result<Option<(&'a Tensor, Matrix, usize)>, Fault> {
        let (mut first, mut members) = (None, Vec::<Matrix>::new());
        while let Some((tensor, matrix)) =
            self.take(&pattern.replace('#', &members.len().to_string()), &[".weight"])?
        {
            if members
                .first()
                .is_some_and(|it| [it.rows, it.columns] != [matrix.rows, matrix.columns])
            {
                return Err(misfit(&tensor.name, &matrix));
            }
            first.get_or_insert(tensor);
            members.push(matrix);
        }
        let count = members.len();
        Ok(first.map(|tensor| (tensor, Matrix::stacked(members), count)))
    }
}

impl Tensors for Named<'_> {
    fn module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        model: &Hyperparameters,
    ) -> Result<Option<Module>, Fault> {
        for name in self.family.names_of(role, layer) {
            let is_fused = !name.contains('#');
            let found = match is_fused {
                true => self.take(&name, &[".weight", ".gamma", ""])?.map(|(tensor, matrix)| {
                    (tensor, matrix, (tensor.shape.len() == 3).then(|| tensor.shape[0]))
                }),
                false => self
                    .take_experts(&name)?
                    .map(|(tensor, matrix, count)| (tensor, matrix, Some(count))),
            };
            let Some((tensor, weights, stacked)) = found else { continue };
            if role != Role::Convolution && stacked > Some(MOST_EXPERTS) {
                return Err(format!("more than {MOST_EXPERTS} experts").into());
            }
            let bias = self.take(&name, &[".bias", ".beta", "_bias"])?.map(|(_, matrix)| matrix);
            let mut module =
                Module { role, layer, name: tensor.name.clone(), weights, stacked, bias };
            return rearrange(&mut module, self.family.layout, is_fused, model)
                .map(|()| Some(module));
        }
        Ok(None)
    }

    fn name_of(&self, role: Role, layer: Option<usize>) -> String {
        let name = self.family.names_of(role, layer).next().unwrap_or("lm_head".into());
        let prefix = if role == Role::Output { "" } else { self.prefix };
        format!("{prefix}{}.weight", name.replace('#', "0"))
    }

    fn left_over(&self) -> Option<&str> {
        self.tensors.values().filter(|(_, is_used)| !is_used).map(|(it, _)| it.name.as_str()).min()
    }
}
