//! The keys from which llama.cpp builds a model.

use super::tensors::half_format;
use crate::container::gguf::{Metadata, Value};
use crate::error::terms::OVERRIDE_KV;
use crate::model::gguf_keys::{GgufKeys, PerLayer, SwaPattern};
use crate::model::structure::{AttentionKind, LayerPattern, NormPlacement, Routing, Softcap};
use crate::model::{
    Hyperparameters, LayerShape, Mixer, Modules, Pooling, Role, Rope, RopeScaling, Transformer,
    Yarn,
};
use crate::recipe::catalog::FileType;

/// llama.cpp reads this many sections of M-RoPE.
const MROPE_SECTIONS: usize = 4;

pub fn add_to(metadata: &mut Metadata, model: &Transformer, warnings: &mut Vec<String>) {
    let hyperparameters = &model.hyperparameters;
    let mut keys = GgufKeys::new(model.family.architecture);
    set_context(&mut keys, model, warnings);
    set_sizes(&mut keys, model);
    set_scales(&mut keys, model);
    set_layer_pattern(&mut keys, model);
    set_attention(&mut keys, model);
    set_experts(&mut keys, model);
    set_rope(&mut keys, hyperparameters);
    set_pooling(&mut keys, model);
    keys.write(metadata);

    if !hyperparameters.labels.is_empty() {
        let key = format!("{}.classifier.output_labels", model.family.architecture);
        metadata.set(&key, Value::strings(hyperparameters.labels.iter()));
    }
    if let Some(types) = model.outer.get(Role::TokenTypes) {
        metadata.set("tokenizer.ggml.token_type_count", Value::count(types.weights.rows));
    }
    let file_type = FileType::around(half_format(model));
    metadata.set("general.file_type", Value::u32(file_type.map_or(0, FileType::id)));
    warnings.extend(hyperparameters.caveats.iter().cloned());
}

/// The columns of the first module with this role.
fn columns(model: &Transformer, role: Role) -> Option<usize> {
    model.find(role).map(|module| module.weights.columns)
}

/// Sets the context length. If the model has a sliding window that llama.cpp would ignore, the
/// context is cut to that window, within which ignoring it changes nothing.
fn set_context(keys: &mut GgufKeys, model: &Transformer, warnings: &mut Vec<String>) {
    let Hyperparameters { context, ignored_window, .. } = model.hyperparameters;
    let context = model.outer.get(Role::Positions).map_or(context, |table| table.weights.rows);
    let Some(window) = ignored_window.filter(|window| (1..context).contains(window)) else {
        return keys.context_length.set(context);
    };
    keys.context_length.set(window);
    warnings.push(format!(
        "llama.cpp has no sliding window for {}, so the file gives a context of {window} tokens instead of {context}; {OVERRIDE_KV} {}=int:{context} lifts that",
        model.family.name, keys.context_length.name
    ));
}

fn set_sizes(keys: &mut GgufKeys, model: &Transformer) {
    let family = model.family;
    let hyperparameters = &model.hyperparameters;
    keys.block_count.set(model.layers.len());
    if let count @ 1.. = hyperparameters.layers.iter().filter(|layer| layer.is_mtp).count() {
        keys.nextn_predict_layers.set(count);
    }
    keys.embedding_length.set(model.width());
    keys.vocab_size.set(model.embedding().weights.rows);
    keys.deepstack_layers.value = hyperparameters.deepstack_layers;
    keys.epsilon_mut(family.norm).set(hyperparameters.epsilon.into());
    if family.norm_placement == NormPlacement::PreOrParallel {
        keys.use_parallel_residual.set(hyperparameters.use_parallel_residual);
    }
    if family.has(Role::PerLayerEmbedding) {
        keys.embedding_length_per_layer_input.set(hyperparameters.per_layer_width);
    }

    // In a model with no dense FFN at all, this is the width of an expert.
    let usual = columns(model, Role::Down).or(columns(model, Role::ExpertDown)).unwrap_or(0);
    let width = |layer: &Modules| match layer.get(Role::Down) {
        Some(down) => down.weights.columns,
        None if layer.has(Role::ExpertDown) => usual,
        None => 0,
    };
    keys.feed_forward_length.set(PerLayer::of(model.layers.iter().map(width).collect()));
}

