//! Hyperparameters from the keys of a GGUF file. As in llama.cpp, a key counts only in the
//! architectures that read it, and one that is absent has llama.cpp's default.

use std::collections::HashMap;

use crate::container::Problem;
use crate::container::gguf::GgufTensor;
use crate::model::family::Family;
use crate::model::gguf_keys::{GgufKeys, Key, SwaPattern};
use crate::model::hyperparameters::{
    DeltaHeads, ExpertGroups, Heads, Hyperparameters, Latent, MambaHeads, Mixer, Rope, RopeScaling,
    Scales, Temperature, Yarn, checked_size,
};
use crate::model::pooling::Pooling;
use crate::model::role::Role;
use crate::model::structure::{
    AttentionKind, AttentionMask, EmbeddingScale, ForwardScaling, LayerPattern, LogitScale, Pairs,
    Positions, Routing, ScoreScale, Softcap,
};

/// The tensors that have not been used yet, by name.
pub type GgufTensors<'a> = HashMap<String, &'a GgufTensor>;

/// Reads the hyperparameters, and removes from `tensors` those that hold RoPE's frequency divisors.
pub fn read_hyperparameters(
    keys: &GgufKeys,
    family: &Family,
    tensors: &mut GgufTensors,
) -> Result<Hyperparameters, Problem> {
    check_is_supported(keys, family)?;
    let mtp_layers = keys.nextn_predict_layers.value.unwrap_or(0);
    let layers = keys.block_count.need()?.saturating_sub(mtp_layers);
    let context = keys.context_length.value.unwrap_or(0);
    let epsilon = keys.epsilon(family.norm).need()?;
    let heads = heads(keys, 0, Mixer::None)?;
    let mut model = Hyperparameters::new(layers, heads, context, epsilon, family.routing)?;

    model.mask =
        if keys.causal.value == Some(false) { AttentionMask::Bidirectional } else { family.mask };
    model.pooling = pooling(keys, tensors)?;
    model.scales = scales(keys, family.scaling);
    if family.scaling.has_temperature {
        let beta = keys.temperature_scale.value.unwrap_or(0.0);
        let original_context = keys.rope_original_context_length.value.unwrap_or(context);
        model.scales.temperature = Temperature::new(beta, original_context)?;
    }
    model.use_parallel_residual = keys.use_parallel_residual.value == Some(true);
    model.swa_window = keys.sliding_window.value.filter(|&tokens| tokens > 0);
    model.per_layer_width = keys.embedding_length_per_layer_input.value.unwrap_or(0);
    read_layers(keys, family, tensors, &mut model)?;
    read_router(keys, family.routing, &mut model);
    if family.layer_pattern == LayerPattern::DeltaNet {
        model.delta_heads = Some(DeltaHeads::new(
            keys.delta_key_heads.need()?,
            keys.delta_value_heads.need()?,
            keys.delta_head_len.need()?,
        )?);
    }
    if family.layer_pattern.has_mamba() {
        model.mamba_heads = Some(MambaHeads::new(
            keys.ssm_inner_size.need()?,
            keys.ssm_head_count.need()?,
            keys.ssm_group_count.need()?,
            keys.ssm_state_size.need()?,
        )?);
    }
    if family.attention == AttentionKind::Latent {
        read_mla(keys, &mut model)?;
    }
    model.is_rope_off = family.has_rope_switch && keys.rope_scaling_finetuned.value == Some(false);
    if let Some(pairs) = rope_pairs(keys, family)
        && !model.is_rope_off
    {
        let rope = rope(keys, family, &model, pairs, tensors)?;
        if let LayerPattern::SlidingUnscaled { .. } = family.layer_pattern {
            model.sliding_rope = Some(rope.without_scaling());
        }
        model.rope = Some(rope);
        if family.layer_pattern.has_sliding_rope() {
            let heads = model.sliding_heads();
            let base = keys.rope_freq_base_swa.value.unwrap_or(Rope::USUAL_BASE);
            let len = keys.rope_dimension_count_swa.value.unwrap_or(heads.len);
            model.sliding_rope = Some(Rope::new(base, len, heads, pairs)?);
        }
    }
    check_layers(&model)?;
    model.check_mask(family.mask)?;
    Ok(model)
}

