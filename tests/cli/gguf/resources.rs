//! A job takes no more than it needs, and one that cannot have that is refused before it starts.

use std::fs::File;

use super::cases::peer_output;
use super::fixtures::file::Gguf;
use super::fixtures::tensor::{BF16, Tensor};
use super::fixtures::{folder_with, folder_with_text, models};
use crate::support::run::{FAILED_JOB, REQUANT, Run};
use crate::support::scratch::Scratch;

fn under_ulimit(scratch: &Scratch, limits: &str, arguments: &str) -> Run {
    let script = format!(r#"ulimit {limits} && exec "$0" {arguments} --backend cpu"#);
    Run::of(scratch.command("bash", "-c").args([&script, REQUANT]))
}

#[test]
fn rows_that_cannot_fit_are_refused() {
    let mut model = models::ordinary();
    model.tensors.push(Tensor::hole("filler.weight", &[1 << 24, 16], BF16));
    let scratch = folder_with(&model);
    let job = || under_ulimit(&scratch, "-d 65536", "model.gguf out.gguf Q8_0 1 --json");
    let run = scratch.leaves_no_trace("out.gguf", job);
    let error = &run.exits_with(FAILED_JOB).says("of memory").json()["error"];
    assert!(error["kind"] == "resources" && error["tensor"] == "filler.weight", "{run}");
}

#[test]
fn a_hessian_that_cannot_fit_is_foretold_and_refused() {
    const WIDTH: usize = 1 << 16;
    let mut model = models::sample();
    for (name, shape) in [("gate", [256, WIDTH]), ("up", [256, WIDTH]), ("down", [WIDTH, 256])] {
        let name = format!("blk.0.ffn_{name}.weight");
        *model.tensor_mut(&name) = Tensor::hole(&name, &shape, BF16);
    }
    let scratch = folder_with_text(&model);
    let job = "model.gguf out.gguf Q4_0 --calibration text.txt --json";

    let dry_run = under_ulimit(&scratch, "-d 4000000", &format!("{job} --dry-run"));
    let foretold = dry_run.succeeds().says("would be refused").json()["memory_bytes"].as_u64();
    let hessian = (4 * WIDTH * WIDTH) as u64;
    // Its factors take three quarters as much again, and idle buffers an eighth of both.
    assert!((hessian * 7 / 4..hessian * 21 / 10).contains(&foretold.unwrap()), "{dry_run}");

    let run = scratch.leaves_no_trace("out.gguf", || under_ulimit(&scratch, "-d 4000000", job));
    assert_eq!(run.exits_with(FAILED_JOB).json()["error"]["tensor"], "blk.0.ffn_down.weight");
}

#[test]
fn only_the_start_of_a_long_text_is_read() {
    let scratch = folder_with_text(&models::sample());
    scratch.write("text.txt", scratch.read("text.txt").repeat(4));
    let job = |output| format!("calibrate model.gguf text.txt -o {output} --chunks 1");
    scratch.requant_on_cpu(&job("short")).succeeds();
    // The rest is a hole, which would be refused as no text.
    File::options().write(true).open(scratch.path("text.txt")).unwrap().set_len(8 << 30).unwrap();
    scratch.requant_on_cpu(&job("long")).succeeds();
    assert!(scratch.read("long") == scratch.read("short"));
}

#[test]
fn threads_beyond_the_cores_are_not_started() {
    let scratch = folder_with(&models::ordinary());
    // More than any system lets a process have.
    scratch.requant_on_cpu("model.gguf out.gguf Q4_0 10000000").succeeds();
    assert!(scratch.read("out.gguf") == peer_output("ordinary/Plain/Q4_0"));
    scratch.requant("compare model.gguf out.gguf --threads 10000000").succeeds();
}

#[test]
fn a_thread_that_cannot_start_is_an_error() {
    let scratch = folder_with(&models::ordinary());
    for job in ["model.gguf out.gguf Q4_0", "bench --types Q8_0 --weights 65536"] {
        let mut command = scratch.command(REQUANT, &format!("{job} --backend cpu"));
        let larger_than_any_memory = command.env("RUST_MIN_STACK", "999999999999999");
        Run::of(larger_than_any_memory).exits_with(FAILED_JOB).says("cannot start a thread");
    }
}

#[test]
fn many_shards_in_many_types_fit_a_small_limit_on_open_files() {
    let mut model = Gguf::new();
    model.set("general.architecture", "any");
    let layer = |index| Tensor::hole(&format!("blk.{index}.ffn_up.weight"), &[32, 2], BF16);
    model.tensors.extend((0..163).map(layer));
    let scratch = super::fixtures::shards::folder_with_shards(&model, &Vec::from_iter(1..163));
    let job = "model-00001-of-00163.gguf out/ Q4_0,Q5_0,Q8_0,F16 --keep-split --resume";
    under_ulimit(&scratch, "-n 256", job).succeeds();
    let names = scratch.path("out").read_dir().unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(names.filter(|it| it.extension().unwrap() == "gguf").count(), 4 * 163);
}
