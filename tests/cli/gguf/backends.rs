//! Whole files on the GPU, and the choice of backend.
//!
//! A software adapter takes seconds to compile a shader, so these tests sample the cases.
//! The library's own tests hold every shader against its CPU twin.

use super::cases::Case;
use super::fixtures::{folder_with, models};
use crate::support::needs;
use crate::support::run::{FAILED_JOB, REQUANT, Run, WRONG_USAGE};

#[test]
fn ordinary_weights_are_encoded_wholly_on_the_gpu() {
    let Some(adapters) = needs::adapters() else { return };
    for case in ["ordinary/Plain/Q4_K_M", "ordinary/WithImatrix/Q3_K_S", "ordinary/Plain/Q8_0"] {
        let (run, _) = Case::named(case).assert_same_bytes("--backend gpu --json");
        let report = run.json();
        assert_eq!(report["backend"], "gpu", "{case}");
        assert_eq!(report["redone_on_cpu"], 0, "{case}");
        assert!(adapters.iter().any(|adapter| adapter["name"] == report["device"]), "{run}");
    }
}

#[test]
fn awkward_weights_and_shapes_have_the_same_bytes_on_the_gpu() {
    let Some(_) = needs::adapters() else { return };
    for case in [
        "llama/Plain/Q2_K",
        "4-experts/WithImatrix/Q4_0",
        "rows-96/Plain/Q5_0",
        "mixed-sources/Plain/F16",
        "llama/WithImatrix/IQ4_XS",
        "llama/Pure/TQ1_0",
        "llama/--tensor-type attn=nvfp4 --tensor-type ffn=mxfp4/Q8_0",
        "powers-of-two/Plain/MXFP4_MOE",
        "moderate-blocks/--allow-requantize/Q8_0",
    ] {
        Case::named(case).assert_same_bytes("--backend gpu");
    }
}

#[test]
fn the_default_backend_has_the_same_bytes() {
    Case::named("llama/Plain/Q4_K_M").assert_same_bytes("");
}

#[test]
fn a_device_is_picked_by_index_or_by_name() {
    let Some(adapters) = needs::adapters() else { return };
    let name = adapters[0]["name"].as_str().unwrap();
    for device in ["0", name.split(' ').next().unwrap()] {
        let flags = format!("--backend gpu --device {device} --json");
        let (run, _) = Case::named("ordinary/Plain/Q8_0").assert_same_bytes(&flags);
        assert_eq!(run.json()["device"], name);
    }
}

#[test]
fn a_device_that_does_not_exist_is_an_error() {
    let Some(_) = needs::adapters() else { return };
    let scratch = folder_with(&models::ordinary());
    for device in ["99", "abacus"] {
        let job = format!("model.gguf out.gguf Q8_0 --backend gpu --device {device}");
        let run = scratch.leaves_no_trace("out.gguf", || scratch.requant(&job));
        run.exits_with(FAILED_JOB).says(device);
    }
}

#[test]
fn every_device_of_a_list_has_to_exist_and_be_named_once() {
    let Some(_) = needs::adapters() else { return };
    let scratch = folder_with(&models::ordinary());
    for (list, status, problem) in
        [("0,abacus", FAILED_JOB, "'abacus'"), ("0,0", WRONG_USAGE, "twice")]
    {
        let job = format!("model.gguf out.gguf Q8_0 --device {list}");
        scratch
            .leaves_no_trace("out.gguf", || scratch.requant(&job))
            .exits_with(status)
            .says(problem);
    }
}

#[test]
fn a_software_driver_is_named_as_such_by_a_job_and_by_a_comparison() {
    let Some(adapters) = needs::adapters() else { return };
    let scratch = folder_with(&models::ordinary());
    scratch.write("sample.gguf", include_bytes!("../../../samples/tiny-llama-bf16.gguf"));
    scratch.write("text.txt", "A text of some thirty bytes.");
    for job in ["model.gguf out.gguf Q8_0", "compare sample.gguf sample.gguf --text text.txt"] {
        let report = scratch.requant(&format!("{job} --backend gpu --json")).succeeds().json();
        let warns = report["warnings"].to_string().contains("software driver");
        assert_eq!(warns, adapters[0]["kind"] == "software", "{report}");
    }
}

#[test]
fn a_run_warns_of_an_instruction_set_that_does_not_exist() {
    let scratch = folder_with(&models::ordinary());
    let job = "model.gguf out.gguf Q8_0 --backend cpu --quiet";
    let run = Run::of(scratch.command(REQUANT, job).env("REQUANT_SIMD", "avx9"));
    run.succeeds().says("warning: REQUANT_SIMD=avx9");
}

/// Vulkan is the only API on Linux, and its loader can be told where to look for drivers.
#[cfg(target_os = "linux")]
mod without_drivers {
    use super::*;
    use crate::gguf::cases::DIGESTS;
    use crate::support::run::items;
    use crate::support::scratch::Scratch;

    fn requant(scratch: &Scratch, arguments: &str) -> Run {
        let nowhere = scratch.path("no-driver.json");
        let variables = [("VK_DRIVER_FILES", &nowhere), ("VK_ICD_FILENAMES", &nowhere)];
        Run::of(scratch.command(REQUANT, arguments).envs(variables))
    }

    #[test]
    fn gpu_is_an_error_rather_than_a_quiet_fallback() {
        let scratch = folder_with(&models::ordinary());
        let job = || requant(&scratch, "model.gguf out.gguf Q4_K_M --backend gpu");
        scratch.leaves_no_trace("out.gguf", job).exits_with(FAILED_JOB).says("no GPU");
    }

    #[test]
    fn auto_uses_the_cpu() {
        let scratch = folder_with(&models::ordinary());
        let report = requant(&scratch, "model.gguf out.gguf Q4_K_M --json").succeeds().json();
        assert_eq!(report["backend"], "cpu");
        assert!(DIGESTS.matches("ordinary/Plain/Q4_K_M", &scratch.read("out.gguf")));
    }

    #[test]
    fn devices_lists_none() {
        let report = requant(&Scratch::new(), "devices --json").succeeds().json();
        assert!(items(&report["devices"]).is_empty(), "{report}");
    }
}

#[test]
fn only_a_gpu_spends_time_on_transfers() {
    let Some(_) = needs::adapters() else { return };
    let scratch = folder_with(&models::ordinary());
    for (backend, transfers) in [("cpu", false), ("gpu", true)] {
        let report = scratch
            .requant(&format!("model.gguf out.gguf Q8_0 --json --backend {backend}"))
            .succeeds()
            .json();
        let is_counted = ["read", "upload", "kernel", "download", "write"]
            .map(|stage| report["stages"][stage].as_f64().unwrap() > 0.0);
        assert_eq!(is_counted, [true, transfers, true, transfers, true], "{report}");
    }
}
