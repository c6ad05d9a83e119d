use serde_json::json;
use tempfile::TempDir;

use super::Anatomy;
use super::kind::TensorKind;
use crate::container::checkpoint::testing::{TestTensor, write_checkpoint};

#[test]
fn a_matrix_has_the_kind_that_its_module_has_in_transformers() {
    let expected = [
        ("model.embed_tokens", TensorKind::Embedding),
        ("lm_head", TensorKind::Head),
        ("model.layers.0.self_attn.q_proj", TensorKind::Linear),
        ("model.layers.0.mlp.gate", TensorKind::Router),
        ("model.layers.0.mlp.experts.3.up_proj", TensorKind::Expert),
        ("model.layers.0.mlp.shared_experts.up_proj", TensorKind::Linear),
        ("model.layers.0.self_attn.indexer.wk", TensorKind::Indexer),
        ("model.layers.0.mamba.in_proj", TensorKind::Mamba),
        ("model.layers.0.mamba.x_proj", TensorKind::Mamba),
        ("model.layers.0.novel", TensorKind::UnknownMatrix),
        ("model.layers.61.eh_proj", TensorKind::MtpProjection),
        ("model.visual.blocks.0.attn.qkv", TensorKind::Tower),
        ("pooler.dense", TensorKind::OutsideLayers),
    ];
    let folder = TempDir::new().unwrap();
    let tensors = expected.map(|(module, _)| TestTensor::weight_of(module));
    let model = write_checkpoint(folder.path(), json!({}), &tensors);
    let anatomy = Anatomy::of(&model).unwrap();
    for (tensor, (module, kind)) in model.tensors.iter().zip(expected) {
        assert_eq!(anatomy.kind_of(tensor), kind, "{module}");
    }
}

#[test]
fn a_tower_that_is_the_whole_model_is_its_backbone() {
    let folder = TempDir::new().unwrap();
    let tensors = [TestTensor::weight_of("vision_model.encoder.layers.0.mlp.fc1")];
    let model = write_checkpoint(folder.path(), json!({}), &tensors);
    assert_eq!(Anatomy::of(&model).unwrap().kind_of(&model.tensors[0]), TensorKind::Linear);
}

/// transformers computes `gate, up = linear(x, gate_up_proj[expert]).chunk(2)`.
#[test]
fn fused_experts_are_split_into_gate_up_and_down() {
    let folder = TempDir::new().unwrap();
    let counting = |index| index as f32;
    let tensors = [
        TestTensor::new("layers.0.mlp.experts.gate_up_proj", &[2, 2, 3], counting),
        TestTensor::new("layers.0.mlp.experts.down_proj", &[2, 3, 1], counting),
    ];
    let model = write_checkpoint(folder.path(), json!({ "model_type": "mixtral" }), &tensors);
    let split = Anatomy::of(&model).unwrap().split_experts();
    assert_eq!(split.tensors.len(), 6);
    for (leaf, shape, values) in [
        ("w1", [1, 3], [6.0, 7.0, 8.0]),
        ("w3", [1, 3], [9.0, 10.0, 11.0]),
        ("w2", [3, 1], [3.0, 4.0, 5.0]),
    ] {
        let name = format!("layers.0.block_sparse_moe.experts.1.{leaf}.weight");
        let tensor = split.tensor(&name).unwrap();
        assert_eq!(tensor.shape, shape);
        assert_eq!(tensor.matrix().unwrap().read_all(&name).unwrap(), values);
    }
}
