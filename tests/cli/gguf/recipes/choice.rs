//! Which recipe a file gets.

use super::{KnownWeights, model_of};
use crate::gguf::fixtures::models::{self, FFN_UP};
use crate::gguf::fixtures::{assert_refused, folder_with};
use crate::gguf::plan::Plan;

#[test]
fn the_architecture_and_the_tensor_names_choose_a_recipe_that_the_summary_names() {
    let weights = KnownWeights::new();
    for (architecture, tensor, recipe) in [
        ("llama", FFN_UP, "llama.cpp"),
        ("not-invented-yet", FFN_UP, "llama.cpp"),
        ("not-invented-yet", "token_embd.weight", "llama.cpp"),
        ("acestep-lm", "model.layers.0.mlp.up_proj.weight", "acestep"),
        ("acestep-dit", FFN_UP, "acestep"),
        ("clip", "v.blk.0.ffn_up.weight", "generic"),
        ("clip", FFN_UP, "generic"),
        ("flux", "double_blocks.0.img_mlp.0.weight", "generic"),
    ] {
        let model = model_of(architecture, vec![weights.tensor(tensor, &[512, 8])]);
        let scratch = folder_with(&model);
        assert_eq!(Plan::of(&scratch, "Q8_0").recipe, recipe, "{tensor} in {architecture}");
        scratch.requant_on_cpu("model.gguf out.gguf Q8_0").succeeds().says(recipe);
    }
}

#[test]
fn a_file_without_an_architecture_is_generic() {
    let mut model = model_of("", vec![KnownWeights::new().tensor("dense.kernel", &[512, 8])]);
    model.metadata.clear();
    assert_eq!(Plan::of(&folder_with(&model), "Q8_0").recipe, "generic");
}

#[test]
fn a_named_recipe_replaces_the_automatic_one() {
    let scratch = folder_with(&models::ordinary());
    // Only llama.cpp's rules know this tensor.
    for (recipe, output) in [("llama.cpp", "Q6_K"), ("acestep", "Q4_K"), ("generic", "Q4_K")] {
        let plan = Plan::of(&scratch, &format!("Q4_K_M --recipe {recipe}"));
        assert_eq!(plan.recipe, recipe);
        assert_eq!(plan.tensor("output.weight").to, output, "{recipe}");
    }
}

#[test]
fn a_recipe_that_is_neither_built_in_nor_a_file_is_named() {
    let scratch = folder_with(&models::ordinary());
    assert_refused(&scratch, "Q4_0 --recipe absent.toml", "absent.toml");
}
