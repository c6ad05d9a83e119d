//! What each layout tells its loaders, and what they answer. The exporter's tests check the bytes.

use fancy_regex::Regex;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::ascend::Ascend;
use super::bitsandbytes::BitsAndBytes;
use super::compressed_tensors::CompressedTensors;
use super::draft::Draft;
use super::interface::Layout;
use crate::container::Problem;
use crate::container::checkpoint::testing::{TestTensor, write_checkpoint};
use crate::format::scheme::{self, ActivationScale, Granularity, Number, Scheme, weights};
use crate::format::{Content, Precision};
use crate::loader::{Assignment, Quantized, QuantizedModel, Verdict, judge};
use crate::model::anatomy::Anatomy;

const W4A16: Scheme = weights(Number::Int(4), Granularity::Group(128));
const W8A16: Scheme = weights(Number::Int(8), Granularity::Group(128));
const NF4: Scheme = weights(Number::Normal(4), Granularity::Group(64));

const QUERY: &str = "model.layers.0.self_attn.q_proj";
const EXPERT: &str = "model.layers.0.mlp.experts.0.up_proj";

/// A module with a weight of `[2, 128]`, and the scheme that it gets, if any.
type TestModule = (&'static str, Option<Scheme>);

struct LayoutJob {
    layout: &'static dyn Layout,
    config: Value,
    scheme: Scheme,
    modules: Vec<TestModule>,
}

impl LayoutJob {
    fn new(layout: &'static dyn Layout, model_type: &str, modules: &[TestModule]) -> Self {
        let config = json!({ "model_type": model_type });
        Self { layout, config, scheme: scheme::UNCHANGED, modules: modules.into() }
    }

    fn with_model<T>(&self, visit: impl FnOnce(&QuantizedModel) -> T) -> T {
        let folder = TempDir::new().unwrap();
        let tensors: Vec<_> =
            self.modules.iter().map(|(module, _)| TestTensor::weight_of(module)).collect();
        let model = write_checkpoint(folder.path(), self.config.clone(), &tensors);
        let mut assignments = Vec::new();
        for (tensor, (_, scheme)) in model.tensors.iter().zip(&self.modules) {
            let to = scheme.map(|scheme| {
                let format = self.layout.format(scheme, Precision::F32).unwrap();
                Quantized { type_name: "TYPE", scheme, format }
            });
            assignments.push(Assignment { tensor, to, cast: None, is_users_choice: false });
        }
        let anatomy = &Anatomy::of(&model).unwrap();
        visit(&QuantizedModel { anatomy, type_name: "TYPE", scheme: self.scheme, assignments })
    }

    /// For three steps of a diffusion.
    fn draft(&self) -> Result<Draft, Problem> {
        self.with_model(|model| self.layout.draft(model, 3))
    }

    fn quantization_config(&self) -> Value {
        self.draft().unwrap().files.config["quantization_config"].to_standard()
    }

    fn verdict(&self) -> Result<Verdict, Problem> {
        self.with_model(|model| judge(model, self.layout.loaders()))
    }
}

/// Each part of a quantized `QUERY`, as "suffix dtype shape".
fn parts(layout: &'static dyn Layout, scheme: Scheme) -> Vec<String> {
    let draft = LayoutJob::new(layout, "llama", &[(QUERY, Some(scheme))]).draft().unwrap();
    let headers = draft.tensors[0].parts.iter().map(|part| &part.header);
    headers
        .map(|header| {
            format!("{} {} {:?}", &header.name[QUERY.len() + 1..], header.dtype, header.shape)
        })
        .collect()
}

/// Whether one of the patterns matches, as by Python's `re.match`.
fn matches(patterns: &Value, name: &str) -> bool {
    patterns.as_array().unwrap().iter().any(|pattern| {
        let pattern = pattern.as_str().unwrap().trim_start_matches("re:");
        Regex::new(&format!("^(?:{pattern})")).unwrap().is_match(name).unwrap()
    })
}

#[test]
fn compressed_tensors_has_the_parameters_of_each_compressor() {
    assert_eq!(
        parts(&CompressedTensors, W4A16.asymmetric()),
        [
            "weight_packed I32 [2, 16]",
            "weight_scale F32 [2, 1]",
            "weight_shape I64 [2]",
            "weight_zero_point I32 [1, 1]"
        ]
    );
    assert_eq!(
        parts(&CompressedTensors, weights(scheme::E2M1, Granularity::TensorGroup(16))),
        ["weight_packed U8 [2, 64]", "weight_scale F8_E4M3 [2, 8]", "weight_global_scale F32 [1]"]
    );
    let fp8 = weights(scheme::E4M3, Granularity::Tensor).and(scheme::E4M3, ActivationScale::Static);
    assert_eq!(
        parts(&CompressedTensors, fp8),
        ["weight F8_E4M3 [2, 128]", "weight_scale F32 [1]", "input_scale F32 [1]"]
    );
}

#[test]
fn a_config_group_claims_exactly_its_modules_under_every_loaders_names() {
    let job = LayoutJob::new(
        &CompressedTensors,
        "llama",
        &[
            (QUERY, Some(W4A16)),
            ("model.layers.0.mlp.down_proj", Some(W8A16)),
            ("model.layers.1.mlp.down_proj", Some(W4A16)),
            ("model.layers.2.mlp.down_proj", None),
            ("vision_tower.layers.0.self_attn.q_proj", None),
        ],
    );
    let config = job.quantization_config();
    let bits_of = |name: &str| -> Vec<u64> {
        let groups = config["config_groups"].as_object().unwrap().values();
        groups
            .filter(|group| matches(&group["targets"], name) && !matches(&config["ignore"], name))
            .map(|group| group["weights"]["num_bits"].as_u64().unwrap())
            .collect()
    };
    assert_eq!(bits_of(QUERY), [4]);
    assert_eq!(bits_of("language_model.model.layers.0.self_attn.qkv_proj"), [4]);
    assert_eq!(bits_of("model.layers.0.mlp.down_proj"), [8]);
    assert_eq!(bits_of("model.layers.1.mlp.down_proj"), [4]);
    for float in
        ["model.layers.2.mlp.down_proj", "model.vision_tower.layers.0.self_attn.q_proj", "lm_head"]
    {
        assert!(bits_of(float).is_empty(), "{float}");
    }
}

#[test]
fn bitsandbytes_skips_every_module_that_is_not_quantized() {
    let kept = "model.layers.0.mlp.down_proj";
    let job = LayoutJob::new(&BitsAndBytes, "llama", &[(QUERY, Some(NF4)), (kept, None)]);
    let skipped = &job.quantization_config()["llm_int8_skip_modules"];
    assert!(!matches(skipped, QUERY));
    for float in [kept, "lm_head", "a.module.that.the.file.lacks"] {
        assert!(matches(skipped, float), "{float}");
    }
}

#[test]
fn a_module_that_diffusers_cannot_skip_alone_is_refused() {
    let modules = [("proj_out", None), ("blocks.0.proj_out", Some(NF4))];
    let config = json!({ "_class_name": "FluxTransformer2DModel" });
    let job = LayoutJob { config, ..LayoutJob::new(&BitsAndBytes, "", &modules) };
    assert!(job.draft().err().unwrap().contains("'blocks.0.proj_out'"));
}

#[test]
fn ascend_has_static_scales_for_each_timestep() {
    let int8 = weights(Number::Int(8), Granularity::Channel);
    assert_eq!(
        parts(&Ascend, int8.and(Number::Int(8), ActivationScale::StaticPerStep)),
        [
            "weight I8 [2, 128]",
            "weight_scale F32 [2, 1]",
            "weight_offset F32 [2, 1]",
            "input_scale F32 [3, 1]",
            "input_offset F32 [3, 1]",
            "deq_scale F32 [3, 2]",
            "quant_bias I32 [3, 2]"
        ]
    );
}

#[test]
fn ascend_rotates_queries_and_keys_without_changing_their_products() {
    const HEAD: usize = 12;
    let job = LayoutJob {
        config: json!({ "head_dim": HEAD }),
        scheme: Scheme { attention: Some(scheme::E4M3), ..scheme::UNCHANGED },
        ..LayoutJob::new(&Ascend, "", &[(QUERY, None)])
    };
    let draft = job.draft().unwrap();
    let [_, of_queries, of_keys] = &draft.tensors[0].parts[..] else { panic!("two rotations") };
    let [of_queries, of_keys] = [of_queries, of_keys].map(|part| match &part.content {
        Content::Bytes(bytes) => bytemuck::pod_collect_to_vec::<u8, f32>(bytes),
        _ => panic!("a rotation is known while planning"),
    });
    for (i, query_row) in of_queries.chunks(HEAD).enumerate() {
        // 12 is three blocks of four.
        assert_eq!(query_row.iter().filter(|value| value.abs() == 0.5).count(), 4);
        for (j, key_row) in of_keys.chunks(HEAD).enumerate() {
            let product: f32 = query_row.iter().zip(key_row).map(|(q, k)| q * k).sum();
            assert_eq!(product, if i == j { 1.0 } else { 0.0 });
        }
    }
}

/// As the sweeps in tests/support have found them.
#[test]
fn only_the_programs_that_load_an_output_are_named() {
    let loaders = |layout, model_type, module, scheme| {
        let verdict = LayoutJob::new(layout, model_type, &[(module, Some(scheme))]).verdict();
        verdict.map(|verdict| verdict.loaders)
    };
    let layout = &CompressedTensors;
    assert_eq!(loaders(layout, "llama", QUERY, W4A16).unwrap(), ["transformers", "vLLM"]);
    assert_eq!(loaders(layout, "bloom", QUERY, W4A16).unwrap(), ["transformers"]);
    assert_eq!(loaders(layout, "qwen3_moe", EXPERT, W4A16.asymmetric()).unwrap(), ["vLLM"]);
    assert!(loaders(layout, "novel", QUERY, W4A16).unwrap().is_empty());
    assert!(loaders(layout, "t5", QUERY, W4A16).unwrap_err().contains("FP8_DYNAMIC"));
    assert_eq!(loaders(&BitsAndBytes, "llama", QUERY, NF4).unwrap(), ["transformers"]);
    assert!(loaders(&BitsAndBytes, "falcon", QUERY, NF4).is_err());
}
