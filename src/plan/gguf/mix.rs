//! llama-quantize's mixes: which tensors get more bits than the base format.

use super::file_type::FileType as Type;
use super::names::{Role, layer_of};
use crate::container::gguf::{Gguf, Tensor, Value};
use crate::format::Format::{self, *};

/// Asked about each tensor in the order of the output, since some rules go by running counts.
pub struct Mix {
    file_type: Type,
    has_imatrix: bool,
    layers: usize,
    experts: usize,
    /// At least four query heads share each value head, so more bits there cost little.
    grouped: bool,
    is_falcon: bool,
    /// llama.cpp classes the model as 70B, where eight heads share each value head.
    is_70b: bool,
    /// The embedding serves as the output layer too.
    tied: bool,
    value_count: usize,
    values_seen: usize,
    downs_seen: usize,
}

impl Mix {
    pub fn new(model: &Gguf, file_type: Type, has_imatrix: bool) -> Self {
        let architecture = model.metadata.get("general.architecture").and_then(Value::to_text);
        let architecture = String::from_utf8_lossy(architecture.unwrap_or_default());
        let count =
            |key| model.metadata.get(&format!("{architecture}.{key}")).and_then(Value::to_count);
        let layers = count("block_count").unwrap_or(0);
        let heads = count("attention.head_count").unwrap_or(0);
        let value_heads = count("attention.head_count_kv").unwrap_or(heads);
        let with_role =
            |role| model.tensors.iter().filter(|tensor| Role::of(&tensor.name()) == role).count();
        Self {
            file_type,
            has_imatrix,
            layers,
            experts: count("expert_count").unwrap_or(0),
            grouped: heads.checked_div(value_heads) >= Some(4),
            is_falcon: architecture == "falcon",
            is_70b: layers == 80
                && match &*architecture {
                    "llama" => heads != value_heads,
                    other => matches!(other, "qwen2" | "deci" | "olmo"),
                },
            tied: with_role(Role::Output) == 0,
            value_count: with_role(Role::Value),
            values_seen: 0,
            downs_seen: 0,
        }
    }

    /// The tensor's format and the reason for it, unless it takes the base format.
    pub fn choose(&mut self, tensor: &Tensor) -> Option<(Format, &'static str)> {
        let name = tensor.name();
        let (format, reason) = match Role::of(&name) {
            Role::Output => (self.output(tensor), "the mix: output layer"),
            Role::Embedding if self.tied => (self.output(tensor), "the mix: tied embedding"),
            Role::Value => (self.value()?, "the mix: attention values"),
            Role::Key if self.experts == 8 => (Q8_0, "the mix: attention keys"),
            Role::AttentionOutput => (self.attention_output()?, "the mix: attention output"),
            Role::Down => (self.down(&name)?, "the mix: feed-forward output"),
            _ => return None,
        };
        (format != self.file_type.base()).then_some((format, reason))
    }

    fn output(&self, tensor: &Tensor) -> Format {
        let base = self.file_type.base();
        if self.is_falcon || !base.fits(tensor.shape[0]) || base == Q8_0 { Q8_0 } else { Q6_K }
    }

    fn value(&mut self) -> Option<Format> {
        let index = self.values_seen;
        self.values_seen += 1;
        let format = match self.file_type {
            _ if self.experts == 8 => return Some(Q8_0),
            Type::Q2_K | Type::Q2_K_S if self.grouped => Q4_K,
            Type::Q2_K => Q3_K,
            Type::Q3_K_M if index < 2 => Q5_K,
            Type::Q3_K_M => Q4_K,
            Type::Q3_K_L => Q5_K,
            Type::Q4_K_S if index < 4 => Q5_K,
            Type::Q4_K_M | Type::Q5_K_M if is_favoured(index, self.value_count) => Q6_K,
            other => other.base(),
        };
        Some(if self.is_70b && matches!(format, Q3_K | Q4_K) { Q5_K } else { format })
    }

    fn attention_output(&self) -> Option<Format> {
        match self.file_type {
            Type::Q3_K_L if self.is_falcon => Some(Q4_K),
            _ if self.is_falcon => None,
            Type::Q2_K | Type::Q3_K_S | Type::Q3_K_M | Type::Q4_K_S | Type::Q4_K_M
                if self.experts == 8 =>
            {
                Some(Q5_K)
            }
            _ if self.experts == 8 => None,
            Type::Q2_K => Some(Q3_K),
            Type::Q3_K_M => Some(Q4_K),
            Type::Q3_K_L => Some(Q5_K),
            _ => None,
        }
    }

    fn down(&mut self, name: &str) -> Option<Format> {
        // With experts a layer may have several of these, so counting them would mislead.
        let layer = layer_of(name).filter(|_| self.experts > 1).unwrap_or(self.downs_seen);
        self.downs_seen += 1;
        let (in_first_eighth, in_first_sixteenth) =
            (layer < self.layers / 8, layer < self.layers / 16);
        let favoured = is_favoured(layer, self.layers);
        match self.file_type {
            Type::Q2_K => Some(Q3_K),
            Type::Q2_K_S if in_first_eighth => Some(Q4_K),
            Type::Q3_K_M if in_first_sixteenth => Some(Q5_K),
            Type::Q3_K_M if favoured || !self.is_falcon => Some(Q4_K),
            Type::Q3_K_L => Some(if self.is_falcon { Q4_K } else { Q5_K }),
            Type::Q4_K_S if in_first_eighth && !self.is_falcon => Some(Q5_K),
            Type::Q4_K_M if self.is_falcon && !in_first_sixteenth => favoured.then_some(Q5_K),
            Type::Q4_K_M | Type::Q5_K_M if favoured => Some(Q6_K),
            Type::Q4_0 if self.has_imatrix && in_first_eighth => Some(Q4_1),
            Type::Q5_0 if self.has_imatrix && in_first_eighth => Some(Q5_1),
            _ => None,
        }
    }
}

/// The first and the last eighth of the layers, and every third one between them.
fn is_favoured(layer: usize, layers: usize) -> bool {
    layer < layers / 8 || layer >= layers.saturating_mul(7) / 8 || (layer - layers / 8) % 3 == 2
}

/// The format that stands in for one whose blocks do not divide the rows.
pub fn fallback(format: Format, columns: usize) -> Format {
    let narrower = match format {
        Q2_K | Q3_K => Q4_0,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        Q6_K => Q8_0,
        other => other,
    };
    if narrower.fits(columns) { narrower } else { F16 }
}
