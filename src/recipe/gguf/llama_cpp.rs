//! llama-quantize's mixes, from its `llama_tensor_get_type`: which tensors get more bits than the
//! base format, or fewer.

use crate::container::gguf::{GgufTensor, Metadata, WrongKind};
use crate::format::Format;
use crate::format::Format::*;
use crate::model::NameParts;
use crate::model::{LayerName, Role};
use crate::recipe::catalog::FileType as Type;

/// One of llama-quantize's mixes. It has to be asked about the tensors in the order of the output,
/// since some rules depend on how many came before.
pub struct LlamaCppMix {
    file_type: Type,
    has_imatrix: bool,
    /// What the user wants for the output layer, which a tied embedding then gets too.
    output_format: Option<Format>,
    layers: usize,
    /// The number of experts. llama-quantize has special rules for 8, which is Mixtral's.
    experts: usize,
    /// GQA with at least four query heads for each KV head, so more bits in `attn_v` cost little.
    has_wide_gqa: bool,
    is_falcon: bool,
    /// llama.cpp classes the model as 70B, where eight query heads share each KV head.
    is_70b: bool,
    /// Parts of the names of small, sensitive tensors that every mix stores as Q8_0.
    eight_bit_parts: NameParts,
    /// There is no `output.weight`: the LM head is tied to the embedding.
    tied: bool,
    /// How many `attn_v` tensors there are.
    value_count: usize,
    /// How many tensors of each role the mix has been asked about.
    seen: [usize; Role::Other as usize + 1],
}

impl LlamaCppMix {
    pub fn new(
        metadata: &Metadata,
        tensors: &[GgufTensor],
        file_type: Type,
        has_imatrix: bool,
        output_format: Option<Format>,
    ) -> Result<Self, WrongKind> {
        let architecture = metadata.architecture();
        let layers = metadata.hyperparameter("block_count")?.unwrap_or(0);
        let heads = metadata.hyperparameter("attention.head_count")?.unwrap_or(0);
        let kv_heads = metadata.hyperparameter("attention.head_count_kv")?.unwrap_or(heads);
        let with_role =
            |role| tensors.iter().filter(|tensor| Role::of(&tensor.name()) == role).count();
        Ok(Self {
            file_type,
            has_imatrix,
            output_format,
            layers,
            experts: metadata.hyperparameter("expert_count")?.unwrap_or(0),
            has_wide_gqa: heads.checked_div(kv_heads) >= Some(4),
            is_falcon: architecture == "falcon",
            is_70b: layers == 80
                && match &*architecture {
                    "llama" => heads != kv_heads,
                    other => matches!(other, "qwen2" | "deci" | "olmo"),
                },
            eight_bit_parts: NameParts::anywhere(match &*architecture {
                "glm5-next" => &["attn_q_a", "attn_q_b", "nextn.eh_proj"],
                "muse-spark" => &["ffn_latent", "attn_gate.weight"],
                _ => &[],
            }),
            tied: with_role(Role::Output) == 0,
            value_count: with_role(Role::Value),
            seen: [0; _],
        })
    }

    /// The tensor's format and the reason for it, unless the mix has no rule for it.
    pub fn choose(&mut self, tensor: &GgufTensor) -> Option<(Format, &'static str)> {
        let name = tensor.name();
        let role = Role::of(&name);
        let count = self.seen[role as usize];
        self.seen[role as usize] += 1;
        // In a MoE, a layer may have several tensors of one role, so the layer comes from the name
        // and not from a running count.
        let layer = LayerName::in_gguf(&name).filter(|_| self.experts > 1).unwrap_or(count);

        let format = match role {
            Role::Other if self.eight_bit_parts.occur_in(&name) => Q8_0,
            Role::Output => self.output(tensor),
            Role::Embedding if self.tied => {
                return Some((self.output(tensor), "tied embedding"));
            }
            _ if self.file_type == Type::MXFP4_MOE => {
                return (tensor.dimension(2) == 1).then_some((Q8_0, "not an expert"));
            }
            _ if self.is_under_three_bits() => self.under_three_bits(role, count)?,
            Role::Embedding => self.embedding()?,
            Role::Value => self.value(count),
            Role::Key if self.experts == 8 => Q8_0,
            Role::Key | Role::Query => self.key_or_query()?,
            Role::AttentionOutput => self.attention_output()?,
            Role::Down => self.down(layer)?,
            Role::Up | Role::Gate => self.up_or_gate(layer)?,
            _ => return None,
        };
        Some((format, reason_for(role)))
    }

    /// Whether this is one of the IQ1 and IQ2 mixes, which have rules of their own.
    fn is_under_three_bits(&self) -> bool {
        matches!(self.file_type.base(), IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S)
    }

    fn under_three_bits(&self, role: Role, count: usize) -> Option<Format> {
        let is_larger_iq2 = matches!(self.file_type, Type::IQ2_S | Type::IQ2_M);
        let raised = if is_larger_iq2 { IQ3_S } else { Q2_K };
        match role {
            Role::Value if self.has_wide_gqa || self.experts >= 4 => Some(Q4_K),
            Role::Value | Role::Embedding => Some(raised),
            Role::Key if self.experts == 8 => Some(Q4_K),
            Role::Down if count < self.layers / 8 => Some(raised),
            Role::AttentionOutput if self.experts == 8 => Some(Q5_K),
            Role::AttentionOutput if is_larger_iq2 => Some(IQ3_S),
            Role::AttentionOutput if matches!(self.file_type, Type::IQ1_S | Type::IQ1_M) => {
                Some(IQ2_XXS)
            }
            _ => None,
        }
    }

