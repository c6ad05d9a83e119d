//! A model as transformers reads it from a checkpoint.

use serde_json::json;

use super::assemble::assemble;
use super::checkpoint_tensors::CheckpointTensors;
use super::faults::not_finite;
use super::readout::Readout;
use super::rope::read_rope;
use crate::container::checkpoint::Checkpoint;
use crate::container::{Fault, Problem};
use crate::model::config::Config;
use crate::model::families;
use crate::model::family::{Biases, Family, LmHead};
use crate::model::hyperparameters::{Arrangement, Heads, Hyperparameters};
use crate::model::module::Module;
use crate::model::names::bias_of;
use crate::model::pooling::Pooling;
use crate::model::role::{Part, Role};
use crate::model::structure::{AttentionKind, AttentionMask};
use crate::model::transformer::Transformer;

/// The settings that change who reads a norm, or which rows of a fused weight are V.
const REWIRING_KEYS: [&str; 2] = ["apply_residual_connection_post_layernorm", "multi_query"];

pub fn from_checkpoint(
    checkpoint: &Checkpoint,
    readout: &Readout,
    arrangement: Arrangement,
) -> Result<Transformer, Fault> {
    let family = families::of_checkpoint(checkpoint)?;
    let config = family.config(checkpoint);
    config.check_built_in((family.built_in)())?;

    let checkpoint = readout.with_own_tensors(checkpoint, family);
    let mut tensors = CheckpointTensors::new(&checkpoint, family, &config)?;
    let mut hyperparameters =
        read_hyperparameters(family, &config, tensors.width, readout.pooling)?;
    read_mask(family, &config, &mut hyperparameters)?;
    hyperparameters.arrangement = arrangement;
    read_rope(family, &config, &mut hyperparameters)?;
    hyperparameters.caveats.extend(tensors.caveat());
    let mut model = assemble(&checkpoint.path, family, hyperparameters, &mut tensors)?;

    settle_head(&mut model, &config)?;
    cut_positions(&mut model)?;
    for module in model.modules_mut() {
        settle_bias(module, family, &config)?;
        restate(module, family)?;
    }
    readout.complete(&mut model, &config)?;
    Ok(model)
}

/// Why [`outline_of_checkpoint`] failed.
pub enum NoOutline {
    /// The family is known, and its config.json is damaged.
    BadConfig(Problem),
    /// The family is unknown, or the model is not built like the rest of it.
    Unfamiliar(Fault),
}

/// Finds a checkpoint's modules and which of them feeds which, as folding scales needs. That does
/// not depend on the activation function, RoPE or biases, so any of those will do, and the result
/// must not be run.
pub fn outline_of_checkpoint(checkpoint: &Checkpoint) -> Result<Transformer, NoOutline> {
    let unfamiliar = |problem: Problem| NoOutline::Unfamiliar(problem.into());
    let family = families::of_checkpoint(checkpoint).map_err(unfamiliar)?;
    let config = family.config(checkpoint);
    let built_in = (family.built_in)();
    for key in REWIRING_KEYS {
        if let Some(usual) = built_in.get(key) {
            config.check_built_in(json!({ key: usual })).map_err(unfamiliar)?;
        }
    }
    let checkpoint = Readout::without_heads().with_own_tensors(checkpoint, family);
    let mut tensors =
        CheckpointTensors::new(&checkpoint, family, &config).map_err(NoOutline::Unfamiliar)?;
    let mut hyperparameters = read_hyperparameters(family, &config, tensors.width, Pooling::None)
        .map_err(NoOutline::BadConfig)?;
    hyperparameters.arrangement = Arrangement::Checkpoint;
    assemble(&checkpoint.path, family, hyperparameters, &mut tensors).map_err(NoOutline::Unfamiliar)
}

/// Reads all hyperparameters except RoPE's. `embedding_width` is used if the config has no
/// `hidden_size`.
fn read_hyperparameters(
    family: &Family,
    config: &Config,
    embedding_width: usize,
    pooling: Pooling,
) -> Result<Hyperparameters, Problem> {
    let queries: usize = config.need("num_attention_heads")?;
    let width = config.get("hidden_size")?.unwrap_or(embedding_width);
    let usual_len = width.checked_div(queries).unwrap_or(0);
    let heads = match family.attention {
        AttentionKind::MultiHead => Heads::new(queries, queries, usual_len)?,
        AttentionKind::MultiQuery => Heads::new(queries, 1, usual_len)?,
        _ => {
            let keys = config.get("num_key_value_heads")?.unwrap_or(queries);
            Heads::new(queries, keys, config.get("head_dim")?.unwrap_or(usual_len))?
        }
    };
    let layers = (family.count_layers)(config)?;
    let context = config.get("max_position_embeddings")?.unwrap_or(0);
    let epsilon = config.need(family.epsilon_key)?;
    let mut model = Hyperparameters::new(layers, heads, context, epsilon, family.routing)?;
    model.pooling = pooling;
    (family.configure)(config, &mut model)?;
    Ok(model)
}

