//! `--effort fast` on whole files. The library's own tests hold its error against the reference's.

use super::fixtures::file::Gguf;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::{SHALLOW, Transformer};
use super::fixtures::{folder_with, models, quantize};
use crate::support::needs;
use crate::support::scratch::Scratch;

fn folder_with_imatrix(model: &Gguf) -> Scratch {
    let scratch = folder_with(model);
    Imatrix::for_model(model).write_gguf(&scratch.path("imatrix.gguf"));
    scratch
}

#[test]
fn it_changes_the_weights_but_not_the_size() {
    let scratch = folder_with_imatrix(&models::ordinary());
    for job in ["Q4_K_M", "IQ4_XS", "Q5_0 --pure --imatrix imatrix.gguf"] {
        let [reference, fast] = ["reference", "fast"].map(|effort| {
            quantize(&scratch, &format!("{job} --effort {effort}"));
            scratch.read("out.gguf")
        });
        assert!(fast.len() == reference.len() && fast != reference, "{job}");
    }
}

#[test]
fn the_matrix_that_gives_the_logits_keeps_the_references_bytes() {
    for (tied_embeddings, head) in [(false, "output.weight"), (true, "token_embd.weight")] {
        let scratch = folder_with(&Transformer { tied_embeddings, ..SHALLOW }.build());
        let [reference, fast] =
            ["reference", "fast"].map(|it| quantize(&scratch, &format!("Q4_K_M --effort {it}")));
        let pairs = reference.tensors.iter().zip(&fast.tensors).filter(|it| it.0.shape.len() == 2);
        let same: Vec<_> = pairs.filter(|(a, b)| a.data == b.data).map(|it| &it.0.name).collect();
        assert_eq!(same, [head]);
    }
}

#[test]
fn it_says_so_where_there_is_no_search_to_shorten() {
    let scratch = folder_with(&models::ordinary());
    let reference = quantize(&scratch, "Q4_0 --pure");
    let run = scratch.requant_on_cpu("model.gguf out.gguf Q4_0 --pure --effort fast");
    run.succeeds().says("--effort fast changes nothing in Q4_0");
    assert_eq!(Gguf::parse(&scratch.read("out.gguf")).difference(&reference), None);
}

#[test]
fn it_has_the_same_bytes_on_both_backends() {
    let Some(_) = needs::adapters() else { return };
    let scratch = folder_with_imatrix(&models::ordinary());
    let job = "Q4_K_M --imatrix imatrix.gguf --effort fast";
    let on_cpu = quantize(&scratch, job);
    let run = scratch.requant(&format!("model.gguf gpu.gguf {job} --backend gpu --json"));
    assert_eq!(run.succeeds().json()["redone_on_cpu"], 0);
    assert_eq!(Gguf::parse(&scratch.read("gpu.gguf")).difference(&on_cpu), None);
}