    fn output(&self, tensor: &GgufTensor) -> Format {
        let base = self.file_type.base();
        self.output_format.unwrap_or(match base {
            Q8_0 | MXFP4 => Q8_0,
            _ if self.is_falcon || !base.fits(tensor.shape[0]) => Q8_0,
            _ if self.is_under_three_bits() || base == IQ3_XXS => Q5_K,
            _ => Q6_K,
        })
    }

    fn embedding(&self) -> Option<Format> {
        match self.file_type {
            Type::IQ3_XXS => Some(IQ3_S),
            Type::TQ1_0 | Type::TQ2_0 | Type::Q2_0 => Some(Q4_K),
            _ => None,
        }
    }

    fn value(&self, count: usize) -> Format {
        let format = match self.file_type {
            _ if self.experts == 8 => Q8_0,
            Type::Q2_K | Type::Q2_K_S | Type::IQ3_XXS | Type::IQ3_XS | Type::IQ3_S
                if self.has_wide_gqa =>
            {
                Q4_K
            }
            Type::Q2_K => Q3_K,
            Type::IQ3_XXS if !self.has_imatrix => IQ3_S,
            Type::Q3_K_M if count < 2 => Q5_K,
            Type::Q3_K_M | Type::IQ3_M => Q4_K,
            Type::Q3_K_L => Q5_K,
            Type::IQ4_NL | Type::IQ4_XS if self.has_wide_gqa => Q5_K,
            Type::Q4_K_S if count < 4 => Q5_K,
            Type::Q4_K_M | Type::Q5_K_M if uses_more_bits(count, self.value_count) => Q6_K,
            other => other.base(),
        };
        if self.is_70b && matches!(format, Q3_K | Q4_K) { Q5_K } else { format }
    }

    fn key_or_query(&self) -> Option<Format> {
        match self.file_type {
            Type::IQ3_XS => Some(IQ3_XXS),
            Type::IQ3_XXS => Some(IQ2_S),
            _ => None,
        }
    }

    fn attention_output(&self) -> Option<Format> {
        match self.file_type {
            Type::Q3_K_L if self.is_falcon => Some(Q4_K),
            _ if self.is_falcon => None,
            Type::Q2_K_S | Type::Q3_K_L if self.experts == 8 => None,
            other if self.experts == 8 => {
                matches!(other.base(), Q2_K | Q3_K | Q4_K | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS)
                    .then_some(Q5_K)
            }
            Type::Q2_K => Some(Q3_K),
            Type::IQ3_XXS => Some(IQ3_S),
            Type::Q3_K_M | Type::IQ3_M => Some(Q4_K),
            Type::Q3_K_L => Some(Q5_K),
            _ => None,
        }
    }

    fn down(&self, layer: usize) -> Option<Format> {
        let in_first_eighth = layer < self.layers / 8;
        let in_first_sixteenth = layer < self.layers / 16;
        let favoured = uses_more_bits(layer, self.layers);
        match self.file_type {
            Type::Q2_K => Some(Q3_K),
            Type::Q2_K_S if in_first_eighth => Some(Q4_K),
            Type::IQ3_XXS if !self.has_imatrix => Some(if in_first_eighth { Q4_K } else { Q3_K }),
            Type::IQ3_M if in_first_eighth || (self.experts == 8 && favoured) => Some(Q4_K),
            Type::Q3_K_M if in_first_sixteenth => Some(Q5_K),
            Type::Q3_K_M if favoured || !self.is_falcon => Some(Q4_K),
            Type::Q3_K_L => Some(if self.is_falcon { Q4_K } else { Q5_K }),
            Type::IQ4_NL | Type::IQ4_XS if in_first_eighth && !self.has_imatrix => Some(Q5_K),
            Type::Q4_K_S if in_first_eighth && !self.is_falcon => Some(Q5_K),
            Type::Q4_K_M if self.is_falcon && !in_first_sixteenth => favoured.then_some(Q5_K),
            Type::Q4_K_M | Type::Q5_K_M if favoured => Some(Q6_K),
            Type::Q4_0 if self.has_imatrix && in_first_eighth => Some(Q4_1),
            Type::Q5_0 if self.has_imatrix && in_first_eighth => Some(Q5_1),
            _ => None,
        }
    }

    fn up_or_gate(&self, layer: usize) -> Option<Format> {
        (self.file_type == Type::IQ3_XS && !is_outer(layer, self.layers)).then_some(IQ3_XXS)
    }
}

/// Whether the layer is in the first or the last eighth of the model.
fn is_outer(layer: usize, layers: usize) -> bool {
    layer < layers / 8 || layer >= layers.saturating_mul(7) / 8
}

/// llama-quantize's `use_more_bits`: the outer layers, and every third one between them.
fn uses_more_bits(layer: usize, layers: usize) -> bool {
    is_outer(layer, layers) || (layer - layers / 8) % 3 == 2
}

/// Returns the format with blocks of 32 to use where a row's length is not a multiple of this
/// format's block: llama-quantize's `tensor_type_fallback`.
pub fn narrower(format: Format) -> Format {
    match format {
        IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_XS => IQ4_NL,
        Q2_0 | Q2_K | Q3_K | TQ1_0 | TQ2_0 => Q4_0,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        Q6_K => Q8_0,
        other => other,
    }
}

fn reason_for(role: Role) -> &'static str {
    match role {
        Role::Output => "output layer",
        Role::Embedding => "embedding",
        Role::Value => "attention values",
        Role::Key | Role::Query => "attention keys and queries",
        Role::AttentionOutput => "attention output",
        Role::Up | Role::Gate => "feed-forward input",
        Role::Down => "feed-forward output",
        _ => "a small, sensitive tensor",
    }
}
