//! The library, used as a program outside the crate uses it.
//!
//! Types are spelt out and every public item is named, so that a change which would break such a
//! program fails to compile here. Add to this file when the API grows, and take nothing out.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::ControlFlow::{Break, Continue};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use requant::{
    ActivationScale, Activations, Backend, Benchmark, ChatFrame, ComparedTensor, Comparison,
    Contents, Data, Device, Difference, Effort, Error, ErrorKind, GeneratedFile, Granularity,
    Hardware, HtmlFile, LeftAlone, Linear, Measurement, Method, Model, Mtp, Nodes, Number, Options,
    Outcome, Output, Override, Plan, PlannedTensor, Pooling, Progress, Provenance, Result,
    RunMemory, Scheme, Seconds, Skipped, Stage, StoredTensor, Task, TypeInfo, TypeTotal, Weights,
};
use serde_json::json;
use tempfile::{TempDir, tempdir};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/tiny-llama-bf16.gguf");
const FFN_UP: &str = "blk.0.ffn_up.weight";

fn cpu() -> Hardware {
    let mut hardware = Hardware::default();
    hardware.backend = Backend::Cpu;
    hardware.threads = NonZeroUsize::new(2);
    hardware
}

/// A plan that writes the sample to `out.gguf` in a new folder.
fn plan_sample(types: &str, options: &Options) -> Result<(Plan, TempDir)> {
    let folder = tempdir().unwrap();
    let plan = Model::open(SAMPLE)?.plan(types, Some(&folder.path().join("out.gguf")), options)?;
    Ok((plan, folder))
}

fn run(plan: &Plan) -> Result<Outcome> {
    plan.run(&cpu(), |_| Continue(()))
}

fn is_empty(folder: &TempDir) -> bool {
    folder.path().read_dir().unwrap().next().is_none()
}

#[test]
fn a_run_writes_what_its_plan_foretold_and_reports_its_progress() -> Result<()> {
    let mut options = Options::default();
    options.tensor_types.push(Override::Item("ffn_up=Q8_0".into()));
    let (plan, folder) = plan_sample("q4_k_m", &options)?;
    assert!(is_empty(&folder) && plan.warnings().is_empty());
    let [output] = plan.outputs() else { panic!("one type has one output") };
    assert_eq!((&*output.type_name, output.recipe.as_deref()), ("Q4_K_M", Some("llama.cpp")));
    let tensor = output.tensors.iter().find(|it| it.name == FFN_UP).unwrap();
    assert_eq!((&*tensor.from, &*tensor.to, tensor.quantized), ("BF16", "Q8_0", true));
    assert_eq!((&tensor.shape[..], tensor.bytes), (&[256, 256][..], 256 * 256 / 32 * 34));

    let reports = Mutex::new(Vec::new());
    let outcome = plan.run(&cpu(), |Progress { done, total, .. }| {
        reports.lock().unwrap().push((done, total));
        Continue(())
    })?;
    let (done, total) = reports.into_inner().unwrap().into_iter().max().unwrap();
    assert!(done > 0 && done == total);
    assert_eq!((outcome.backend, outcome.device, outcome.resumed_bytes), ("cpu", None, 0));

    assert_eq!(output.path.metadata().unwrap().len(), output.bytes);
    let stored = Model::open(&output.path)?.inspect().tensors.into_iter();
    let planned = output.tensors.iter().map(|it| (it.name.clone(), it.to.clone(), it.bytes));
    assert!(stored.map(|it| (it.name, it.type_name, it.bytes)).eq(planned));
    Ok(())
}

#[test]
fn a_cancelled_run_leaves_nothing_and_its_plan_can_run_again() -> Result<()> {
    let (plan, folder) = plan_sample("Q8_0", &Options::default())?;
    assert!(matches!(plan.run(&cpu(), |_| Break(())), Err(Error::Interrupted)));
    assert!(is_empty(&folder));
    run(&plan)?;
    assert!(folder.path().join("out.gguf").is_file());
    Ok(())
}