/// Refuses a key that would make llama.cpp compute something that requant's description of the
/// family lacks.
fn check_is_supported(keys: &GgufKeys, family: &Family) -> Result<(), Problem> {
    let unsupported = |key: &str| Err(format!("requant has no {} with {key}", family.name));
    if keys.causal.value == Some(true) && !family.is_decoder() {
        unsupported(&keys.causal.name)
    } else if family.positions != Positions::Alibi && keys.max_alibi_bias.value > Some(0.0) {
        unsupported(&keys.max_alibi_bias.name)
    } else if family.routing == Routing::None && keys.expert_count.value > Some(0) {
        unsupported(&keys.expert_count.name)
    } else if family.layer_pattern == LayerPattern::ShortConv && keys.sliding_window.value > Some(0)
    {
        unsupported(&keys.sliding_window.name)
    } else {
        Ok(())
    }
}

/// llama.cpp's converter gives BERT rerankers no pooling type, and leaves that to the caller.
fn pooling(keys: &GgufKeys, tensors: &GgufTensors) -> Result<Pooling, Problem> {
    let has = |role: Role| tensors.contains_key(&role.gguf_name(None));
    let has_classifier = has(Role::ClassifierDense) || has(Role::ClassifierOutput);
    match keys.pooling_type.value {
        Some(Pooling::Rank) if !has_classifier => {
            Err(format!("its {} is rank, and it has no classifier", keys.pooling_type.name))
        }
        Some(stated) => Ok(stated),
        None if has_classifier => Ok(Pooling::Rank),
        None => Ok(Pooling::None),
    }
}

/// Reads a scale or a soft cap, where 0 stands for none.
fn positive(key: &Key<f64>) -> Option<f32> {
    key.value.map(|value| value as f32).filter(|&value| value > 0.0)
}

fn scales(keys: &GgufKeys, scaling: ForwardScaling) -> Scales {
    let read_if = |is_read: bool, key| if is_read { positive(key) } else { None };
    let caps_scores = scaling.softcap == Softcap::ScoresAndLogits;
    Scales {
        scores: read_if(scaling.scores == ScoreScale::Stated, &keys.attention_scale),
        score_correction: None,
        temperature: None,
        embedding: read_if(scaling.embedding == EmbeddingScale::Stated, &keys.embedding_scale),
        residual: read_if(scaling.has_residual_scale, &keys.residual_scale),
        logits: read_if(scaling.logits != LogitScale::One, &keys.logit_scale),
        score_softcap: read_if(caps_scores, &keys.attn_logit_softcapping),
        logit_softcap: read_if(scaling.softcap != Softcap::None, &keys.final_logit_softcapping),
    }
}

fn read_layers(
    keys: &GgufKeys,
    family: &Family,
    tensors: &GgufTensors,
    model: &mut Hyperparameters,
) -> Result<(), Problem> {
    let sharing_layers = keys.shared_kv_layers.value.unwrap_or(0);
    let first_sharing = model.layers.len().saturating_sub(sharing_layers);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let has = |role: Role| tensors.contains_key(&role.gguf_name(Some(index)));
        layer.mixer = match family.layer_pattern {
            LayerPattern::DeltaNet if has(Role::Convolution) => Mixer::DeltaNet,
            LayerPattern::ShortConv if has(Role::ShortConvInput) => Mixer::ShortConv,
            pattern if pattern.has_mamba() && has(Role::MambaInput) => Mixer::Mamba2,
            LayerPattern::Mamba2OrFfn if !has(Role::Query) => Mixer::None,
            LayerPattern::Sliding { period, .. }
            | LayerPattern::SlidingUnscaled { period }
            | LayerPattern::SlidingByList { period } => sliding_or_full(keys, index, period)?,
            LayerPattern::SlidingAfterFull { period } => sliding_after_full(keys, index, period)?,
            _ => Mixer::Full,
        };
        layer.heads = heads(keys, index, layer.mixer)?;
        if let LayerPattern::Nope { period } = family.layer_pattern {
            layer.skips_rope = (index + 1).is_multiple_of(period);
        }

        let has_only_experts = !family.has(Role::Down);
        layer.has_experts = has_only_experts || (family.has(Role::Router) && has(Role::Router));
        layer.is_dense = !layer.has_experts || family.routing == Routing::BesideDense;
        if family.layer_pattern == LayerPattern::Mamba2OrFfn {
            layer.is_dense &= layer.mixer == Mixer::None;
        }
        if family.attention == AttentionKind::SharedKv {
            layer.shares_kv = index >= first_sharing;
            layer.keys_are_values = !has(Role::Value);
        }
    }
    Ok(())
}

