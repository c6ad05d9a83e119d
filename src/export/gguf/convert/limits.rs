//! Refuses what transformers can run, but llama.cpp's code for the architecture cannot.

use crate::container::Fault;
use crate::error::terms::POOLING;
use crate::model::import::{Readout, missing};
use crate::model::{Biases, LmHead, Module, Role, Transformer, bias_of};

pub fn check_loads(model: &Transformer, readout: &Readout) -> Result<(), Fault> {
    if let Some(obstacle) = model.hyperparameters.conversion_obstacles.first() {
        return Err(obstacle.clone().into());
    }
    check_biases(model)?;
    check_head(model, readout)?;
    check_hybrid(model)?;
    check_sizes(model)
}

pub fn check_biases(model: &Transformer) -> Result<(), Fault> {
    let family = model.family;
    let are_required = matches!(family.biases, Biases::Required(_));
    for module in model.modules().filter(|module| !module.role.is_norm()) {
        let name = bias_of(&module.name);
        let is_added = family.biases.include(module.role);
        if module.bias.is_some() && !is_added {
            return Err(has_no_place(model, &name));
        }
        if module.bias.is_none() && is_added && are_required {
            return Err(missing(&name));
        }
    }
    Ok(())
}

fn has_no_place(model: &Transformer, tensor: &str) -> Fault {
    let family = model.family.name;
    Fault::naming(tensor, format!("llama.cpp's {family} has no place for the tensor '{tensor}'"))
}

fn check_head(model: &Transformer, readout: &Readout) -> Result<(), Fault> {
    if let Some(head) = model.outer.get(Role::Output)
        && model.family.lm_head == LmHead::Tied
    {
        let problem = format!(
            "it has a head of its own ('{}'), and llama.cpp's {} always takes the embedding",
            head.name, model.family.name
        );
        return Err(Fault::naming(&head.name, problem));
    }
    if model.hyperparameters.lacks_output && readout.needs_lm_head() {
        const NAME: &str = "lm_head.weight";
        let problem = format!(
            "it has no tensor '{NAME}', and its embedding is not tied to one; for an embedding model, pass {POOLING} last or mean"
        );
        return Err(Fault::naming(NAME, problem));
    }
    Ok(())
}

/// The limits of LFM2's and Mamba-2's layers.
fn check_hybrid(model: &Transformer) -> Result<(), Fault> {
    let family = model.family;
    if !family.layer_pattern.is_told_by_kv_heads() {
        return Ok(());
    }
    let convolution = model.modules().find(|module| module.role.is_convolution());
    let (Some(convolution), Some(_)) = (convolution, model.find(Role::Query)) else {
        let problem =
            format!("llama.cpp's {} needs both attention and recurrent layers", family.name);
        return Err(problem.into());
    };
    if convolution.weights.columns < 2 {
        let clause = "has a kernel of one token, and llama.cpp needs two or more";
        return Err(Fault::of_tensor(&convolution.name, clause));
    }

    let lacks_bias =
        |module: &&Module| module.role == Role::MambaConvolution && module.bias.is_none();
    if let Some(convolution) = model.modules().find(lacks_bias) {
        return Err(Fault::of_tensor(&convolution.name, "has no bias, and llama.cpp needs one"));
    }
    if let Some(heads) = model.hyperparameters.mamba_heads
        && !heads.inner_width().is_multiple_of(heads.state_len)
    {
        let problem = format!(
            "llama.cpp needs Mamba-2's inner size ({}) to be a multiple of its state size ({})",
            heads.inner_width(),
            heads.state_len
        );
        return Err(problem.into());
    }
    Ok(())
}

fn check_sizes(model: &Transformer) -> Result<(), Fault> {
    let family = model.family;
    let hyperparameters = &model.hyperparameters;
    if hyperparameters.context == 0 && !family.has(Role::Positions) {
        return Err("its config.json has no max_position_embeddings".into());
    }

    let downs = model.modules().filter(|module| module.role == Role::Down);
    let mut ffn_widths: Vec<_> = downs.map(|down| down.weights.columns).collect();
    ffn_widths.dedup();
    if ffn_widths.len() > 1 && !family.allows_ffn_width_by_layer {
        let problem = format!("llama.cpp's {} cannot have FFNs of several widths", family.name);
        return Err(problem.into());
    }

    if let Some(router) = model.find(Role::Router) {
        let experts = router.weights.rows;
        let used = hyperparameters.experts_used;
        if !(1..=experts).contains(&used) {
            return Err(format!("it routes each token to {used} of {experts} experts").into());
        }
    }

    if !family.allows_any_head_dim && hyperparameters.heads().query_width() != model.width() {
        let problem = format!(
            "llama.cpp's {} needs a head_dim of hidden_size / num_attention_heads",
            family.name
        );
        return Err(problem.into());
    }
    Ok(())
}