#[test]
fn a_resumable_run_goes_on_where_it_was_cancelled() -> Result<()> {
    let mut options = Options::default();
    let (calm, _calm_folder) = plan_sample("Q4_0", &options)?;
    run(&calm)?;
    options.resume = true;
    let (plan, _folder) = plan_sample("Q4_0", &options)?;
    let halfway = |it: Progress| if it.done > it.total / 2 { Break(()) } else { Continue(()) };
    assert!(matches!(plan.run(&cpu(), halfway), Err(Error::Interrupted)));
    assert!(run(&plan)?.resumed_bytes > plan.outputs()[0].bytes / 3);
    let [resumed, expected] = [plan, calm].map(|it| fs::read(&it.outputs()[0].path).unwrap());
    assert!(resumed == expected);
    Ok(())
}

#[test]
fn several_types_go_into_a_folder_and_compare_by_their_width() -> Result<()> {
    let (model, folder) = (Model::open(SAMPLE)?, tempdir().unwrap());
    let mut options = Options::default();
    options.pure = true;
    let plan = model.plan_into("Q4_0,Q8_0", folder.path(), &options)?;
    run(&plan)?;
    let error = |name: &str| -> Result<f64> {
        let quantized = Model::open(folder.path().join(format!("tiny-llama-{name}.gguf")))?;
        let comparison = model.compare(&quantized, None)?;
        assert!(comparison.skipped.is_empty() && comparison.bytes == quantized.bytes());
        assert_eq!(comparison.tensors[0].type_name, name);
        Ok(comparison.overall.relative_rms)
    };
    // Their steps are an eighth and a 127th of a block's largest magnitude.
    assert!((14.0..18.0).contains(&(error("Q4_0")? / error("Q8_0")?)));
    assert_eq!(model.compare(&model, None)?.overall.largest, 0.0);
    Ok(())
}

#[test]
fn a_model_predicts_as_itself_and_its_quantized_form_does_not() -> Result<()> {
    let (plan, folder) = plan_sample("Q4_0", &Options::default())?;
    run(&plan)?;
    let text = folder.path().join("text");
    fs::write(&text, "A block has a scale. ".repeat(20)).unwrap();
    let mut options = Options::default();
    (options.context, options.chunks) = (Some(32), Some(2));
    let others = [Model::open(SAMPLE)?, Model::open(&plan.outputs()[0].path)?];
    let found: Vec<requant::Predictions> =
        Model::open(SAMPLE)?.compare_predictions(&others, &text, &options, &Hardware::default())?;
    assert_eq!((found[0].kld, found[0].top1, found[0].tokens), (0.0, 1.0, 30));
    assert_eq!(found[0].perplexity, found[1].source_perplexity);
    // The sample is so sure of its top token that any KLD is lost in rounding.
    assert!(found[1].kld_p99.max(found[1].kld_standard_error) < 1e-3);
    assert!((found[1].perplexity / found[1].source_perplexity - 1.0).abs() > 0.01);
    Ok(())
}

#[test]
fn the_best_effort_needs_no_text_and_scores_its_output() -> Result<()> {
    let mut options = Options::default();
    (options.effort, options.context, options.chunks) = (Effort::Best, Some(32), Some(8));
    let folder = tempdir().unwrap();
    let plan = Model::open(SAMPLE)?.plan("Q4_0,Q8_0", Some(folder.path()), &options)?;
    assert!(plan.seconds(&cpu())?.is_some_and(|seconds| seconds > 0.0));
    let Outcome { held_out, other_text, uncalibrated, .. } = run(&plan)?;
    assert!(matches!((&other_text[..], &uncalibrated[..]), ([Some(_), Some(_)], [None, None])));
    let [Some(coarse), Some(fine)] = &held_out[..] else { panic!("{held_out:?}") };
    let off = |it: &requant::Predictions| (it.perplexity / it.source_perplexity).ln().abs();
    assert!(coarse.tokens == 15 && off(coarse) > off(fine), "{held_out:?}");
    Ok(())
}