fn sliding_or_full(keys: &GgufKeys, layer: usize, usual_period: usize) -> Result<Mixer, Problem> {
    let key = &keys.sliding_window_pattern;
    let usual = SwaPattern::Period(usual_period);
    match key.value.as_ref().unwrap_or(&usual).slides(layer) {
        Some(true) => Ok(Mixer::Sliding),
        Some(false) => Ok(Mixer::Full),
        None => Err(ends_before(&key.name, layer)),
    }
}

fn sliding_after_full(
    keys: &GgufKeys,
    layer: usize,
    usual_period: usize,
) -> Result<Mixer, Problem> {
    let period = match keys.sliding_window_pattern.value {
        Some(SwaPattern::Each(_)) => return sliding_or_full(keys, layer, usual_period),
        Some(SwaPattern::Period(period)) => period,
        None => usual_period,
    };
    let has_window = keys.sliding_window.value > Some(0);
    Ok(if has_window && !layer.is_multiple_of(period) { Mixer::Sliding } else { Mixer::Full })
}

fn heads(keys: &GgufKeys, layer: usize, mixer: Mixer) -> Result<Heads, Problem> {
    let queries = keys.head_count.need()?;
    let kv_heads = match &keys.head_count_kv.value {
        // A hybrid may state 0 for a layer without attention.
        Some(counts) if mixer.is_attention() => {
            counts.at(layer).ok_or_else(|| ends_before(&keys.head_count_kv.name, layer))?
        }
        _ => queries,
    };
    let len = keys.key_length.value.unwrap_or(keys.embedding_length.need()? / queries.max(1));
    let sliding_len = keys.key_length_swa.value.unwrap_or(len);
    Heads::new(queries, kv_heads, if mixer == Mixer::Sliding { sliding_len } else { len })
}

fn ends_before(key: &str, layer: usize) -> Problem {
    format!("its {key} has no entry for layer {layer}")
}

fn read_router(keys: &GgufKeys, routing: Routing, model: &mut Hyperparameters) {
    model.experts_used = keys.expert_used_count.value.unwrap_or(0);
    model.expert_latent_width = keys.moe_latent_size.value.filter(|&width| width > 0);
    let router = &mut model.router;
    if let Some(count @ 2..) = keys.expert_group_count.value
        && let Some(used @ 1..) = keys.expert_group_used_count.value
    {
        router.groups = Some(ExpertGroups { count, used });
    }
    if let Routing::Stated { default_gating } = routing {
        router.gating = keys.expert_gating_func.value.unwrap_or(default_gating);
        router.normalizes = keys.expert_weights_norm.value == Some(true);
        router.scale = positive(&keys.expert_weights_scale).unwrap_or(1.0);
    }
}

fn read_mla(keys: &GgufKeys, model: &mut Hyperparameters) -> Result<(), Problem> {
    let size = |key: &Key<usize>| checked_size(&key.name, key.need()?);
    model.latent = Some(Latent {
        query_rank: keys.q_lora_rank.value.unwrap_or(0),
        kv_rank: size(&keys.kv_lora_rank)?,
        rope_len: size(&keys.rope_dimension_count)?,
        value_len: size(&keys.value_length_mla)?,
    });
    let queries = model.heads().queries;
    model.set_heads(Heads::new(queries, queries, size(&keys.key_length_mla)?)?);
    Ok(())
}

fn rope_pairs(keys: &GgufKeys, family: &Family) -> Option<Pairs> {
    let Positions::Rope { in_checkpoint, in_gguf } = family.positions else { return None };
    // GLM-4's neighbours become halves only for the sake of M-RoPE. A file with no sections is that
    // of a model for text alone, which llama.cpp runs with its neighbours.
    let sections = keys.rope_dimension_sections.value.as_deref().unwrap_or_default();
    let has_mrope = matches!(*sections, [time, height, ..] if time > 0 && height > 0);
    Some(if in_checkpoint == Pairs::Neighbours && !has_mrope { in_checkpoint } else { in_gguf })
}

