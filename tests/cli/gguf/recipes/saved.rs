//! `--save-recipe` gives a recipe that repeats the bytes, whatever the tensors are called.

use crate::gguf::fixtures::file::Gguf;
use crate::gguf::fixtures::tensor::{BF16, Tensor};
use crate::gguf::fixtures::{folder_with, models, quantize};
use crate::support::run::FAILED_JOB;
use crate::support::weights::Texture;

#[test]
fn awkward_names_keep_their_own_types() {
    let names =
        ["w", "W", "ß", "SS", "ſ", "s", "a.b", "a+b", "(\\d", "'\"'''", "\n", "\u{9b}2J\u{202e}"];
    let mut model = Gguf::new();
    model.set("general.architecture", "any");
    for (name, rows) in names.into_iter().zip([16, 32].into_iter().cycle()) {
        let name = format!("net.0.{name}.weight");
        model.tensors.push(Tensor::random(&name, &[256, rows], BF16, Texture::Ordinary));
    }
    let scratch = folder_with(&model);
    scratch.write("by-shape.toml", "[[rule]]\nshape = [256, 16]\ntype = 'Q8_0'");
    let first = quantize(&scratch, "Q4_0 --recipe by-shape.toml --save-recipe saved.toml");
    assert_eq!(first.tensors.iter().filter(|it| it.dtype.name == "Q8_0").count(), names.len() / 2);

    let saved = String::from_utf8(scratch.read("saved.toml")).unwrap();
    assert!(!saved.contains(['\u{9b}', '\u{202e}']), "{saved:?}");
    assert_eq!(quantize(&scratch, "Q4_0 --recipe saved.toml").difference(&first), None);
}

#[test]
fn a_dry_run_saves_the_recipe_and_nothing_else() {
    let scratch = folder_with(&models::ordinary());
    let job = "auto --target-bpw 6 --save-recipe";
    scratch.requant_on_cpu(&format!("model.gguf out.gguf {job} dry.toml --dry-run")).succeeds();
    assert_eq!(Vec::from_iter(scratch.names()), ["dry.toml", "model.gguf"]);
    quantize(&scratch, &format!("{job} real.toml"));
    assert_eq!(scratch.read("dry.toml"), scratch.read("real.toml"));

    let model = scratch.read("model.gguf");
    let run = scratch.requant_on_cpu(&format!("model.gguf out.gguf {job} model.gguf --dry-run"));
    run.exits_with(FAILED_JOB).says("it is the input");
    assert_eq!(scratch.read("model.gguf"), model);
}

#[test]
fn an_empty_recipe_gets_a_warning() {
    let scratch = folder_with(&models::ordinary());
    for text in ["", "version = 1\n# Nothing yet.\n"] {
        scratch.write("recipe.toml", text);
        let run = scratch.requant_on_cpu("model.gguf out.gguf Q4_0 --recipe recipe.toml");
        run.succeeds().says("warning: the recipe is empty");
    }
}