#[test]
fn the_progress_of_a_calibration_counts_its_work_and_not_its_bytes() -> Result<()> {
    let mut options = Options::default();
    (options.effort, options.context, options.chunks) = (Effort::Best, Some(32), Some(2));
    // Each type has a student of its own, and so runs the layers again.
    let folder = tempdir().unwrap();
    let plan = Model::open(SAMPLE)?.plan("Q4_0,Q5_0", Some(folder.path()), &options)?;
    let reports = Mutex::new(Vec::new());
    plan.run(&cpu(), |progress| {
        reports.lock().unwrap().push(progress);
        Continue(())
    })?;
    let reports = reports.into_inner().unwrap();
    let share = |progress: &Progress| progress.done as f64 / progress.total as f64;
    let judging = reports.iter().find(|progress| progress.stage == Stage::Comparing).unwrap();
    assert!((0.1..0.99).contains(&share(judging)), "{judging:?}");
    assert_eq!(reports.last().map(share), Some(1.0));
    assert!(reports.iter().all(|progress| progress.expected_seconds.is_none()));
    Ok(())
}

#[test]
fn inspect_lists_what_the_sample_was_written_with() -> Result<()> {
    let contents = Model::open(SAMPLE)?.inspect();
    assert_eq!((contents.container, contents.bytes), ("gguf", fs::metadata(SAMPLE).unwrap().len()));
    let metadata: BTreeMap<&str, String> = contents.metadata().collect();
    assert_eq!(metadata["general.architecture"], r#""llama""#);
    let totals: Vec<_> = contents.types.iter().map(|it| (&*it.type_name, it.tensors)).collect();
    assert_eq!(totals, [("BF16", 16), ("F32", 5)]);
    Ok(())
}

#[test]
fn an_imatrix_is_measured_and_then_used() -> Result<()> {
    let (model, folder) = (Model::open(SAMPLE)?, tempdir().unwrap());
    let [text, imatrix] = ["text", "imatrix.gguf"].map(|name| folder.path().join(name));
    fs::write(&text, "Sphinx of black quartz, judge my vow.").unwrap();
    let mut options = Options::default();
    options.calibration = Some(text);
    run(&model.plan_imatrix(&imatrix, &options)?)?;

    let mut options = Options::default();
    (options.imatrix, options.effort) = (Some(imatrix.clone()), Effort::High);
    let (plan, _folder) = plan_sample("Q4_0", &options)?;
    run(&plan)?;
    let comparison = model.compare(&Model::open(&plan.outputs()[0].path)?, Some(&imatrix))?;
    let tensor = comparison.tensors.iter().find(|it| it.name == FFN_UP).unwrap();
    assert_eq!((tensor.layer(), tensor.kind().as_deref()), (Some(0), Some("blk.*.ffn_up")));
    assert!(tensor.difference.weighted.is_some_and(|error| error > 0.0 && error < 0.2));
    Ok(())
}

#[test]
fn a_checkpoint_tells_its_layout_and_scheme() -> Result<()> {
    let folder = tempdir().unwrap();
    let [input, output] = ["model.safetensors", "out"].map(|name| folder.path().join(name));
    let data: Vec<u8> = (0..64u8).flat_map(|it| f32::from(it).to_le_bytes()).collect();
    let entry = json!({ "dtype": "F32", "shape": [2, 32], "data_offsets": [0, data.len()] });
    let header = json!({ "layers.0.q_proj.weight": entry }).to_string().into_bytes();
    fs::write(&input, [(header.len() as u64).to_le_bytes().into(), header, data].concat()).unwrap();

    let mut options = Options::default();
    (options.block_size, options.asymmetric) = (Some(16), true);
    let plan = Model::open(&input)?.plan("W4A8", Some(&output), &options)?;
    let Output { layout, scheme: Some(scheme), .. } = plan.outputs()[0] else {
        panic!("no scheme")
    };
    assert_eq!(layout, Some("compressed-tensors"));
    let Linear::WeightsAndActivations(weights, activations) = scheme.linear else {
        panic!("{scheme}")
    };
    assert_eq!((scheme.weights(), scheme.activations()), (Some(weights), Some(activations)));
    let Weights { format, granularity, symmetric, method, .. } = weights;
    assert_eq!((format, granularity), (Number::Int(4), Granularity::Group(16)));
    assert_eq!((symmetric, method, scheme.weight_bits()), (false, Method::Rounding, Some(4)));
    assert_eq!((activations.format.bits(), activations.scale), (8, ActivationScale::PerToken));
    run(&plan)?;
    assert_eq!(Model::open(&output)?.inspect().container, "safetensors");
    Ok(())
}

#[test]
fn types_are_found_by_any_of_their_names() -> Result<()> {
    assert!(requant::is_type("q4_k_m,W4A16") && !requant::is_type("model.gguf"));
    // llama-quantize's number for it.
    let [info] = &requant::types(Some("7"))?[..] else { panic!("a number has one meaning") };
    assert_eq!((&*info.name, info.bits_per_weight, info.weight_bits), ("Q8_0", Some(8.5), Some(8)));
    assert_eq!(requant::types(Some("W4A16_GPTQ"))?[0].scheme.data(), Data::Moments);
    let all = requant::types(None)?;
    for container in ["gguf", "onnx", "safetensors"] {
        assert!(all.iter().any(|info| info.containers.contains(&container)));
    }
    Ok(())
}

#[test]
fn a_slice_is_encoded_as_ggml_defines_it() -> Result<()> {
    // x = d · (q − 8), where d = 1 is an f16 and byte i holds the codes i and i + 16.
    let weights: Vec<f32> = (0..32u8).map(|it| f32::from(it % 16) - 8.0).collect();
    let block: Vec<u8> = [0x00, 0x3c].into_iter().chain((0..16).map(|q| q | q << 4)).collect();
    assert_eq!(requant::encode("Q4_0", &weights, 32, None)?, block);
    assert_eq!(requant::encode("Q4_0", &weights, 32, Some(&[1.0; 32]))?.len(), block.len());
    Ok(())
}

#[test]
fn a_benchmark_measures_the_named_format() -> Result<()> {
    let benchmark = requant::bench(&["F16".into()], Some(1), &cpu())?;
    assert_eq!((benchmark.threads, benchmark.device), (2, None));
    assert_eq!(benchmark.results[0].type_name, "F16");
    Ok(())
}

#[test]
fn measuring_reports_its_stage_and_can_be_cancelled() -> Result<()> {
    let mut options = Options::default();
    options.target_bpw = Some(5.0);
    let stop =
        |it: Progress| if it.stage == Stage::TryingFormats { Break(()) } else { Continue(()) };
    let model = Model::open(SAMPLE)?.with_progress(stop);
    assert!(matches!(model.plan("auto", None, &options), Err(Error::Interrupted)));
    Ok(())
}

#[test]
fn a_thread_limit_holds_while_planning_and_comparing() -> Result<()> {
    static THREADS: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let note_pool = |_| {
        THREADS.lock().unwrap().push(rayon::current_num_threads());
        Continue(())
    };
    let model = Model::open(SAMPLE)?.with_hardware(Hardware::default());
    let model = model.with_threads(NonZeroUsize::MIN).with_progress(note_pool);
    let mut options = Options::default();
    options.target_bpw = Some(5.0);
    let wide_pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    wide_pool.install(|| model.plan("auto", None, &options).and(model.compare(&model, None)))?;
    let threads = THREADS.lock().unwrap();
    assert!(threads.len() > 20 && threads.iter().all(|&count| count == 1), "{threads:?}");
    Ok(())
}

/// A safetensors file of F32 matrices, each of which has one value throughout.
fn write_matrices(path: &Path, matrices: &[(&str, [usize; 2], f32)]) {
    let mut header = serde_json::Map::new();
    let mut data = Vec::new();
    for &(name, shape, value) in matrices {
        let start = data.len();
        data.extend(value.to_le_bytes().repeat(shape[0] * shape[1]));
        let offsets = [start, data.len()];
        let entry = json!({ "dtype": "F32", "shape": shape, "data_offsets": offsets });
        header.insert(name.into(), entry);
    }
    let header = serde_json::to_vec(&header).unwrap();
    fs::write(path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()).unwrap();
}

#[test]
fn adapters_come_from_the_model_and_from_the_options() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    write_matrices(&path("base.safetensors"), &[("q_proj.weight", [4, 32], 1.0)]);
    fs::create_dir(path("adapter")).unwrap();
    fs::write(path("adapter/adapter_config.json"), r#"{"r": 2, "lora_alpha": 1}"#).unwrap();
    let factors = [("q_proj.lora_A.weight", [2, 32], 3.0), ("q_proj.lora_B.weight", [4, 2], 1.0)];
    write_matrices(&path("adapter/adapter_model.safetensors"), &factors);

    let base = || Model::open(path("base.safetensors"));
    let mut options = Options::default();
    options.lora = Some(path("adapter"));
    let plan = base()?.with_lora(path("adapter")).plan("F16", Some(&path("out")), &options)?;
    let mut hardware = Hardware::default();
    hardware.backend = Backend::Cpu;
    plan.run(&hardware, |_| Continue(()))?;

    // Each merge adds α/r · B A = 1/2 · 2 · 3.
    let twice_merged = Model::open(path("out"))?;
    assert_eq!(base()?.compare(&twice_merged, None)?.overall.largest, 6.0);
    let once_merged = base()?.with_lora(path("adapter"));
    assert_eq!(once_merged.compare(&twice_merged, None)?.overall.largest, 3.0);
    Ok(())
}

#[test]
fn messages_name_the_fields_of_options_and_no_flags() -> Result<()> {
    let mut options = Options::default();
    options.tensor_types =
        ["ffn_up=Q8_0", "absent=Q8_0"].map(|it| Override::Item(it.into())).into();
    let (plan, _folder) = plan_sample("Q4_0", &options)?;
    let tensor = plan.outputs()[0].tensors.iter().find(|it| it.name == FFN_UP).unwrap();
    options.per_channel = true;
    let refusal = plan_sample("Q4_0", &options).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Usage);
    for (message, field) in [
        (&plan.warnings()[0], "`Options::tensor_types`"),
        (&tensor.reason, "`Options::tensor_types`"),
        (&refusal.to_string(), "`Options::per_channel`"),
    ] {
        assert!(message.contains(field) && !message.contains("--"), "{message}");
    }
    Ok(())
}