fn rope(
    keys: &GgufKeys,
    family: &Family,
    model: &Hyperparameters,
    pairs: Pairs,
    tensors: &mut GgufTensors,
) -> Result<Rope, Problem> {
    let heads = model.heads();
    let base = keys.rope_freq_base.value.unwrap_or(Rope::USUAL_BASE);
    let len = keys.rope_dimension_count.value.unwrap_or(heads.len);
    let rope = Rope::new(base, len, heads, pairs)?;
    Ok(Rope { scaling: rope_scaling(keys, family, model, len / 2, tensors)?, ..rope })
}

fn rope_scaling(
    keys: &GgufKeys,
    family: &Family,
    model: &Hyperparameters,
    pairs: usize,
    tensors: &mut GgufTensors,
) -> Result<RopeScaling, Problem> {
    let short = take_divisors(tensors, RopeScaling::SHORT_TENSOR, pairs)?;
    let long = take_divisors(tensors, RopeScaling::LONG_TENSOR, pairs)?;
    let per_pair = take_divisors(tensors, RopeScaling::PER_PAIR_TENSOR, pairs)?;
    let original_context = keys.rope_original_context_length.value.unwrap_or(model.context);
    let attention_factor = keys.rope_attn_factor.value.unwrap_or(1.0);
    if let Some((short, long)) = short.zip(long) {
        return Ok(RopeScaling::LongRope { short, long, original_context, attention_factor });
    }
    if attention_factor != 1.0 {
        return Err(format!("requant takes {} only with LongRoPE", keys.rope_attn_factor.name));
    }

    let name = keys.rope_scaling_type.value.as_deref().unwrap_or("linear");
    let stated_factor = keys.rope_scaling_factor.value.or(keys.rope_scale_linear.value);
    let factor = stated_factor.filter(|&factor| factor != 0.0 && name != "none").unwrap_or(1.0);
    match (name, per_pair) {
        ("yarn", None) => Ok(RopeScaling::Yarn(yarn(keys, family, factor, original_context))),
        ("linear" | "none", None) => Ok(RopeScaling::Linear(factor)),
        ("linear" | "none", Some(divisors)) => {
            Ok(RopeScaling::PerPair(divisors.iter().map(|it| it * factor as f32).collect()))
        }
        _ => Err(format!("its RoPE scaling '{name}' is not supported")),
    }
}

/// With MLA the betas count too, although build 9222 has to be told them at run time.
fn yarn(keys: &GgufKeys, family: &Family, factor: f64, original_context: usize) -> Yarn {
    let has_mla = family.attention == AttentionKind::Latent;
    let are_read = family.reads_yarn_keys || has_mla;
    let read = |key: &Key<f64>| key.value.filter(|&value| are_read && value > 0.0);
    let log_multiplier = read(&keys.yarn_log_multiplier).unwrap_or(0.0);
    Yarn {
        factor,
        original_context,
        beta_fast: read(&keys.yarn_beta_fast).unwrap_or(Yarn::BETA_FAST),
        beta_slow: read(&keys.yarn_beta_slow).unwrap_or(Yarn::BETA_SLOW),
        mscale_all_dim: if has_mla { 10.0 * log_multiplier } else { log_multiplier },
    }
}

/// The numbers by which a tensor divides RoPE's frequencies, if the file has that tensor.
fn take_divisors(
    tensors: &mut GgufTensors,
    name: &str,
    pairs: usize,
) -> Result<Option<Vec<f32>>, Problem> {
    let Some(tensor) = tensors.remove(name) else { return Ok(None) };
    let damaged = || format!("its {name} is not {pairs} finite floats");
    if !tensor.format().is_float() || tensor.weights() != pairs {
        return Err(damaged());
    }
    tensor.matrix.read_all(name).map(Some).map_err(|_| damaged())
}

/// Checks that each layer's heads fit its RoPE, and fit the layer whose K and V it reuses.
fn check_layers(model: &Hyperparameters) -> Result<(), Problem> {
    for (index, layer) in model.layers.iter().enumerate() {
        let rope = match &model.sliding_rope {
            Some(own) if layer.mixer == Mixer::Sliding => Some(own),
            _ => model.rope.as_ref(),
        };
        if rope.is_some_and(|rope| rope.len > layer.heads.len) {
            return Err(format!("the heads of layer {index} are shorter than their RoPE"));
        }
        let lender = model.layers[..index].iter().rfind(|earlier| earlier.mixer == layer.mixer);
        if layer.shares_kv && lender.is_none_or(|lender| lender.heads != layer.heads) {
            return Err(format!("layer {index} has no earlier layer's KV to share"));
        }
    }
    Ok(())
}