/// With `"is_causal": false`, transformers lets any decoder attend both ways. Text Embeddings
/// Inference does so with `use_bidirectional_attention`.
fn read_mask(family: &Family, config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    if !family.is_decoder() {
        config.check_built_in(json!({ "is_causal": false }))?;
    }
    let is_bidirectional = config.get("is_causal")? == Some(false)
        || config.is_on("use_bidirectional_attention") == Ok(true);
    model.mask = if is_bidirectional { AttentionMask::Bidirectional } else { family.mask };
    // Such a class is the model's own code. LFM2's encoders differ from its decoders in nothing else.
    let classes: Vec<&str> = config.get("architectures")?.unwrap_or_default();
    if let Some(class) = classes.iter().find(|class| class.contains("Bidirectional"))
        && model.mask == AttentionMask::Causal
    {
        return Err(format!("its class '{class}' is bidirectional, and its config is causal"));
    }
    model.check_mask(family.mask)
}

/// Makes row 0 of the position table that of the first token, as llama.cpp expects.
fn cut_positions(model: &mut Transformer) -> Result<(), Fault> {
    let unused = model.hyperparameters.unused_positions;
    for table in model.outer.iter_mut().filter(|module| module.role == Role::Positions) {
        if unused >= table.weights.rows {
            return Err(Fault::of_tensor(&table.name, "has no row after that of pad_token_id"));
        }
        table.weights = table.weights.slice(unused..table.weights.rows);
        model.hyperparameters.context = table.weights.rows;
    }
    Ok(())
}

/// Notes if the LM head is missing. Removes a head that merely repeats the embedding, in a family
/// where llama.cpp always uses the embedding, or if a PyTorch file has the two in one storage.
fn settle_head(model: &mut Transformer, config: &Config) -> Result<(), Problem> {
    match model.outer.get(Role::Output) {
        None => {
            model.hyperparameters.lacks_output =
                model.family.is_decoder() && !config.is_on("tie_word_embeddings")?;
        }
        Some(head) => {
            let embedding = &model.embedding().weights;
            let is_shared = head.weights == *embedding && head.bias.is_none();
            let is_tied = model.family.lm_head == LmHead::Tied
                || (is_shared && config.is_on("tie_word_embeddings")?);
            if is_tied && head.weights.has_values_of(embedding) {
                model.outer.remove(Role::Output);
            }
        }
    }
    Ok(())
}

/// transformers ignores a bias that the model's class or config does not have, while llama.cpp would
/// add it or fail. AutoGPTQ saves such a bias, of zeros, for every linear layer, and this drops it.
pub fn settle_bias(module: &mut Module, family: &Family, config: &Config) -> Result<(), Fault> {
    let role = module.role;
    let is_known = family.biases.include(role);
    let switch = if role.part() == Part::Dense { "mlp_bias" } else { "attention_bias" };
    let has_switch = matches!(family.biases, Biases::ByConfig(_)) && !role.is_convolution();
    let is_switched_off = is_known && has_switch && !config.is_on(switch)?;
    if role.is_norm() || (is_known && !is_switched_off) {
        return Ok(());
    }
    let is_zero = |bias: Option<Vec<f32>>| bias.iter().flatten().all(|&value| value == 0.0);
    if module.read_bias().is_ok_and(is_zero) {
        module.bias = None;
    } else if is_switched_off {
        let bias = bias_of(&module.name);
        let problem = format!("it has the tensor '{bias}' but no {switch} in its config.json");
        return Err(Fault::naming(&bias, problem));
    }
    Ok(())
}

/// Converts the few vectors that GGUF stores differently from a checkpoint: the decay of DeltaNet and
/// of Mamba-2, and norms that store their gain minus one.
pub fn restate(module: &mut Module, family: &Family) -> Result<(), Fault> {
    let formula: fn(f32) -> f32 = match module.role {
        Role::Decay | Role::MambaDecay => |a_log| -a_log.exp(),
        role if family.stores_gain_minus_one(role) => |stored| stored + 1.0,
        _ => return Ok(()),
    };
    let stored = module.weights.read_all(&module.name).map_err(|_| not_finite(&module.name))?;
    module.weights = module.weights.with_values(&Vec::from_iter(stored.into_iter().map(formula)));
    Ok(())
}