#[test]
fn a_plan_saves_its_recipe_without_running() -> Result<()> {
    let recipes = tempdir().unwrap();
    let path = recipes.path().join("mix.toml");
    let mut options = Options::default();
    options.save_recipe = Some(path.clone());
    let (plan, folder) = plan_sample("Q8_0", &options)?;
    plan.save_recipe()?;
    assert!(fs::read_to_string(path).unwrap().contains("Q8_0") && is_empty(&folder));
    Ok(())
}

#[test]
fn a_plan_knows_its_memory_and_spares_protected_files() -> Result<()> {
    let (mut plan, _folder) = plan_sample("Q8_0", &Options::default())?;
    assert!((256 * 256..1 << 20).contains(&plan.memory(&cpu())));
    plan.check(&cpu())?;
    run(&plan)?;
    let output = plan.outputs()[0].path.clone();
    plan.protect(Model::open(&output)?.paths());
    let error = run(&plan).unwrap_err();
    assert_eq!(
        (error.kind(), error.path(), error.tensor()),
        (ErrorKind::Write, Some(&*output), None)
    );
    Ok(())
}

#[test]
fn a_page_replaces_only_a_page() -> Result<()> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("report");
    for html in ["<!doctype html>first", "<!doctype html>second"] {
        HtmlFile::new(&path)?.write(html)?;
        assert_eq!(fs::read_to_string(&path).unwrap(), html);
    }
    assert!(matches!(HtmlFile::new(SAMPLE), Err(Error::Write { .. })));
    Ok(())
}

