//! Matches the module names in a file of statistics to a model's. Either side may use a
//! checkpoint's names or GGUF's, and checkpoints have several spellings, so both sides are
//! translated to GGUF's names.

use crate::model::{LayerName, Role, Usage, bare_name, families};

/// A weight, as GGUF calls it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct GgufName {
    pub tensor: String,
    pub expert: Option<usize>,
}

/// Returns the GGUF tensors that have the same input as `module`. A module's name is its weight's
/// without `.weight`, and one expert of a fused tensor has the expert's number at the end.
///
/// The names of every family are tried, since many architectures that requant does not know use
/// Llama's.
pub fn gguf_names_of(module: &str) -> Vec<GgufName> {
    if is_gguf_name(module) {
        return vec![GgufName { tensor: format!("{module}.weight"), expert: None }];
    }
    let mut names = Vec::new();
    for place in families::ALL.iter().flat_map(|family| family.places_of(bare_name(module))) {
        // llama.cpp applies MLA's `attn_k_b` to Q and `attn_v_b` to attention's output. No module
        // of a checkpoint has those inputs, so its statistics do not serve them.
        let has_same_input = matches!(place.role.usage(), Usage::Linear | Usage::Stack)
            && !matches!(place.role, Role::KeyB | Role::ValueB);
        let name = GgufName { tensor: place.role.gguf_name(place.layer), expert: place.expert };
        if has_same_input && !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

pub fn is_gguf_name(module: &str) -> bool {
    LayerName::in_gguf(module).is_some() || module == "output"
}

pub fn module_of(weight: &str) -> &str {
    weight.strip_suffix(".weight").unwrap_or(weight)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translate(module: &str) -> Vec<String> {
        let spell = |name: GgufName| format!("{} {:?}", name.tensor, name.expert);
        gguf_names_of(module).into_iter().map(spell).collect()
    }

    #[test]
    fn a_module_has_the_names_that_llama_cpp_gives_its_tensors() {
        let expected: [(&str, &[&str]); 9] = [
            ("model.layers.3.self_attn.qkv_proj", &["blk.3.attn_qkv.weight None"]),
            ("model.layers.3.mlp.gate_up_proj", &["blk.3.ffn_up.weight None"]),
            ("transformer.h.0.mlp.c_proj", &["blk.0.ffn_down.weight None"]),
            (
                "model.layers.1.block_sparse_moe.experts.7.w2",
                &["blk.1.ffn_down_exps.weight Some(7)"],
            ),
            (
                "model.language_model.layers.1.mlp.experts.gate_up_proj.12",
                &["blk.1.ffn_gate_exps.weight Some(12)", "blk.1.ffn_up_exps.weight Some(12)"],
            ),
            ("model.layers.2.self_attn.kv_b_proj", &["blk.2.attn_kv_b.weight None"]),
            ("lm_head", &["output.weight None"]),
            ("blk.5.attn_q", &["blk.5.attn_q.weight None"]),
            ("model.vision_tower.encoder.layers.0.self_attn.q_proj", &[]),
        ];
        for (module, names) in expected {
            assert_eq!(translate(module), names, "{module}");
        }
    }
}
