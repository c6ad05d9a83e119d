//! The `acestep` recipe, against the policy of acestep.cpp's own `quantize`.

use super::{KnownWeights, model_of};
use crate::gguf::fixtures::file::Gguf;
use crate::gguf::fixtures::tensor::{BF16, F16, F32, Tensor};
use crate::gguf::fixtures::{folder_with, quantize};
use crate::gguf::plan::Plan;
use crate::support::run::WRONG_USAGE;
use crate::support::weights::Texture;
use Raised::*;

const LAYERS: u32 = 23;
/// The first ninth of the layers, the last seventh, and every third.
const SPREAD: [u32; 11] = [0, 1, 3, 6, 9, 12, 15, 18, 20, 21, 22];

/// Which projections get more bits than the base type, and the type that they get.
#[derive(Clone, Copy)]
enum Raised {
    Nothing,
    FirstFour(&'static str),
    Spread(&'static str),
    All(&'static str),
}

struct Policy {
    file_type: &'static str,
    id: u32,
    base: &'static str,
    raised: Raised,
}

#[rustfmt::skip]
const POLICIES: [Policy; 10] = [
    Policy { file_type: "Q2_K",   id: 10, base: "Q2_K", raised: FirstFour("Q4_K") },
    Policy { file_type: "Q3_K_S", id: 11, base: "Q3_K", raised: Nothing },
    Policy { file_type: "Q3_K_M", id: 12, base: "Q3_K", raised: Spread("Q5_K") },
    Policy { file_type: "Q3_K_L", id: 13, base: "Q3_K", raised: All("Q5_K") },
    Policy { file_type: "Q4_K_S", id: 14, base: "Q4_K", raised: FirstFour("Q5_K") },
    Policy { file_type: "Q4_K_M", id: 15, base: "Q4_K", raised: Spread("Q6_K") },
    Policy { file_type: "Q5_K_S", id: 16, base: "Q5_K", raised: Nothing },
    Policy { file_type: "Q5_K_M", id: 17, base: "Q5_K", raised: Spread("Q6_K") },
    Policy { file_type: "Q6_K",   id: 18, base: "Q6_K", raised: Nothing },
    Policy { file_type: "Q8_0",   id: 7,  base: "Q8_0", raised: Nothing },
];

/// What the policy takes a tensor for.
#[derive(Clone, Copy)]
enum Role {
    Embedding,
    /// `v_proj` or `down_proj`, with its layer.
    Sensitive(Option<u32>),
    OutputProjection,
    Matrix,
    /// Its rows fit a block of 32 but not one of 256.
    Narrow,
    Vector,
    Kept,
}

impl Policy {
    /// The block type of a tensor, if it gets one.
    fn type_of(&self, role: Role, architecture: &str) -> Option<&'static str> {
        match (role, self.raised) {
            _ if architecture == "acestep-vae" => None,
            (Role::Vector | Role::Kept, _) => None,
            (Role::Narrow, _) => (self.base == "Q8_0").then_some(self.base),
            (Role::Embedding, _) if architecture == "acestep-text-enc" => None,
            (Role::Embedding, _) if self.base != "Q8_0" => Some("Q6_K"),
            (Role::Sensitive(Some(0..4)), FirstFour(raised)) => Some(raised),
            (Role::Sensitive(Some(layer)), Spread(raised)) if SPREAD.contains(&layer) => {
                Some(raised)
            }
            (Role::Sensitive(_) | Role::OutputProjection, All(raised)) => Some(raised),
            _ => Some(self.base),
        }
    }
}

/// Tensors in an order that sorting would change.
fn tensors(weights: &KnownWeights) -> Vec<(Tensor, Role)> {
    let matrix = |name: &str, role| (weights.tensor(name, &[512, 8]), role);
    let vector =
        |name, dtype| (Tensor::random(name, &[256], dtype, Texture::Unrounded), Role::Vector);
    let mut tensors = vec![
        matrix("model.embed_tokens.weight", Role::Embedding),
        matrix("pooler.v_proj.weight", Role::Sensitive(None)),
        matrix("pooler.o_proj.weight", Role::OutputProjection),
        matrix("encoder.layers.5.layers.0.v_proj.weight", Role::Sensitive(Some(5))),
        matrix("detokenizer.special_tokens", Role::Matrix),
        matrix("silence_latent", Role::Kept),
        matrix("decoder.layers.0.scale_shift_table", Role::Kept),
        matrix("null_condition_emb", Role::Kept),
        (weights.tensor("decoder.proj_in.weight", &[256, 4, 4]), Role::Matrix),
        (weights.tensor("decoder.narrow.weight", &[64, 64]), Role::Narrow),
        (weights.tensor("decoder.conv.weight", &[2, 64, 32]), Role::Kept),
        vector("model.norm.weight", BF16),
        vector("decoder.proj_in.bias", F16),
        vector("decoder.snake.alpha", F32),
    ];
    for layer in 0..LAYERS {
        let projections = [
            ("self_attn.v_proj", Role::Sensitive(Some(layer))),
            ("self_attn.o_proj", Role::OutputProjection),
            ("mlp.up_proj", Role::Matrix),
            ("mlp.down_proj", Role::Sensitive(Some(layer))),
        ];
        let name = |projection| format!("model.layers.{layer}.{projection}.weight");
        tensors.extend(projections.map(|(projection, role)| matrix(&name(projection), role)));
    }
    tensors
}

fn model(architecture: &str, weights: &KnownWeights) -> Gguf {
    let tensors = tensors(weights).into_iter().map(|(tensor, _)| tensor);
    let mut model = model_of(architecture, tensors.collect());
    model.set(&format!("{architecture}.block_count"), LAYERS);
    // acestep.cpp writes a string where llama.cpp demands a number.
    model.set("general.file_type", "BF16");
    model
}

#[test]
fn every_type_follows_the_policy_in_every_architecture() {
    let mut weights = KnownWeights::new();
    let tensors = tensors(&weights);
    for architecture in ["acestep-lm", "acestep-dit", "acestep-text-enc", "acestep-vae"] {
        let source = model(architecture, &weights);
        let scratch = folder_with(&source);
        for policy in &POLICIES {
            let mut expected = source.clone();
            for (tensor, (_, role)) in expected.tensors.iter_mut().zip(&tensors) {
                if let Some(tensor_type) = policy.type_of(*role, architecture) {
                    *tensor = weights.quantized(tensor, tensor_type);
                } else if let Role::Vector = role {
                    *tensor = Tensor::new(&tensor.name, &tensor.shape, F32, &tensor.values());
                }
            }
            expected.set("general.quantization_version", 2);
            expected.set("general.file_type", policy.id);

            let output = quantize(&scratch, &policy.file_type.to_lowercase());
            assert_eq!(output.difference(&expected), None, "{architecture} {}", policy.file_type);
        }
    }
}

#[test]
fn without_a_block_count_every_layer_is_among_the_last() {
    let mut model = model("acestep-dit", &KnownWeights::new());
    model.metadata.retain(|(key, _)| !key.ends_with("block_count"));
    let plan = Plan::of(&folder_with(&model), "Q4_K_M");
    assert_eq!(plan.tensor("model.layers.5.mlp.down_proj.weight").to, "Q6_K");
    assert_eq!(plan.tensor("pooler.v_proj.weight").to, "Q4_K");
}

#[test]
fn a_matrix_of_one_row_is_a_vector() {
    let weights = KnownWeights::new();
    let mut model = model("acestep-dit", &weights);
    model.tensors.push(weights.tensor("one_row.weight", &[4096, 1]));
    assert_eq!(Plan::of(&folder_with(&model), "Q8_0").tensor("one_row.weight").to, "F32");
}

#[test]
fn a_quantized_tensor_is_copied() {
    let mut weights = KnownWeights::new();
    let mut model = model("acestep-lm", &weights);
    let quantized = weights.quantized(&weights.tensor("lm_head.weight", &[512, 8]), "Q8_0");
    model.tensors.push(quantized.clone());
    let output = quantize(&folder_with(&model), "Q4_K_M");
    assert_eq!(output.tensor(&quantized.name).difference(&quantized), None);
}

#[test]
fn any_other_mix_is_wrong_usage() {
    let scratch = folder_with(&model("acestep-lm", &KnownWeights::new()));
    for file_type in ["Q4_0", "IQ4_XS", "Q2_K_S", "IQ3_S"] {
        let job = || scratch.requant_on_cpu(&format!("model.gguf out.gguf {file_type}"));
        scratch.leaves_no_trace("out.gguf", job).exits_with(WRONG_USAGE).says("acestep");
    }
}