fn set_scales(keys: &mut GgufKeys, model: &Transformer) {
    let scales = &model.hyperparameters.scales;
    keys.attention_scale.value = scales.scores.map(f64::from);
    if let Some(temperature) = scales.temperature {
        keys.temperature_scale.set(temperature.beta.into());
        keys.rope_original_context_length.set(temperature.original_context);
    }
    keys.embedding_scale.value = scales.embedding.map(f64::from);
    keys.residual_scale.value = scales.residual.map(f64::from);
    keys.logit_scale.value = scales.logits.map(f64::from);
    keys.attn_logit_softcapping.value = scales.score_softcap.map(f64::from);
    if model.family.scaling.softcap != Softcap::None {
        keys.final_logit_softcapping.set(scales.logit_softcap.map_or(0.0, f64::from));
    }
}

fn set_layer_pattern(keys: &mut GgufKeys, model: &Transformer) {
    let hyperparameters = &model.hyperparameters;
    let period = hyperparameters.full_attention_period();
    keys.sliding_window.value = hyperparameters.swa_window;
    match model.family.layer_pattern {
        LayerPattern::Full | LayerPattern::Nope { .. } => {}
        LayerPattern::Sliding { .. } | LayerPattern::SlidingUnscaled { .. } => {
            keys.sliding_window_pattern.set(SwaPattern::Period(period))
        }
        LayerPattern::SlidingAfterFull { .. } => {
            let period = hyperparameters.period_from_first_layer();
            keys.sliding_window_pattern.set(SwaPattern::Period(period));
        }
        LayerPattern::SlidingByList { .. } => {
            let slides = hyperparameters.layers.iter().map(|layer| layer.mixer == Mixer::Sliding);
            keys.sliding_window_pattern.set(SwaPattern::Each(slides.collect()));
        }
        LayerPattern::DeltaNet => keys.full_attention_interval.set(period),
        LayerPattern::ShortConv => {
            keys.shortconv_l_cache.value = columns(model, Role::ShortConvolution);
        }
        LayerPattern::Mamba2 | LayerPattern::Mamba2OrFfn => {
            keys.ssm_conv_kernel.value = columns(model, Role::MambaConvolution);
        }
    }
    if let Some(heads) = hyperparameters.mamba_heads {
        keys.ssm_inner_size.set(heads.inner_width());
        keys.ssm_state_size.set(heads.state_len);
        keys.ssm_group_count.set(heads.groups);
        keys.ssm_head_count.set(heads.count);
    }
    if let Some(heads) = hyperparameters.delta_heads {
        keys.ssm_conv_kernel.value = columns(model, Role::Convolution);
        keys.delta_head_len.set(heads.len);
        keys.delta_key_heads.set(heads.keys);
        keys.delta_value_heads.set(heads.values);
        keys.delta_value_width.set(heads.value_width());
    }
}

fn set_attention(keys: &mut GgufKeys, model: &Transformer) {
    let hyperparameters = &model.hyperparameters;
    let layers = &hyperparameters.layers;
    let heads = hyperparameters.heads();
    keys.head_count.set(heads.queries);
    let marks_layers = model.family.layer_pattern.is_told_by_kv_heads();
    let kv_heads = |layer: &LayerShape| {
        if marks_layers && !layer.mixer.is_attention() { 0 } else { layer.heads.keys }
    };
    keys.head_count_kv.set(PerLayer::of(layers.iter().map(kv_heads).collect()));
    keys.key_length.set(heads.len);
    keys.value_length.set(heads.len);
    if !model.is_causal() {
        keys.causal.set(false);
    }
    if model.family.attention == AttentionKind::SharedKv {
        keys.shared_kv_layers.set(layers.iter().filter(|layer| layer.shares_kv).count());
        keys.key_length_swa.set(hyperparameters.sliding_heads().len);
        keys.value_length_swa.set(hyperparameters.sliding_heads().len);
    }
    if let Some(latent) = hyperparameters.latent {
        keys.mla_cache_heads.set(1);
        keys.mla_cache_key_length.set(latent.kv_rank + latent.rope_len);
        keys.mla_cache_value_length.set(latent.kv_rank);
        keys.key_length_mla.set(heads.len);
        keys.value_length_mla.set(latent.value_len);
        keys.q_lora_rank.set(latent.query_rank);
        keys.kv_lora_rank.set(latent.kv_rank);
    }
}