#[test]
fn each_failure_has_its_variant() {
    let folder = tempdir().unwrap();
    let (file, options) = (folder.path().join("file"), Options::default());
    let Err(Error::Read { path, cause, .. }) = Model::open(&file) else { panic!("it is missing") };
    assert_eq!((&path, cause.kind()), (&file, io::ErrorKind::NotFound));

    fs::write(&file, &fs::read(SAMPLE).unwrap()[..1000]).unwrap();
    let Err(Error::Input { path, problem, .. }) = Model::open(&file) else { panic!("it is cut") };
    assert!(path == file && problem.contains("truncated"), "{problem}");

    let plan = Model::open(SAMPLE).unwrap().plan("Q8_0", Some(&file.join("out.gguf")), &options);
    let Err(Error::Write { path, .. }) = plan.and_then(|it| run(&it)) else { panic!("no folder") };
    assert!(path.starts_with(&file));

    assert!(matches!(plan_sample("Q9_0", &options), Err(Error::Usage(it)) if it.contains("Q9_0")));
    assert!(matches!(requant::encode("Q8_0", &[0.0; 31], 31, None), Err(Error::Usage(_))));

    let mut hardware = Hardware::default();
    (hardware.backend, hardware.device) = (Backend::Gpu, Some("no such adapter".into()));
    let result = plan_sample("Q8_0", &options).unwrap().0.run(&hardware, |_| Continue(()));
    assert!(matches!(result, Err(Error::Gpu(_))), "{result:?}");
}

