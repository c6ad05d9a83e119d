//! The commands about requant itself: `devices`, `bench` and `completions`.

use std::env::consts;

use clap::CommandFactory;
use requant::{Benchmark, Device, Measurement, ModelMeasurement, ModelSpeed};
use serde_json::json;

use super::Failure;
use super::arguments::{Arguments, Common};
use super::terminal::Column::{Left, Right};
use super::terminal::{print_json, print_lines, table, warn};

pub fn completions(shell: clap_complete::Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "requant", &mut script);
    print_lines(&String::from_utf8_lossy(&script).lines().map(String::from).collect::<Vec<_>>())
}

pub fn devices(common: &Common) -> Result<(), Failure> {
    let devices = requant::devices();
    let mut warnings = requant::missing_drivers();
    warnings.extend(dx12_warning(cfg!(windows), devices.iter().map(|it| &*it.api)));
    warn(&warnings);
    if common.json {
        return print_json(&json!({ "devices": devices, "warnings": warnings }));
    }
    if devices.is_empty() {
        return print_lines(&["found no GPU with a Vulkan, Metal or DX12 driver".into()]);
    }
    let row = |Device { index, name, kind, api, driver, failure, .. }| {
        [index.to_string(), name, kind.into(), api, driver, failure.unwrap_or("passed".into())]
    };
    print_lines(&table(
        [
            Right("index"),
            Left("name"),
            Left("kind"),
            Left("API"),
            Left("driver"),
            Left("self-test"),
        ],
        devices.into_iter().map(row),
    ))
}

/// Windows always has a DX12 adapter, at least a software one, so none means that DXC is missing.
fn dx12_warning<'a>(is_windows: bool, mut apis: impl Iterator<Item = &'a str>) -> Option<String> {
    let warning = "DX12 is left out: it needs dxcompiler.dll (DXC 1.8.2502 or later) beside \
                   requant or on the PATH";
    (is_windows && !apis.any(|api| api == "Dx12")).then(|| warning.into())
}

pub fn bench(types: &[String], weights: Option<usize>, common: &Common) -> Result<(), Failure> {
    let benchmark = requant::bench(types, weights, &common.hardware(None))?;
    warn(&benchmark.warnings);
    if common.json {
        print_json(&benchmark)?;
    } else {
        print_lines(
            &[machine(&benchmark), encoders(&benchmark), model(&benchmark.model)]
                .join(&String::new()),
        )?;
    }
    let bytes_differ = benchmark.results.iter().any(|result| result.bytes_agree == Some(false));
    if bytes_differ || benchmark.model.hessians_agree == Some(false) {
        return Err(Failure::Disagreement);
    }
    Ok(())
}

fn machine(benchmark: &Benchmark) -> Vec<String> {
    let gpu = match benchmark.device.as_ref().zip(benchmark.driver.as_ref()) {
        Some((name, driver)) if benchmark.software => {
            format!("{name}, a software adapter ({driver})")
        }
        Some((name, driver)) => format!("{name} ({driver})"),
        None => "none".into(),
    };
    vec![
        format!("requant {} on {} {}", env!("CARGO_PKG_VERSION"), consts::OS, consts::ARCH),
        format!("CPU: {}, {} threads", benchmark.cpu, benchmark.threads),
        format!("GPU: {gpu}"),
    ]
}

fn encoders(benchmark: &Benchmark) -> Vec<String> {
    let title = format!("Millions of weights per second, on {} BF16 weights:", benchmark.weights);
    let headings =
        [Left("type"), Left("imatrix"), Left("search"), Right("CPU"), Right("GPU"), Left("bytes")];
    [vec![title], table(headings, benchmark.results.iter().map(row))].concat()
}

fn model(model: &ModelMeasurement) -> Vec<String> {
    let title =
        format!("Calibrating a Llama of {} weights on {} tokens:", model.weights, model.tokens);
    let row = |backend: &str, speed: ModelSpeed, hessians: &str| {
        let gflops = 2.0 * speed.multiply_adds_per_second / 1e9;
        let tokens = speed.tokens_per_second;
        [backend.into(), format!("{tokens:.0}"), format!("{gflops:.1}"), hessians.into()]
    };
    let verdict = if model.hessians_agree == Some(true) { "agree" } else { "DIFFER" };
    let on_gpu = model.gpu.map(|speed| row("GPU", speed, verdict));
    let rows = [row("CPU", model.cpu, "-")].into_iter().chain(on_gpu);
    let headings = [
        Left("backend"),
        Right("tokens per second"),
        Right("GFLOPS of the product"),
        Left("Hessians"),
    ];
    [vec![title], table(headings, rows)].concat()
}

fn row(result: &Measurement) -> [String; 6] {
    let millions = |rate: f64| format!("{:.1}", rate / 1e6);
    let verdict = match (result.bytes_agree, result.redone_on_cpu) {
        (None, _) => "-".into(),
        (Some(false), _) => "DIFFER".into(),
        (Some(true), 0) => "agree".into(),
        (Some(true), blocks) => format!("agree, with {blocks} blocks redone on the CPU"),
    };
    [
        result.type_name.clone(),
        if result.imatrix { "yes" } else { "no" }.into(),
        result.search.into(),
        millions(result.cpu_weights_per_second),
        result.gpu_weights_per_second.map_or("-".into(), millions),
        verdict,
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_windows_without_dx12_is_told_about_dxc() {
        let [vulkan, dx12] =
            [wgpu::Backend::Vulkan, wgpu::Backend::Dx12].map(|it| format!("{it:?}"));
        let warns =
            |is_windows, apis: &[&str]| dx12_warning(is_windows, apis.iter().copied()).is_some();
        assert!(warns(true, &[]) && warns(true, &[&vulkan]));
        assert!(!warns(true, &[&vulkan, &dx12]) && !warns(false, &[&vulkan]));
    }
}
