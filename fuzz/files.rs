//! Every parser, through the public API. An input is the bytes of one file of a sound job, and the
//! environment says which. An error is fine; a panic, a hang or a huge allocation is a finding.

#![no_main]

use std::num::NonZero;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs};

use requant::{Backend, Hardware, Model, Options, Override, Plan};

/// Keeps an honest job on a fuzzed model as quick as the rest.
const LARGEST_OUTPUT: u64 = 1 << 20;

/// The fuzzed file, in a private copy of what `seeds.py` wrote, which is the current folder.
static FILE: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("FILE").expect("fuzz/run sets FILE").into());

/// Whether the plans for this input are run.
static RUNS: AtomicBool = AtomicBool::new(false);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Mutations are wasted on tensor data, so these inputs are headers, and the data is all ones.
    let has_data = FILE.extension().is_some_and(|it| it == "gguf" || it == "safetensors");
    fs::write(&*FILE, [bytes, &[0x3c; 1 << 15][..usize::from(has_data) << 15]].concat()).unwrap();
    // Encoding is a hundred times slower than parsing and planning.
    RUNS.store(bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>() % 64 == 0, Relaxed);

    let mut options = Options::default();
    let file = Some(FILE.clone());
    match FILE.to_str().unwrap() {
        "model.gguf" => {
            examine("model.gguf", "llama.gguf");
            quantize("model.gguf", "Q4_K_M", &options);
            calibrate("model.gguf");
        }
        "model.onnx" => {
            examine("model.onnx", "model.onnx");
            options.ops = vec!["all".into()];
            ["int4", "nf4", "fp8", "int8-dynamic"]
                .iter()
                .for_each(|it| quantize("model.onnx", it, &options));
            ["matmul-integer", "q8", "q4f16"]
                .iter()
                .for_each(|it| quantize("model.onnx", it, &Options::default()));
        }
        "model.safetensors" => {
            examine("model.safetensors", "model.safetensors");
            ["W8A8", "NVFP4", "nf4", "W4A4_MXFP4_DUALSCALE", "int8-convrot", "Q8_0"]
                .iter()
                .for_each(|it| quantize("model.safetensors", it, &options));
        }
        "checkpoint/config.json" | "checkpoint/model.safetensors.index.json" => {
            ["FP8_DYNAMIC", "MXFP4_DYNAMIC", "mlx-4bit"]
                .iter()
                .for_each(|it| quantize("checkpoint", it, &options));
            calibrate("checkpoint");
            quantize("checkpoint", "Q4_K_M", &options);
        }
        "checkpoint/tokenizer.json"
        | "checkpoint/tokenizer_config.json"
        | "checkpoint/README.md" => {
            quantize("checkpoint", "Q4_K_M", &options);
        }
        "pickled/pytorch_model.bin" => {
            examine("pickled", "checkpoint");
            ["Q4_K_M", "W8A8"].iter().for_each(|it| quantize("pickled", it, &options));
        }
        "mistral/params.json" | "mistral/tekken.json" => {
            ["Q4_K_M", "W8A8"].iter().for_each(|it| quantize("mistral", it, &options));
            calibrate("mistral");
        }
        "pieces/tokenizer.model" => quantize("pieces", "Q4_K_M", &options),
        "pairs/merges.txt" => {
            options.pre_tokenizer = Some("gpt-2".into());
            quantize("pairs", "Q4_K_M", &options);
        }
        "checkpoint/chat_template.jinja" => {
            // With no text of its own, a calibration puts the built-in chats through the template.
            let _ = Model::open("checkpoint")
                .and_then(|it| it.plan_imatrix(Path::new("out-imatrix"), &options));
        }
        "records" => {
            options.calibration = file;
            options.context = Some(16);
            options.chunks = Some(2);
            let _ = Model::open("checkpoint")
                .and_then(|it| it.plan_imatrix(Path::new("out-imatrix"), &options));
        }
        "adapter/adapter_config.json" => {
            options.lora = Some("adapter".into());
            quantize("checkpoint", "Q4_K_M", &options);
        }
        "model.bin" => {
            examine("model.bin", "llama.gguf");
            quantize("model.bin", "Q4_0", &options);
            options.tokenizer = Some("checkpoint".into());
            quantize("model.bin", "Q4_0", &options);
        }
        "stats.safetensors" => {
            options.stats = file;
            ["W8A8", "W8A8_TIMESTEP"].iter().for_each(|it| quantize("checkpoint", it, &options));
            options.block_size = Some(32);
            quantize("checkpoint", "W4A16_GPTQ,W4A16_AWQ", &options);
        }
        name => {
            match name {
                "imatrix" => options.imatrix = file,
                "recipe.toml" | "recipe.gguf" => options.recipe = file,
                "types.txt" => options.tensor_types = vec![Override::File(FILE.clone())],
                _ => options.resume = true,
            }
            quantize("llama.gguf", "Q4_0", &options);
        }
    }
});

fn examine(path: &str, other: &str) {
    let (Ok(model), Ok(other)) = (Model::open(path), Model::open(other)) else { return };
    let contents = model.inspect();
    contents.metadata().for_each(drop);
    let _ = other.compare(&model, None);
}

fn quantize(path: &str, types: &str, options: &Options) {
    run(Model::open(path)
        .and_then(|model| model.plan(types, Some(Path::new("out-{type}")), options)));
}

fn calibrate(path: &str) {
    let mut options = Options::default();
    options.calibration = Some("text.txt".into());
    run(Model::open(path).and_then(|model| model.plan_imatrix(Path::new("out-imatrix"), &options)));
}

fn run(plan: requant::Result<Plan>) {
    let is_quick = |plan: &Plan| plan.outputs().iter().all(|it| it.bytes <= LARGEST_OUTPUT);
    let Some(plan) = plan.ok().filter(|plan| RUNS.load(Relaxed) && is_quick(plan)) else { return };
    let mut hardware = Hardware::default();
    (hardware.backend, hardware.threads) = (Backend::Cpu, NonZero::new(1));
    if let Err(error @ requant::Error::Internal(_)) =
        plan.run(&hardware, |_| ControlFlow::Continue(()))
    {
        panic!("{error}");
    }
}
