//! The commands that take no model: `types`, `devices`, `bench`, and the help.

use crate::support::needs;
use crate::support::run::{REQUANT, Run, WRONG_USAGE, items};
use crate::support::scratch::Scratch;

fn is_positive(rate: &serde_json::Value) -> bool {
    rate.as_f64().is_some_and(|rate| rate > 0.0)
}

#[test]
fn help_names_the_options_and_commands() {
    let run = Scratch::new().requant("--help");
    run.succeeds();
    for word in ["--imatrix", "--pure", "--dry-run", "--backend", "--json", "devices", "bench"] {
        assert!(run.stdout.contains(word), "{word} is missing from {run}");
    }
}

#[test]
fn help_is_a_command_too() {
    let scratch = Scratch::new();
    assert_eq!(scratch.requant("help").succeeds().stdout, scratch.requant("--help").stdout);
    assert!(scratch.requant("help calibrate").succeeds().stdout.contains("--chunks"));
}

#[test]
fn types_fit_a_terminal_and_narrow_to_a_container() {
    let scratch = Scratch::new();
    let all = scratch.requant("types").succeeds().stdout.clone();
    assert_eq!(all.lines().find(|line| line.chars().count() > 80), None);
    let examples = [("gguf", "Q4_K_M"), ("onnx", "int8-dynamic"), ("safetensors", "FP8_DYNAMIC")];
    for (container, _) in examples {
        let run = scratch.requant(&format!("types {container}"));
        assert_eq!(run.succeeds().stdout.matches("Which to pick").count(), 1, "{run}");
        for (home, name) in examples {
            let is_listed = run.stdout.lines().any(|line| line.starts_with(name));
            assert_eq!(is_listed, home == container, "{name} in {run}");
        }
    }
}

#[test]
fn a_mix_has_the_width_that_llama_cpp_publishes_for_llama_3_8b() {
    let published =
        [("Q3_K_S", 3.6429), ("Q3_K_M", 3.9960), ("Q3_K_L", 4.2979), ("Q4_K_M", 4.8944)];
    for (name, bits) in published {
        let report = Scratch::new().requant(&format!("types {name} --json")).succeeds().json();
        let ours = report["types"][0]["typical_bits_per_weight"].as_f64().unwrap();
        // Those count the norms too, which are F32.
        assert!((bits - 0.002..bits).contains(&ours), "{name} has {ours}");
    }
}

#[test]
fn version_is_that_of_the_crate() {
    let run = Scratch::new().requant("--version");
    assert_eq!(run.succeeds().stdout.trim(), concat!("requant ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn devices_are_described_and_pass_the_self_test() {
    let Some(adapters) = needs::adapters() else { return };
    for (index, adapter) in adapters.iter().enumerate() {
        assert_eq!(adapter["index"], index);
        for field in ["name", "api", "kind", "driver"] {
            assert!(adapter[field].is_string(), "{field} of {adapter}");
        }
        assert_eq!(adapter["self_test_passed"], true, "{adapter}");
        assert!(adapter["failure"].is_null(), "{adapter}");
    }
}

#[test]
fn bench_on_the_cpu_measures_the_types_asked_for() {
    let run = Scratch::new().requant_on_cpu("bench --json --types Q4_K,Q8_0 --weights 65536");
    let report = run.succeeds().json();
    assert!(report["cpu"].is_string() && is_positive(&report["threads"]), "{run}");
    assert!(report["device"].is_null(), "{run}");

    let results = items(&report["results"]);
    let describe = |row: &serde_json::Value| {
        format!("{} {} {}", row["type"], row["search"], row["imatrix"]).replace('"', "")
    };
    let measured: Vec<_> = results.iter().map(describe).collect();
    // The reference search of Q8_0 has no use for an imatrix.
    let expected = [
        "Q8_0 reference false",
        "Q8_0 wide false",
        "Q8_0 feedback true",
        "Q4_K reference false",
        "Q4_K reference true",
        "Q4_K fast false",
        "Q4_K fast true",
        "Q4_K wide false",
        "Q4_K feedback true",
    ];
    assert_eq!(measured, expected);
    for row in results {
        assert!(is_positive(&row["cpu_weights_per_second"]), "{row}");
        assert!(row["gpu_weights_per_second"].is_null(), "{row}");
    }
}

#[test]
fn bench_finds_that_the_backends_agree() {
    let Some(adapters) = needs::adapters() else { return };
    let run = Scratch::new().requant("bench --json --types Q8_0 --weights 65536");
    let report = run.succeeds().json();
    assert!(adapters.iter().any(|adapter| adapter["name"] == report["device"]), "{run}");

    let row = &report["results"][0];
    assert!(is_positive(&row["gpu_weights_per_second"]), "{run}");
    assert_eq!(row["bytes_agree"], true, "{run}");
    assert_eq!(row["redone_on_cpu"], 0, "{run}");

    let model = &report["model"];
    assert_eq!(model["hessians_agree"], true, "{run}");
    assert!(["cpu", "gpu"].iter().all(|it| is_positive(&model[it]["tokens_per_second"])), "{run}");
}

#[test]
fn bench_prints_a_table_without_json() {
    let run = Scratch::new().requant_on_cpu("bench --types Q5_1 --weights 65536");
    assert!(run.succeeds().stdout.contains("Q5_1"), "{run}");
}

#[test]
fn bench_warns_of_an_instruction_set_that_it_cannot_use() {
    let bench = |name: &str| {
        let arguments = "bench --json --types F16 --weights 1 --backend cpu";
        Run::of(Scratch::new().command(REQUANT, arguments).env("REQUANT_SIMD", name))
    };
    let (baseline, foreign) =
        if cfg!(target_arch = "x86_64") { ("SSE2", "neon") } else { ("NEON", "avx512") };
    let report = bench(&baseline.to_lowercase()).succeeds().json();
    assert!(report["cpu"] == baseline && items(&report["warnings"]).is_empty(), "{report}");

    let widest = bench("").succeeds().json()["cpu"].clone();
    for (name, problem) in [(foreign, "on this processor"), ("avx9", "names no instruction set")] {
        let run = bench(name);
        let report =
            run.succeeds().says(&format!("warning: REQUANT_SIMD={name}")).says(problem).json();
        assert!(report["cpu"] == widest && items(&report["warnings"]).len() == 1, "{report}");
    }
}

#[test]
fn bench_rejects_an_unknown_type() {
    Scratch::new().requant_on_cpu("bench --types Q9_Z").exits_with(WRONG_USAGE).says("Q9_Z");
}

#[cfg(unix)]
#[test]
fn bash_completes_a_flag() {
    let scratch = Scratch::new();
    scratch.write("requant.bash", &scratch.requant("completions bash").succeeds().stdout);
    let script = "source requant.bash; COMP_WORDS=(requant --imat); COMP_CWORD=1
        _requant requant --imat requant; echo $COMPREPLY";
    let output = scratch.command("bash", "-c").arg(script).output().unwrap();
    assert_eq!(output.stdout, b"--imatrix\n");
}
