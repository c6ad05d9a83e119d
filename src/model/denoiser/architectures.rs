//! The table of denoisers. What stays float is what ComfyUI-GGUF, stable-diffusion.cpp or Comfy-Org's
//! own files leave as floats.

use crate::model::name_parts::NameParts;
use crate::model::names::LayerName;

pub struct Architecture {
    pub name: &'static str,
    /// Its `general.architecture`. ComfyUI-GGUF checks only that this is on its list, and then goes by
    /// the tensors. None if the tensors have diffusers' names, which ComfyUI-GGUF refuses.
    pub gguf_name: Option<&'static str>,
    /// A model has this architecture if each of these starts the name of one of its tensors.
    pub(super) signature: &'static [&'static str],
    /// What stays float in it, besides what does in all. In lower case.
    spared: NameParts,
    /// Whether the tests have diffusers load it from one file.
    pub is_tested_in_diffusers: bool,
}

/// Lookup tables, which ComfyUI often reads without decoding, and the layers that embed the time
/// step, the text and the patches.
const EMBEDDINGS: NameParts = NameParts {
    anywhere: &[
        "embedding",
        "embedder.",
        "embed.",
        "emb.",
        "img_in.",
        "txt_in.",
        "time_in.",
        "vector_in.",
        "guidance_in.",
        "conv_in.",
        "init_x_linear.",
        "cond_seq_linear.",
        "patchify_proj.",
        "caption_projection.",
        "time_projection.",
        "adaln_single.",
        "relative_attention_bias.",
    ],
    at_start: &["input_blocks.0.0."],
};

const LAST_LAYERS: NameParts = NameParts {
    anywhere: &["final_layer.", "final_linear.", "conv_out."],
    at_start: &["modf.", "out.2.", "proj_out.", "norm_out.", "head."],
};

const REFINERS: NameParts = NameParts::anywhere(&["context_refiner.", "noise_refiner."]);

/// Any other denoiser. Its `gguf_name` only gets it past ComfyUI-GGUF's list.
pub const UNKNOWN: Architecture = Architecture {
    name: "unknown",
    gguf_name: Some("flux"),
    signature: &[],
    spared: NameParts::anywhere(&[]),
    is_tested_in_diffusers: false,
};

const fn named(name: &'static str, signature: &'static [&'static str]) -> Architecture {
    Architecture { name, gguf_name: Some(name), signature, ..UNKNOWN }
}

const fn in_diffusers_names(
    name: &'static str,
    signature: &'static [&'static str],
) -> Architecture {
    Architecture { name, gguf_name: None, signature, ..UNKNOWN }
}

/// The first that fits counts.
pub const ARCHITECTURES: &[Architecture] = &[
    named("hyvid", &["double_blocks.0.", "txt_in.individual_token_refiner."]),
    // Also FLUX.2, and Chroma, whose modulations all come from one small network.
    Architecture {
        spared: NameParts { anywhere: &[], at_start: &["distilled_guidance_layer."] },
        ..named("flux", &["double_blocks.0.img_attn."])
    },
    Architecture {
        is_tested_in_diffusers: true,
        ..named("wan", &["blocks.0.self_attn.norm_q.", "text_embedding.2.", "head.modulation"])
    },
    Architecture {
        spared: NameParts { anywhere: &[], at_start: &["transformer_blocks.0.img_mod.1."] },
        is_tested_in_diffusers: true,
        ..named("qwen_image", &["transformer_blocks.0.img_mod.1.", "img_in."])
    },
    named("ltxv", &["adaln_single.emb.timestep_embedder.", "patchify_proj."]),
    Architecture {
        spared: REFINERS,
        ..in_diffusers_names("Z-Image", &["cap_embedder.1.", "noise_refiner.0.attention.to_q."])
    },
    // Also Z-Image.
    Architecture {
        spared: REFINERS,
        ..named("lumina2", &["cap_embedder.1.", "context_refiner.0.attention.qkv."])
    },
    named("sd3", &["joint_blocks.0.x_block.attn.qkv."]),
    named("aura", &["double_layers.0.modX.1."]),
    named("hidream", &["caption_projection.0.linear.", "double_stream_blocks.0.block.ff_i."]),
    Architecture {
        gguf_name: Some("cosmos"),
        spared: NameParts { anywhere: &[], at_start: &["blocks.0.", "llm_adapter."] },
        ..named("anima", &["blocks.0.mlp.layer1.", "llm_adapter."])
    },
    named("cosmos", &["blocks.0.mlp.layer1.", "blocks.0.adaln_modulation_cross_attn.1."]),
    named("sdxl", &["input_blocks.0.0.", "label_emb.0.0."]),
    named("sd1", &["input_blocks.0.0.", "output_blocks.2.1.conv."]),
    in_diffusers_names(
        "FLUX",
        &["transformer_blocks.0.attn.add_q_proj.", "single_transformer_blocks.0."],
    ),
    in_diffusers_names("SD3", &["transformer_blocks.0.attn.add_q_proj.", "pos_embed.proj."]),
    in_diffusers_names("AuraFlow", &["joint_transformer_blocks.0."]),
    Architecture {
        is_tested_in_diffusers: true,
        ..in_diffusers_names("Wan", &["blocks.0.attn1.norm_q.", "condition_embedder."])
    },
];

impl Architecture {
    /// Looks it up by its own name, which is also the `general.architecture` of the commonest one.
    pub fn named(name: &str) -> Option<&'static Self> {
        ARCHITECTURES.iter().chain([&UNKNOWN]).find(|known| known.name == name)
    }

    pub fn is_known(&self) -> bool {
        !self.signature.is_empty()
    }

    /// Says why ComfyUI cannot load an architecture that has no `gguf_name`.
    pub fn objection_to_names(&self) -> String {
        format!(
            "its tensors have diffusers' names, and ComfyUI needs those of {}'s single-file checkpoint; start from that",
            self.name
        )
    }

    /// Why the matrix of this name stays float, if it does. `name` has no wrapper in front.
    pub fn reason_to_spare(
        &self,
        name: &str,
        outputs: usize,
        inputs: usize,
    ) -> Option<&'static str> {
        let name = &name.to_lowercase();
        // An MLP's gate may have the same name as a router, but only a router has fewer outputs than
        // inputs.
        if NameParts::anywhere(&[".gate.weight", "router."]).occur_in(name) && outputs < inputs {
            Some("a router of experts")
        } else if EMBEDDINGS.occur_in(name) || LAST_LAYERS.occur_in(name) {
            Some("an embedding, or a first or last layer")
        } else if self.spared.occur_in(name) {
            Some("a kind that stays float in this architecture")
        } else {
            None
        }
    }

    /// Whether ComfyUI reads the width of the text's embeddings off this weight's stored shape, as it
    /// does for SD 1, SDXL and LTX-Video.
    pub fn is_measured(name: &str) -> bool {
        name.ends_with("transformer_blocks.0.attn2.to_k.weight")
    }

    /// Whether the tensor is in one of the repeated blocks, and not merely a numbered member of an
    /// `nn.Sequential`. In an unknown architecture, a neighbouring block has to have it too.
    pub fn is_in_block(&self, name: &str, has_tensor: impl Fn(&str) -> bool) -> bool {
        let Some(LayerName { stack, index, rest }) = LayerName::of(name) else { return false };
        let in_block = |other: usize| has_tensor(&format!("{stack}.{other}.{rest}"));
        let mut neighbours = [index.checked_sub(1), index.checked_add(1)].into_iter().flatten();
        rest.contains('.') && (self.is_known() || neighbours.any(in_block))
    }
}
