//! Writes checkpoints whose weights lie on a format's grid, so that its definition gives the bytes.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::plan_model;
use crate::calibrate::Measuring;
use crate::container::checkpoint::testing::{TestTensor, write_checkpoint, write_safetensors};
use crate::container::checkpoint::{Checkpoint, Tensor, open_file, open_folder};
use crate::container::{Fault, Problem};
use crate::engine::{Crew, Gpus, Hardware};
use crate::error::Result;
use crate::format::scheme::Scheme;
use crate::format::{Codebook, Precision, Rtn};
use crate::io::{Keeping, Source};
use crate::layout::{CompressedTensors, Draft, Layout, Uptake};
use crate::loader::{Loader, Obstacle, QuantizedModel};
use crate::model::anatomy::{Anatomy, Restated, TensorKind};
use crate::recipe::CheckpointOptions;
use crate::recipe::checkpoint::Settings;

const QUERY: &str = "model.layers.0.self_attn.q_proj";

struct TestJob {
    folder: TempDir,
    source: Checkpoint,
}

impl TestJob {
    fn new(tensors: &[TestTensor]) -> Self {
        let folder = TempDir::new().unwrap();
        let config = json!({ "model_type": "llama" });
        let source = write_checkpoint(&folder.path().join("in"), config, tensors);
        Self { folder, source }
    }

    /// With one row of 128 weights in `QUERY`.
    fn of_row(value: impl Fn(usize) -> f32) -> Self {
        Self::new(&[TestTensor::new(&format!("{QUERY}.weight"), &[1, 128], value)])
    }

    fn settings(&self, type_name: &str, layout: Option<&str>) -> Settings {
        let options =
            CheckpointOptions { layout: layout.map(Into::into), ..CheckpointOptions::default() };
        Settings::new(&self.source, type_name, &options).unwrap()
    }

    fn output(&self) -> PathBuf {
        self.folder.path().join("out")
    }

    fn write(&self, settings: &Settings) -> Result<()> {
        let measuring = Measuring { gpu: None, on_progress: &|_| ControlFlow::Continue(()) };
        let work = plan_model(&self.source, settings, self.output(), None, measuring)?.work;
        let staging = work.stage(Keeping::Nothing, None)?;
        let gpus = Gpus::none();
        let crew = Crew::new(&Hardware::default(), &gpus);
        let mut run = crew.start();
        let filled = run.fill(&work.tasks, &staging.files, &|_| Ok(()), 0.0);
        work.commit(staging, filled.map(|()| run.finish())).map(drop)
    }

    fn quantize(&self, type_name: &str, layout: Option<&str>) -> Checkpoint {
        self.write(&self.settings(type_name, layout)).unwrap();
        open_folder(&self.output()).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.output().join(name)).unwrap()).unwrap()
    }
}

fn part<T: bytemuck::Pod>(model: &Checkpoint, module: &str, suffix: &str) -> Vec<T> {
    bytemuck::pod_collect_to_vec(model.tensor(&format!("{module}.{suffix}")).unwrap().data.bytes())
}

/// scale = absmax / 7.5, and a word holds eight codes q + 8, the first in its lowest bits.
#[test]
fn compressed_tensors_packs_int4_into_words() {
    let weights = [-15.0, -14.0, -2.0, 0.0, 2.0, 4.0, 6.0, 14.0];
    let output = TestJob::of_row(|index| weights[index % 8]).quantize("W4A16", None);
    assert_eq!(part::<u32>(&output, QUERY, "weight_packed"), [0xFBA9_8710; 16]);
    assert_eq!(part::<f32>(&output, QUERY, "weight_scale"), [2.0]);
    assert_eq!(part::<i64>(&output, QUERY, "weight_shape"), [1, 128]);
    assert_eq!(output.config["quantization_config"]["format"], "pack-quantized");
}

/// global scale = 448 × 6 / absmax, from the largest values of E4M3 and E2M1.
#[test]
fn a_fused_layer_shares_its_nvfp4_global_scale() {
    let modules = ["layers.0.q_proj", "layers.0.k_proj", "layers.0.o_proj", "layers.1.k_proj"];
    let absmaxes = [1.0, 4.0, 2.0, 8.0];
    let tensors: [_; 4] = std::array::from_fn(|index| {
        TestTensor::new(&format!("{}.weight", modules[index]), &[1, 16], |_| absmaxes[index])
    });
    let output = TestJob::new(&tensors).quantize("NVFP4", None);
    let scales = modules.map(|module| part::<f32>(&output, module, "weight_global_scale")[0]);
    assert_eq!(scales, [672.0, 672.0, 1344.0, 336.0]);
}