fn set_experts(keys: &mut GgufKeys, model: &Transformer) {
    let Hyperparameters { layers, experts_used, router, .. } = &model.hyperparameters;
    if let Some(gate) = model.find(Role::Router) {
        keys.expert_count.set(gate.weights.rows);
        keys.expert_used_count.set(*experts_used);
    }
    let expert_width = columns(model, Role::ExpertDown);
    let shared_width = columns(model, Role::SharedDown);
    keys.expert_feed_forward_length.value = expert_width;
    keys.expert_shared_feed_forward_length.value = shared_width;
    keys.moe_latent_size.value = model.hyperparameters.expert_latent_width;
    if let Some(groups) = router.groups {
        keys.expert_group_count.set(groups.count);
        keys.expert_group_used_count.set(groups.used);
    }
    let dense_layers = layers.iter().filter(|layer| layer.is_dense).count();
    if model.family.routing == Routing::NormalizedSigmoid {
        keys.expert_gating_func.set(router.gating);
        keys.leading_dense_block_count.value = Some(dense_layers).filter(|&count| count > 0);
    }
    if let Routing::Stated { .. } = model.family.routing {
        if let Some((shared_width, expert_width)) = shared_width.zip(expert_width) {
            keys.expert_shared_count.set(shared_width / expert_width);
        }
        keys.leading_dense_block_count.set(dense_layers);
        keys.expert_gating_func.set(router.gating);
        keys.expert_weights_scale.set(router.scale.into());
        keys.expert_weights_norm.set(router.normalizes);
    }
}

fn set_pooling(keys: &mut GgufKeys, model: &Transformer) {
    let pooling = model.hyperparameters.pooling;
    if pooling != Pooling::None {
        keys.pooling_type.set(pooling);
    }
    if let Some(dense) = model.outer.get(Role::FirstDense) {
        keys.first_dense_inputs.set(dense.weights.columns);
        keys.first_dense_outputs.set(dense.weights.rows);
    }
    if let Some(dense) = model.outer.get(Role::SecondDense) {
        keys.second_dense_inputs.set(dense.weights.columns);
        keys.second_dense_outputs.set(dense.weights.rows);
    }
}

fn set_rope(keys: &mut GgufKeys, model: &Hyperparameters) {
    if model.is_rope_off {
        keys.rope_scaling_finetuned.set(false);
    }
    if let Some(Rope { base, len, scaling, .. }) = &model.rope {
        keys.rope_freq_base.set(*base);
        keys.rope_dimension_count.set(*len);
        set_rope_scaling(keys, scaling, model.latent.is_some());
    }
    if let Some(Rope { base, len, .. }) = model.sliding_rope {
        keys.rope_freq_base_swa.set(base);
        keys.rope_dimension_count_swa.set(len);
    }
    if let Some(mut sections) = model.mrope_sections.clone() {
        sections.resize(MROPE_SECTIONS, 0);
        keys.rope_dimension_sections.set(sections);
    }
}

/// Sets the keys of RoPE's scaling. Per-frequency divisors are stored as tensors, and have no key.
fn set_rope_scaling(keys: &mut GgufKeys, scaling: &RopeScaling, has_mla: bool) {
    match *scaling {
        RopeScaling::None | RopeScaling::PerPair(_) => {}
        RopeScaling::Linear(factor) => {
            keys.rope_scaling_type.set("linear".into());
            keys.rope_scaling_factor.set(factor);
        }
        RopeScaling::Yarn(yarn) => set_yarn(keys, yarn, has_mla),
        RopeScaling::LongRope { original_context, attention_factor, .. } => {
            keys.rope_scaling_type.set("longrope".into());
            keys.rope_attn_factor.set(attention_factor);
            keys.rope_original_context_length.set(original_context);
        }
    }
}

fn set_yarn(keys: &mut GgufKeys, yarn: Yarn, has_mla: bool) {
    let Yarn { factor, original_context, beta_fast, beta_slow, mscale_all_dim } = yarn;
    keys.rope_scaling_type.set("yarn".into());
    keys.rope_scaling_factor.set(factor);
    keys.rope_original_context_length.set(original_context);
    if beta_fast != Yarn::BETA_FAST {
        keys.yarn_beta_fast.set(beta_fast);
    }
    if beta_slow != Yarn::BETA_SLOW {
        keys.yarn_beta_slow.set(beta_slow);
    }
    if mscale_all_dim != 0.0 {
        keys.yarn_log_multiplier.set(if has_mla { 0.1 * mscale_all_dim } else { mscale_all_dim });
    }
}
