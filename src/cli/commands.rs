//! The commands about requant itself: `devices`, `bench` and `completions`.

use clap::CommandFactory;
use requant::{Device, Measurement};
use serde_json::json;

use super::Failure;
use super::arguments::{Arguments, Common};
use super::terminal::{print_json, print_lines, table, warn};

pub fn completions(shell: clap_complete::Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "requant", &mut script);
    print_lines(&String::from_utf8_lossy(&script).lines().map(String::from).collect::<Vec<_>>())
}

pub fn devices(common: &Common) -> Result<(), Failure> {
    let devices = requant::devices();
    let warnings = Vec::from_iter(dx12_warning(cfg!(windows), devices.iter().map(|it| &*it.api)));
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
        [">index", "name", "kind", "API", "driver", "self-test"],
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
        let caveat = if benchmark.software { ", a software adapter" } else { "" };
        let mut lines = vec![
            format!("CPU: {}, {} threads", benchmark.cpu, benchmark.threads),
            format!("GPU: {}{caveat}", benchmark.device.as_deref().unwrap_or("none")),
            format!("Millions of weights per second, on {} BF16 weights:", benchmark.weights),
        ];
        lines.extend(table(
            ["type", "imatrix", "search", ">CPU", ">GPU", "bytes"],
            benchmark.results.iter().map(row),
        ));
        print_lines(&lines)?;
    }
    let disagrees = |result: &Measurement| result.bytes_agree == Some(false);
    if benchmark.results.iter().any(disagrees) { Err(Failure::Disagreement) } else { Ok(()) }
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