/// A block is 64 weights of the flattened matrix, and a byte has its first code in the high nibble.
#[test]
fn bitsandbytes_blocks_run_across_rows() {
    let levels = Codebook::Nf4.levels();
    let value = |index: usize| levels[index % 16] * (1 << (index / 64)) as f32;
    let job = TestJob::new(&[TestTensor::new(&format!("{QUERY}.weight"), &[4, 48], value)]);
    let output = job.quantize("nf4", None);
    let codes = [0x01, 0x23, 0x45, 0x67, 0x89, 0xAB, 0xCD, 0xEF].repeat(12);
    assert_eq!(part::<u8>(&output, QUERY, "weight"), codes);
    assert_eq!(part::<f32>(&output, QUERY, "weight.absmax"), [1.0, 2.0, 4.0]);
    let state = part(&output, QUERY, "weight.quant_state.bitsandbytes__nf4");
    assert_eq!(
        serde_json::from_slice::<Value>(&state).unwrap(),
        json!({ "quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [4, 48] })
    );
}

/// scale = absmax / 127, and a code is a byte in two's complement.
#[test]
fn ascend_labels_every_tensor_of_its_one_file() {
    let value = |index: usize| index as f32 / -2.0;
    let job = TestJob::new(&[
        TestTensor::new(&format!("{QUERY}.weight"), &[1, 128], value),
        TestTensor::weight_of("lm_head"),
    ]);
    let output = job.quantize("W8A16", Some("ascend"));
    assert_eq!(output.shards[0].name, "quant_model_weight_w8a16.safetensors");
    assert_eq!(part::<i8>(&output, QUERY, "weight"), Vec::from_iter((-127..=0).rev()));
    assert_eq!(part::<f32>(&output, QUERY, "weight_scale"), [0.5]);
    let labels = json!({
        "model_quant_type": "W8A16",
        format!("{QUERY}.weight"): "W8A16",
        format!("{QUERY}.weight_scale"): "W8A16",
        format!("{QUERY}.weight_offset"): "W8A16",
        "lm_head.weight": "FLOAT",
    });
    assert_eq!(job.json("quant_model_description_w8a16.json"), labels);
}

#[test]
fn each_part_stays_in_the_shard_of_its_weight_and_the_index_says_so() {
    let folder = TempDir::new().unwrap();
    let input = folder.path().join("in");
    fs::create_dir(&input).unwrap();
    write_safetensors(&input.join("a.safetensors"), &[TestTensor::weight_of("lm_head")]);
    write_safetensors(&input.join("b.safetensors"), &[TestTensor::weight_of("layers.0.fc1")]);
    let places =
        json!({ "lm_head.weight": "a.safetensors", "layers.0.fc1.weight": "b.safetensors" });
    let index = json!({ "weight_map": places }).to_string();
    fs::write(input.join("model.safetensors.index.json"), index).unwrap();
    let job = TestJob { source: open_folder(&input).unwrap(), folder };

    let output = job.quantize("FP8_DYNAMIC", None);
    let expected = json!({
        "metadata": { "total_size": 256 * 4 + 256 + 2 * 4 },
        "weight_map": {
            "layers.0.fc1.weight": "b.safetensors",
            "layers.0.fc1.weight_scale": "b.safetensors",
            "lm_head.weight": "a.safetensors",
        },
    });
    assert_eq!(job.json("model.safetensors.index.json"), expected);
    assert_eq!(output.tensor("layers.0.fc1.weight_scale").unwrap().shard, 1);
    assert_eq!(
        part::<f32>(&output, "lm_head", "weight"),
        part::<f32>(&job.source, "lm_head", "weight")
    );
}

#[test]
fn a_part_may_not_take_the_name_of_another_tensor() {
    let taken = format!("{QUERY}.weight_shape");
    let job = TestJob::new(&[TestTensor::weight_of(QUERY), TestTensor::new(&taken, &[1], |_| 0.0)]);
    let error = job.write(&job.settings("W4A16", None)).unwrap_err();
    assert_eq!(error.tensor(), Some(&*taken));
    assert!(!job.output().exists());
}

/// A layout unlike the built-in ones: it takes only embeddings and heads, and is one file.
struct Unusual;

impl Layout for Unusual {
    fn name(&self) -> &'static str {
        "unusual"
    }

    fn loaders(&self) -> &'static [&'static dyn Loader] {
        &[]
    }

    fn is_one_file(&self) -> bool {
        true
    }

    fn takes(&self, kind: TensorKind) -> Uptake {
        match kind {
            TensorKind::Embedding | TensorKind::Head => Uptake::ByDefault,
            _ => Uptake::Never,
        }
    }

    fn obstacle(&self, _: &Anatomy, _: &Tensor) -> Option<Obstacle> {
        None
    }

    fn restate<'a>(
        &self,
        _: &Anatomy<'a>,
        _: &dyn Fn(&Tensor) -> bool,
    ) -> Result<Option<Restated<'a>>, Fault> {
        Ok(None)
    }

    fn format(&self, scheme: Scheme, precision: Precision) -> Option<Rtn> {
        CompressedTensors.format(scheme, precision)
    }

    fn draft(&self, model: &QuantizedModel, timesteps: usize) -> Result<Draft, Problem> {
        CompressedTensors.draft(model, timesteps)
    }
}

#[test]
fn the_layout_alone_decides_the_kinds_and_the_files() {
    let job = TestJob::new(&["model.embed_tokens", QUERY, "lm_head"].map(TestTensor::weight_of));
    job.write(&Settings { layout: &Unusual, ..job.settings("W4A16", None) }).unwrap();
    let output = open_file(Arc::new(Source::open(&job.output()).unwrap())).unwrap();
    let is_packed = |module| output.tensor(&format!("{module}.weight_packed")).is_some();
    assert_eq!(["model.embed_tokens", QUERY, "lm_head"].map(is_packed), [true, false, true]);
}
