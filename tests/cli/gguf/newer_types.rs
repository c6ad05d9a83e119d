//! Q2_0 and F8_E4M3, which came after the peer's build.

use half::f16;

use super::cases::peer_output;
use super::fixtures::file::Gguf;
use super::fixtures::models::{self, FFN_UP, LLAMA, SHALLOW, Transformer};
use super::fixtures::tensor::{Dtype, F8_E4M3, F32, Q2_0, Tensor};
use super::fixtures::{assert_refused, folder_with, quantize};
use crate::support::needs;
use crate::support::weights::Random;

/// The blocks that ggml's `quantize_row_q2_0_ref` defines.
pub fn as_q2_0(source: &Tensor) -> Tensor {
    let mut data = Vec::new();
    for block in source.values().chunks(Q2_0.block_weights) {
        let absmax = block.iter().map(|x| x.abs()).fold(0.0, f32::max);
        let inverse = if absmax == 0.0 { 0.0 } else { absmax.recip() };
        // `round(x * inverse) + 1`, spelt out because MinGW's `roundf` takes 0.49999997 to 1.
        let code = |x: &f32| u8::from(x * inverse > -0.5) + u8::from(x * inverse >= 0.5);
        data.extend(f16::from_f32(absmax).to_le_bytes());
        let byte = |four: &[f32]| four.iter().rev().fold(0, |byte, x| byte * 4 + code(x));
        data.extend(block.chunks(4).map(byte));
    }
    Tensor { dtype: Q2_0, data, ..source.clone() }
}

/// The ordinary model, with random bytes of another type in [`FFN_UP`]. `mend` gets each block.
fn with_random_bytes(dtype: Dtype, mend: fn(&mut [u8])) -> Gguf {
    let (mut model, mut random) = (models::ordinary(), Random::named(dtype.name));
    let tensor = model.tensor_mut(FFN_UP);
    tensor.dtype = dtype;
    tensor.data = (0..tensor.byte_count()).map(|_| random.below(256) as u8).collect();
    tensor.data.chunks_mut(dtype.block_bytes).for_each(mend);
    model
}

fn with_every_finite_e4m3() -> Gguf {
    let model = with_random_bytes(F8_E4M3, |code| code[0] -= u8::from(code[0] & 0x7f == 0x7f));
    let codes = &model.tensor(FFN_UP).data;
    assert_eq!((0..=255).filter(|code| codes.contains(code)).count(), 254);
    model
}

/// Checks that [`FFN_UP`] converts as its values do.
fn assert_decodes(mut model: Gguf, flags: &str) {
    let scratch = folder_with(&model);
    let tensor = model.tensor_mut(FFN_UP);
    *tensor = Tensor::new(FFN_UP, &tensor.shape, F32, &tensor.values());
    let decoded = quantize(&scratch, &format!("F32 {flags}"));
    assert_eq!(decoded.tensor(FFN_UP).difference(tensor), None);
    for file_type in ["BF16", "Q4_K_M"] {
        let expected = quantize(&folder_with(&model), file_type);
        assert_eq!(quantize(&scratch, &format!("{file_type} {flags}")).difference(&expected), None);
    }
}

#[test]
fn the_q2_0_mix_is_that_of_tq2_0_with_other_blocks() {
    let source = LLAMA.build();
    let mut expected = Gguf::parse(&peer_output("llama/Plain/TQ2_0"));
    expected.set("general.file_type", 41);
    for tensor in expected.tensors.iter_mut().filter(|tensor| tensor.dtype.name == "TQ2_0") {
        *tensor = as_q2_0(source.tensor(&tensor.name));
    }
    for name in ["Q2_0", "41"] {
        assert_eq!(quantize(&folder_with(&source), name).difference(&expected), None);
    }
}

#[test]
fn q2_0_is_a_tensor_type_that_falls_back_to_q4_0() {
    // Only `ffn_down`, with rows of 192, has whole blocks.
    let source = Transformer { width: 96, ..SHALLOW }.build();
    let output = quantize(&folder_with(&source), "Q8_0 --tensor-type ffn_=q2_0");
    let down = "blk.0.ffn_down.weight";
    assert_eq!(output.tensor(down).difference(&as_q2_0(source.tensor(down))), None);
    assert_eq!(output.tensor(FFN_UP).dtype.name, "Q4_0");
}

#[test]
fn the_gpu_writes_q2_0_from_floats_and_from_e4m3() {
    let Some(_) = needs::adapters() else { return };
    let mut source = Transformer { width: 192, rows: 67, ..SHALLOW }.build();
    *source.tensor_mut(FFN_UP) = with_every_finite_e4m3().remove(FFN_UP);
    let scratch = folder_with(&source);
    scratch.requant("model.gguf out.gguf Q2_0 --pure --backend gpu").succeeds();
    for tensor in Gguf::parse(&scratch.read("out.gguf")).tensors {
        let source = source.tensor(&tensor.name);
        let expected = if source.shape.len() == 2 { &as_q2_0(source) } else { source };
        assert_eq!(tensor.difference(expected), None);
    }
}

#[test]
fn q2_0_is_read_like_any_block_type() {
    let model = with_random_bytes(Q2_0, |block| block[1] &= !0x40);
    assert_refused(&folder_with(&model), "Q8_0", "--allow-requantize");
    assert_decodes(model, "--allow-requantize");
}

#[test]
fn e4m3_is_read_like_any_float_and_its_scale_is_copied() {
    let mut model = with_every_finite_e4m3();
    let scale = Tensor::new("blk.0.ffn_up.scale", &[1], F32, &[0.001]);
    model.tensors.push(scale.clone());
    let scratch = folder_with(&model);
    assert_eq!(quantize(&scratch, "Q8_0").tensor(&scale.name).difference(&scale), None);
    assert_eq!(quantize(&scratch, "COPY").tensor(FFN_UP).difference(model.tensor(FFN_UP)), None);
    assert_decodes(model, "");
}

#[test]
fn a_nan_in_e4m3_is_refused() {
    let mut model = with_every_finite_e4m3();
    model.tensor_mut(FFN_UP).data[1000] = 0xff;
    for file_type in ["F16", "Q8_0"] {
        assert_refused(&folder_with(&model), file_type, FFN_UP);
    }
}