/// Compiles only while each of these structs has these fields, of these types.
macro_rules! fields {
    ($($name:ident { $($field:ident: $type:ty),+ })+) => {
        $(const _: fn($name) = |it| { $(let _: $type = it.$field;)+ };)+
    };
}

fields! {
    Options {
        tensor_types: Vec<Override>, resume: bool, effort: Effort, calibration: Option<PathBuf>,
        tokenizer: Option<PathBuf>, chunks: Option<usize>, context: Option<usize>, stats: Option<PathBuf>,
        parse_special: bool,
        imatrix: Option<PathBuf>, pure: bool, recipe: Option<PathBuf>, allow_requantize: bool,
        leave_output_tensor: bool, output_tensor_type: Option<String>,
        token_embedding_type: Option<String>, include_weights: Vec<String>,
        exclude_weights: Vec<String>, prune_layers: Vec<usize>, keep_split: bool,
        split_max_size: Option<u64>, override_kv: Vec<String>, target_size: Option<u64>,
        target_bpw: Option<f64>, save_recipe: Option<PathBuf>, block_size: Option<usize>,
        include: Vec<String>, exclude: Vec<String>, layout: Option<String>, per_channel: bool,
        asymmetric: bool, symmetric: bool, accuracy_level: Option<u8>, ops: Vec<String>,
        per_tensor: bool, reduce_range: bool, signed_weights: bool, qdq: bool, external_data: bool,
        lora: Option<PathBuf>, pre_tokenizer: Option<String>, family: Option<String>,
        mmproj: Option<String>, mtp: Option<Mtp>, pooling: Option<Pooling>
    }
    Hardware { backend: Backend, device: Option<String>, threads: Option<NonZeroUsize> }
    Progress {
        done: u64, total: u64, stage: Stage, expected_seconds: Option<f64>,
        later_seconds: Option<f64>
    }
    Outcome {
        backend: &'static str, device: Option<String>, redone_on_cpu: u64, resumed_bytes: u64,
        stages: Seconds, warnings: Vec<String>
    }
    Seconds { read: f64, upload: f64, kernel: f64, download: f64, write: f64 }
    Output {
        path: PathBuf, type_name: String, recipe: Option<String>, layout: Option<&'static str>,
        scheme: Option<Scheme>, calibration_tokens: Option<usize>, bytes: u64,
        bits_per_weight: f64, tensors: Vec<PlannedTensor>, nodes: Option<Nodes>,
        predicted_kld: Option<f64>, notes: Vec<String>, companion: Option<&'static str>
    }
    PlannedTensor {
        name: String, shape: Vec<usize>, from: String, to: String, quantized: bool, bytes: u64,
        reason: String
    }
    Nodes {
        before: BTreeMap<String, usize>, after: BTreeMap<String, usize>, left_alone: Vec<LeftAlone>
    }
    LeftAlone { name: String, op: String, reason: String }
    Contents {
        container: &'static str, bytes: u64, bits_per_weight: f64, types: Vec<TypeTotal>,
        tensors: Vec<StoredTensor>
    }
    StoredTensor { name: String, shape: Vec<usize>, type_name: String, bytes: u64 }
    TypeTotal { type_name: String, tensors: usize, weights: u64, bytes: u64 }
    Comparison {
        bytes: u64, bits_per_weight: f64, overall: Difference, tensors: Vec<ComparedTensor>,
        skipped: Vec<Skipped>
    }
    ComparedTensor {
        name: String, node: Option<String>, shape: Vec<usize>, type_name: String,
        difference: Difference
    }
    Difference { relative_rms: f64, largest: f64, cosine: f64, weighted: Option<f64> }
    Skipped { name: String, reason: &'static str }
    TypeInfo {
        name: String, containers: Vec<&'static str>, layouts: Vec<&'static str>,
        bits_per_weight: Option<f64>, weight_bits: Option<u8>, weight_only: bool,
        aliases: Vec<String>, needs_imatrix: bool, description: String, scheme: Scheme,
        typical_bits_per_weight: Option<f64>
    }
    Scheme { linear: Linear, attention: Option<Number> }
    Weights { format: Number, granularity: Granularity, symmetric: bool, method: Method }
    Activations { format: Number, scale: ActivationScale }
    Device {
        index: usize, name: String, api: String, kind: &'static str, driver: String,
        self_test_passed: bool, failure: Option<String>
    }
    Benchmark {
        cpu: &'static str, threads: usize, device: Option<String>, software: bool, weights: usize,
        results: Vec<Measurement>, warnings: Vec<String>
    }
    Measurement {
        type_name: String, imatrix: bool, search: &'static str, cpu_weights_per_second: f64,
        gpu_weights_per_second: Option<f64>, bytes_agree: Option<bool>, redone_on_cpu: usize
    }
}

#[test]
fn a_download_takes_only_the_name_of_a_repository() {
    let result: Result<PathBuf> = requant::download("no owner", |_: Progress| Break(()));
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Usage);
    for wanted in [requant::Wanted::Model, requant::Wanted::Adapter, requant::Wanted::File] {
        let found = requant::Download::find("no owner", wanted, |_| Break(()), |_: &str| ());
        assert_eq!(found.err().map(|error| error.kind()), Some(ErrorKind::Usage));
    }
}

