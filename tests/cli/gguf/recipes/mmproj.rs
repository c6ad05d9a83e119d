//! The `generic` recipe on the vision encoders that llama.cpp's mtmd loads.

use super::model_of;
use crate::gguf::fixtures::file::{Gguf, Value};
use crate::gguf::fixtures::tensor::{F16, F32, Tensor};
use crate::gguf::fixtures::{folder_with, models, quantize};
use crate::gguf::llama_cpp::LlamaCpp;
use crate::gguf::plan::Plan;
use crate::support::weights::Texture;

/// That of the sample, which serves as the language model.
const WIDTH: usize = 256;
const SQUARE: &[usize] = &[WIDTH, WIDTH];
const BLOCK_LAYERS: [&str; 6] = ["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"];

/// A tensor's name, its shape, and whether mtmd can take it quantized.
type Part = (&'static str, &'static [usize], bool);

#[rustfmt::skip]
const PROJECTORS: [(&str, &[Part]); 3] = [
    // This projection is transposed before it is used.
    ("gemma3", &[
        ("mm.input_projection.weight", SQUARE, false), ("mm.soft_emb_norm.weight", &[WIDTH], false),
    ]),
    ("idefics3", &[("mm.model.fc.weight", &[4 * WIDTH, WIDTH], true)]),
    ("janus_pro", &[
        ("mm.0.weight", SQUARE, true), ("mm.0.bias", &[WIDTH], false),
        ("mm.1.weight", SQUARE, true), ("mm.1.bias", &[WIDTH], false),
    ]),
];

/// As llama.cpp's converter stores it.
fn tensor(name: &str, shape: &[usize]) -> Tensor {
    let dtype = if shape.len() == 1 || name.contains("position") { F32 } else { F16 };
    Tensor::random(name, shape, dtype, Texture::Ordinary)
}

/// One block of a SigLIP encoder over 8 by 8 patches, and a projector.
fn mmproj(projector: &str, parts: &[Part]) -> Gguf {
    let mut tensors = vec![
        tensor("v.patch_embd.weight", &[14, 14, 3, WIDTH]),
        tensor("v.patch_embd.bias", &[WIDTH]),
        tensor("v.position_embd.weight", &[WIDTH, 64]),
    ];
    let layers = BLOCK_LAYERS.map(|layer| (layer, SQUARE));
    for (layer, shape) in layers.into_iter().chain([("ln1", &SQUARE[1..]), ("ln2", &SQUARE[1..])]) {
        tensors.push(tensor(&format!("v.blk.0.{layer}.weight"), shape));
        tensors.push(tensor(&format!("v.blk.0.{layer}.bias"), &[WIDTH]));
    }
    tensors.extend(parts.iter().map(|(name, shape, _)| tensor(name, shape)));

    let mut model = model_of("clip", tensors);
    model.set("clip.projector_type", projector);
    model.set("clip.has_vision_encoder", true);
    model.set("clip.use_gelu", true);
    let mut set = |key: &str, value: Value| model.set(&format!("clip.vision.{key}"), value);
    for key in ["embedding_length", "feed_forward_length", "projection_dim"] {
        set(key, (WIDTH as u32).into());
    }
    set("image_size", 112.into());
    set("preproc_image_size", 112.into());
    set("patch_size", 14.into());
    set("projector.scale_factor", 2.into());
    set("block_count", 1.into());
    set("attention.head_count", 2.into());
    set("attention.layer_norm_epsilon", 1e-6.into());
    set("image_mean", Value::array([0.5; 3]));
    set("image_std", Value::array([0.5; 3]));
    model
}

/// The sample, with the tokens that Idefics 3 puts around an image in place of bytes that no text has.
fn language_model() -> Gguf {
    const CONTROL: u32 = 3;
    const BYTE: u32 = 6;
    let control = |text: &str| (text.to_owned(), CONTROL);
    let bytes = (0..253).map(|byte| (format!("<0x{byte:02X}>"), BYTE));
    let for_images = ["\n\n", "<fake_token_around_image>", "<global-img>"].map(control);
    let tokens = ["<unk>", "<s>", "</s>"].map(control).into_iter().chain(bytes).chain(for_images);
    let (texts, kinds): (Vec<_>, Vec<_>) = tokens.unzip();

    let mut model = models::sample();
    model.set("tokenizer.ggml.tokens", Value::array(texts.iter().map(String::as_str)));
    let as_i32 = |kind: u32| Value(5, kind.to_le_bytes().into());
    model.set("tokenizer.ggml.token_type", Value::array(kinds.into_iter().map(as_i32)));
    model
}

#[test]
fn llama_mtmd_cli_encodes_an_image_with_a_quantized_mmproj() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let pixels = (0..56 * 56 * 3).map(|index| (index % 251) as u8);
    let image: Vec<u8> = "P6 56 56 255\n".bytes().chain(pixels).collect();
    for ((projector, parts), file_type) in PROJECTORS.into_iter().zip(["Q8_0", "Q4_K", "Q5_1"]) {
        let scratch = folder_with(&mmproj(projector, parts));
        scratch.write("image.ppm", &image);
        language_model().write(&scratch.path("llm.gguf"));

        let output = quantize(&scratch, file_type);
        let quantized = output.tensors.iter().filter(|tensor| tensor.dtype.name == file_type);
        let in_block = BLOCK_LAYERS.map(|layer| format!("v.blk.0.{layer}.weight"));
        let in_projector = parts.iter().filter(|part| part.2).map(|part| part.0.to_owned());
        assert_eq!(
            quantized.map(|tensor| tensor.name.clone()).collect::<Vec<_>>(),
            in_block.into_iter().chain(in_projector).collect::<Vec<_>>()
        );

        let arguments = "-m llm.gguf --mmproj out.gguf --image image.ppm -p a -n 1 -t 1 -c 512
            --chat-template chatml";
        llama.run(&scratch, "llama-mtmd-cli", arguments).succeeds();
    }
}

#[test]
fn a_matrix_that_is_not_known_to_be_multiplied_keeps_its_type() {
    let spared = "mm.input_projection.weight resampler.query v.resample_query_768.weight
        v.sam.blk.0.attn.pos_h.weight a.blk.0.conv_dw.weight v.blk.0.not_invented_yet.weight";
    let layers = "a.blk.0.ffn_up_1.weight mm.2.weight v.deepstack.8.fc1.weight";
    let matrix = |name| Tensor::random(name, &[WIDTH, 16], F32, Texture::Ordinary);
    let mut tensors: Vec<_> =
        spared.split_whitespace().chain(layers.split(' ')).map(matrix).collect();
    tensors.push(Tensor::random("mm.0.weight", &[32, 32, 4, 4], F32, Texture::Ordinary));
    let scratch = folder_with(&model_of("clip", tensors));
    for file_type in ["Q8_0", "F16", "BF16"] {
        assert_eq!(Plan::of(&scratch, file_type).names_in(file_type).join(" "), layers);
    }
}
