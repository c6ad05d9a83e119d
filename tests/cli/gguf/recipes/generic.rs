//! The `generic` recipe, for the files that llama-quantize refuses.

use super::{KnownWeights, model_of};
use crate::gguf::fixtures::file::{Gguf, Value};
use crate::gguf::fixtures::tensor::{BF16, F32, Tensor};
use crate::gguf::fixtures::{folder_with, quantize};
use crate::support::weights::Texture;

/// A file type, its id, its block type, and the type for rows that fit only a block of 32.
const TYPES: [(&str, u32, &str, &str); 7] = [
    ("Q8_0", 7, "Q8_0", "Q8_0"),
    ("Q2_K", 10, "Q2_K", "Q4_0"),
    ("Q3_K_S", 11, "Q3_K", "Q4_0"),
    ("Q4_K_M", 15, "Q4_K", "Q5_0"),
    ("Q5_K_M", 17, "Q5_K", "Q5_1"),
    ("Q6_K", 18, "Q6_K", "Q8_0"),
    ("IQ4_XS", 30, "IQ4_XS", "IQ4_NL"),
];

enum Fate {
    Quantized,
    FallsBack,
    Kept,
}

/// Tensors in an order that sorting would change.
fn tensors(weights: &KnownWeights) -> Vec<(Tensor, Fate)> {
    let beyond_ggmls_limit = format!("{}weight", "transformer_blocks.0.".repeat(5));
    vec![
        (weights.tensor("single_blocks.1.linear.weight", &[512, 8]), Fate::Quantized),
        (weights.tensor("double_blocks.0.kernel", &[256, 16]), Fate::Quantized),
        (weights.tensor(&beyond_ggmls_limit, &[512, 8]), Fate::Quantized),
        (weights.tensor("four_dimensions.weight", &[256, 2, 2, 4]), Fate::Kept),
        (weights.tensor("trailing_ones.weight", &[512, 8, 1, 1]), Fate::Quantized),
        (weights.tensor("narrow.weight", &[32, 128]), Fate::FallsBack),
        (weights.tensor("conv.weight", &[4, 4, 16, 16]), Fate::Kept),
        (weights.tensor("vector.weight", &[4096]), Fate::Kept),
        (weights.tensor("final_norm.linear.weight", &[512, 8]), Fate::Quantized),
        (weights.tensor("final_norm.weight", &[512, 8]), Fate::Kept),
        (weights.tensor("attention.bias_table", &[512, 8]), Fate::Kept),
        (Tensor::random("small.weight", &[256, 15], BF16, Texture::Ordinary), Fate::Kept),
        (Tensor::random("f32_conv.weight", &[3, 3, 32, 32], F32, Texture::Unrounded), Fate::Kept),
    ]
}

#[test]
fn large_matrices_are_quantized_and_all_else_is_kept() {
    let mut weights = KnownWeights::new();
    let tensors = tensors(&weights);
    let mut source = model_of("flux", tensors.iter().map(|(tensor, _)| tensor.clone()).collect());
    source.set("comfy.gguf.orig_shape.conv.weight", Value::array([16, 16, 4, 4]));
    source.set("config", "{\"depth\": 2}");
    let scratch = folder_with(&source);

    for (file_type, id, base, fallback) in TYPES {
        let convert = |(tensor, fate): &(Tensor, Fate)| match fate {
            Fate::Quantized => weights.quantized(tensor, base),
            Fate::FallsBack => weights.quantized(tensor, fallback),
            Fate::Kept => tensor.clone(),
        };
        let mut expected =
            Gguf { tensors: tensors.iter().map(convert).collect(), ..source.clone() };
        expected.set("general.quantization_version", 2);
        expected.set("general.file_type", id);
        assert_eq!(quantize(&scratch, file_type).difference(&expected), None, "{file_type}");
    }
}