/// The steps of a download, which `tests/hub` runs against a mock.
const _: fn(requant::Download) -> Result<PathBuf> = |download| {
    let _: (PathBuf, bool) = (download.path(), download.has_weights());
    let preview: Option<requant::Preview> = download.preview(|_: Progress| Break(()))?;
    if let Some(preview) = preview {
        let _: (&Path, bool) = (preview.path(), preview.is_exact()?);
        download.check_room(&preview, [(Path::new("out.gguf"), 1_u64)])?;
    }
    download.fetch(|_: Progress| Break(()))
};

/// The variants and functions that no test above has a use for.
const _: fn(Weights, &Path) = |weights, path| {
    use {ActivationScale::*, Granularity::*, Number::*};
    let _ = [Backend::Auto, Backend::Gpu, Backend::Cpu];
    let _ = [Effort::Fast, Effort::Reference, Effort::High];
    let _ = [Mtp::Inside, Mtp::Separate, Mtp::None];
    let _ = [Pooling::None, Pooling::Mean, Pooling::Cls, Pooling::Last, Pooling::Rank];
    let _ = (Override::File(path.into()), Error::Internal(String::new()));
    let _ = [Linear::Unchanged, Linear::Cast(Float(8, 7)), Linear::WeightOnly(weights)];
    let _ = [Normal(4), Table(4), Lattice(2)];
    let _ = [Tensor, Channel, Block(128), Microscale(32), DualMicroscale(32, 512), TensorGroup(16)];
    let _ =
        [Method::BestOfIntAndFloat, Method::Weighted, Method::Gptq, Method::Awq, Method::LowRank];
    let _ = [Static, StaticPerStep, PerTensor, PerGroup(32)];
    let _ = [Data::None, Data::MeanSquares, Data::Ranges, Data::RangesPerStep];
    let _ = [Stage::Factoring, Stage::Encoding, Stage::Comparing, Stage::Downloading];
    let _ = Stage::Probing;
    let _ = |stage| matches!(stage, Stage::Calibrating { layer: 1, layers: 1, .. });
    let _ = |error| matches!(error, Error::Resources { problem: _, tensor: None, .. });
    let _: fn() -> Vec<Device> = requant::devices;
    let _: fn() -> Vec<String> = requant::missing_drivers;
    let _ = |model: Model| model.with_warnings(|_: &str| ());
    let _ = |Benchmark { driver, model, .. }| {
        let requant::ModelMeasurement { weights, tokens, cpu, gpu, hessians_agree, .. } = model;
        let requant::ModelSpeed { tokens_per_second, multiply_adds_per_second, .. } = cpu;
        (driver, weights, tokens, gpu, hessians_agree, tokens_per_second, multiply_adds_per_second)
    };
    let _ = requant::remove_partial_outputs;
    let _: fn() -> Vec<PathBuf> = requant::kept_progress;
    let _: fn(fn(&str) -> String) = requant::name_options_with;
    let _ = [ErrorKind::Read, ErrorKind::Input, ErrorKind::Resources, ErrorKind::Gpu];
    let _ = [ErrorKind::Interrupted, ErrorKind::Internal];
};

