//! What transformers calls each of Mistral's tensors.

/// Pairs of a module's name in Mistral's format and in transformers.
type Renames = &'static [(&'static str, &'static str)];

const OUTER: Renames =
    &[("tok_embeddings", "model.embed_tokens"), ("norm", "model.norm"), ("output", "lm_head")];

const LAYER: Renames = &[
    ("attention_norm", "input_layernorm"),
    ("attention.wq", "self_attn.q_proj"),
    ("attention.wk", "self_attn.k_proj"),
    ("attention.wv", "self_attn.v_proj"),
    ("attention.wo", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("feed_forward.w1", "mlp.gate_proj"),
    ("feed_forward.w2", "mlp.down_proj"),
    ("feed_forward.w3", "mlp.up_proj"),
    ("feed_forward.gate", "block_sparse_moe.gate"),
];

const VISION_OUTER: Renames = &[
    ("vision_encoder.patch_conv", "vision_tower.patch_conv"),
    ("vision_encoder.ln_pre", "vision_tower.ln_pre"),
    ("pre_mm_projector_norm", "multi_modal_projector.norm"),
    ("patch_merger.merging_layer", "multi_modal_projector.patch_merger.merging_layer"),
    ("vision_language_adapter.w_in", "multi_modal_projector.linear_1"),
    ("vision_language_adapter.w_out", "multi_modal_projector.linear_2"),
];

const VISION_LAYER: Renames = &[
    ("attention_norm", "attention_norm"),
    ("attention.wq", "attention.q_proj"),
    ("attention.wk", "attention.k_proj"),
    ("attention.wv", "attention.v_proj"),
    ("attention.wo", "attention.o_proj"),
    ("ffn_norm", "ffn_norm"),
    ("feed_forward.w1", "feed_forward.gate_proj"),
    ("feed_forward.w2", "feed_forward.down_proj"),
    ("feed_forward.w3", "feed_forward.up_proj"),
];

/// The last part of a name. Any other, such as `weight`, stays as it is.
const PARAMETERS: Renames =
    &[("qscale_weight", "weight_scale_inv"), ("qscale_act", "activation_scale")];

pub const TOWER: &str = "vision_tower.";

/// None for a tensor that transformers has no place for. `is_multimodal` puts the text model under
/// `language_model`.
pub fn in_transformers(name: &str, is_multimodal: bool) -> Option<String> {
    let (module, parameter) = name.rsplit_once('.')?;
    let module = match text_module(module) {
        Some(module) if is_multimodal => format!("language_model.{module}"),
        Some(module) => module,
        None => vision_module(module).filter(|_| is_multimodal)?,
    };
    Some(format!("{module}.{}", renamed(PARAMETERS, parameter).unwrap_or(parameter)))
}

fn text_module(module: &str) -> Option<String> {
    let Some(in_stack) = module.strip_prefix("layers.") else {
        return renamed(OUTER, module).map(Into::into);
    };
    let (layer, in_layer) = in_stack.split_once('.')?;
    Some(match in_layer.strip_prefix("feed_forward.experts.") {
        // Mixtral's experts keep their `w1`, `w2` and `w3`.
        Some(expert) => format!("model.layers.{layer}.block_sparse_moe.experts.{expert}"),
        None => format!("model.layers.{layer}.{}", renamed(LAYER, in_layer)?),
    })
}

fn vision_module(module: &str) -> Option<String> {
    let Some(in_stack) = module.strip_prefix("vision_encoder.transformer.layers.") else {
        return renamed(VISION_OUTER, module).map(Into::into);
    };
    let (layer, in_layer) = in_stack.split_once('.')?;
    Some(format!("{TOWER}transformer.layers.{layer}.{}", renamed(VISION_LAYER, in_layer)?))
}

fn renamed(renames: Renames, name: &str) -> Option<&'static str> {
    renames.iter().find(|(own, _)| *own == name).map(|&(_, new)| new)
}
