//! The main job on a second Vulkan driver, and under Khronos' validation layer.

use std::path::Path;

use crate::support::needs;
use crate::support::run::{REQUANT, Run};
use crate::support::scratch::Scratch;

const BEST: &str = "--effort best --chunks 2 --context 64";

/// Debian's `chromium-common` has it.
const SWIFTSHADER: &str = "/usr/lib/chromium/vk_swiftshader_icd.json";
const VALIDATION_LAYER: &str = "/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json";

fn folder_with_sample() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("model.gguf", include_bytes!("../../samples/tiny-llama-bf16.gguf"));
    scratch
}

/// Runs both efforts through `on_gpu`, and holds their files against the CPU's.
fn assert_the_main_job_works(scratch: &Scratch, on_gpu: impl Fn(&str)) {
    for (name, flags) in [("plain", ""), ("best", BEST)] {
        on_gpu(&format!("model.gguf {name}-gpu.gguf Q4_K_M {flags} --backend gpu"));
        scratch.requant_on_cpu(&format!("model.gguf {name}-cpu.gguf Q4_K_M {flags}")).succeeds();
    }
    assert!(scratch.read("plain-gpu.gguf") == scratch.read("plain-cpu.gguf"));

    // The last bits of a Hessian differ, and so do a few codes.
    let compared = scratch.requant("compare best-cpu.gguf best-gpu.gguf plain-cpu.gguf --json");
    let report = compared.succeeds().json();
    let [to_gpu, to_plain] =
        [0, 1].map(|index| report["models"][index]["overall"]["relative_rms"].as_f64().unwrap());
    assert!(5.0 * to_gpu < to_plain, "{to_gpu} and {to_plain}");
}

#[test]
fn the_main_job_runs_on_swiftshader() {
    if !Path::new(SWIFTSHADER).exists() {
        return needs::skip("the test on SwiftShader, which tests/run installs").unwrap_or(());
    }
    let scratch = folder_with_sample();
    let variables = [("VK_DRIVER_FILES", SWIFTSHADER), ("VK_ICD_FILENAMES", SWIFTSHADER)];
    assert_the_main_job_works(&scratch, |job| {
        let run = Run::of(scratch.command(REQUANT, job).envs(variables));
        run.succeeds().says("on gpu (SwiftShader").says("is no GPU but a software driver");
    });
    let bench =
        Run::of(scratch.command(REQUANT, "bench --types F16 --weights 1 --json").envs(variables));
    assert_eq!(bench.succeeds().json()["model"]["hessians_agree"], true, "{bench}");
}

#[test]
fn the_validation_layer_finds_nothing_in_the_main_job() {
    if !Path::new(VALIDATION_LAYER).exists() {
        return needs::skip("the test under the validation layer, which tests/run installs")
            .unwrap_or(());
    }
    let scratch = folder_with_sample();
    // At the level `info` the layer says that it is active, which proves that it was.
    let settings = "khronos_validation.report_flags = error,warn,perf,info\n\
        khronos_validation.enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT\n";
    scratch.write("vk_layer_settings.txt", settings);
    assert_the_main_job_works(&scratch, |job| {
        let layer = ("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation");
        let run = Run::of(scratch.command(REQUANT, job).envs([layer]));
        let messages = &run.succeeds().stdout;
        assert!(messages.contains("Validation Layer Active"), "{run}");
        assert!(messages.contains("SYNCHRONIZATION_VALIDATION"), "{run}");
        for severity in ["Validation Error", "Validation Warning", "Validation Performance"] {
            assert!(!messages.contains(severity), "{run}");
        }
    });
}