/// What a program may ask of the types: to move them between threads, log them and store them.
const _: () = {
    const fn shared<T: Send + Sync + 'static>() {}
    const fn error<T: std::error::Error>() {}
    const fn setting<T: Clone + std::fmt::Debug + Default>() {}
    const fn report<T: Clone + std::fmt::Debug + serde::Serialize>() {}
    const fn key<T: Copy + Eq + std::hash::Hash + std::fmt::Display>() {}
    shared::<(Model, Plan, Options, Hardware, Outcome, Error)>();
    error::<Error>();
    setting::<(Options, Hardware, Backend, Effort, Pooling)>();
    report::<(Output, Outcome, Contents, Comparison, TypeInfo, Device, Benchmark)>();
    key::<Scheme>();
    key::<Number>();
};

#[test]
fn what_a_release_is_made_of() -> Result<()> {
    let mut options = Options::default();
    options.target_memory = Some(1 << 30);
    options.target_context = Some(256);
    let (plan, folder) = plan_sample("auto", &options)?;
    let output: &Output = &plan.outputs()[0];
    let memory: RunMemory = output.run_memory.unwrap();
    assert_eq!((memory.context, memory.bytes()), (256, memory.cache_bytes + memory.buffer_bytes));
    assert_eq!((output.task, output.same_as.as_deref()), (Some(Task::Completion), None));
    plan.check_outputs()?;

    let model = Model::open(SAMPLE)?;
    let Provenance { repository, licenses, terms, .. } = model.provenance()?;
    assert_eq!((repository, licenses.len(), terms.len()), (None, 0, 0));
    let frame: Option<ChatFrame> = model.chat_frame();
    assert!(frame.is_none());
    let mut sampling = Options::default();
    sampling.chunks = Some(1);
    let found = model.compare_on_built_in_text(&[Model::open(SAMPLE)?], &sampling, &cpu())?;
    assert!(found[0].loss() < 1e-6);

    let file = GeneratedFile::new(folder.path().join("README.md"))?;
    file.write(&["one".into(), "two".into()])?;
    assert_eq!(file.read().as_deref(), Some("one\ntwo\n"));
    let edited = fs::read_to_string(file.path()).unwrap().replace("two", "three");
    fs::write(file.path(), edited).unwrap();
    assert!(matches!(file.write(&[]), Err(Error::Write { .. })));
    Ok(())
}
