//! Every kind of output passes the same guards, and goes where its path leads.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::thread;

use super::cases::peer_output;
use super::fixtures::{folder_with, folder_with_text, models};
use crate::support::run::{FAILED_JOB, REQUANT, Run, WRONG_USAGE};
use crate::support::scratch::Scratch;

/// A job for each kind of output, which goes to `OUT`, and the bytes that it starts with.
const KINDS: [(&str, &str); 4] = [
    ("model.gguf OUT Q4_0", "GGUF"),
    ("model.gguf beside.gguf Q4_0 --save-recipe OUT", "version = 1"),
    ("compare model.gguf model.gguf --html OUT", "<!doctype html"),
    ("calibrate model.gguf text.txt -o OUT", "GGUF"),
];

fn write_to(scratch: &Scratch, job: &str, output: &str) -> Run {
    scratch.requant_on_cpu(&job.replace("OUT", output))
}

#[track_caller]
fn assert_starts_with(bytes: &[u8], start: &str, job: &str) {
    let found = bytes.get(..start.len());
    assert!(found.is_some_and(|it| it.eq_ignore_ascii_case(start.as_bytes())), "{job}");
}

#[test]
fn a_link_is_followed_whether_or_not_its_file_exists() {
    for (job, start) in KINDS {
        let scratch = folder_with_text(&models::sample());
        fs::create_dir(scratch.path("store")).unwrap();
        symlink("store/real", scratch.path("link")).unwrap();
        for _ in ["dangling", "to an earlier output"] {
            write_to(&scratch, job, "link").succeeds();
            assert!(scratch.path("link").is_symlink(), "{job}");
            assert_starts_with(&scratch.read("store/real"), start, job);
        }
    }
}

#[test]
fn an_earlier_output_hands_on_its_mode_and_is_not_written_in_place() {
    for (job, _) in KINDS {
        let scratch = folder_with_text(&models::sample());
        write_to(&scratch, job, "out").succeeds();
        fs::set_permissions(scratch.path("out"), PermissionsExt::from_mode(0o600)).unwrap();
        fs::hard_link(scratch.path("out"), scratch.path("backup")).unwrap();
        write_to(&scratch, job, "out").succeeds();
        assert_eq!(scratch.path("out").metadata().unwrap().permissions().mode() & 0o777, 0o600);
        let is_same = same_file::is_same_file(scratch.path("out"), scratch.path("backup"));
        assert!(!is_same.unwrap(), "{job}");
    }
}

#[test]
fn only_a_model_replaces_a_model() {
    for (job, _) in &KINDS[1..] {
        let scratch = folder_with_text(&models::sample());
        fs::copy(scratch.path("model.gguf"), scratch.path("other.gguf")).unwrap();
        let (names, model) = (scratch.names(), scratch.read("model.gguf"));
        for output in ["other.gguf", "model.gguf"] {
            write_to(&scratch, job, output).exits_with(FAILED_JOB).says("choose another name");
            assert!(scratch.read(output) == model && scratch.names() == names, "{job}");
        }
    }
}

#[test]
fn a_recipe_replaces_no_other_text() {
    let scratch = folder_with(&models::ordinary());
    for (name, text) in [("Cargo.toml", "[package]\n"), ("notes.md", "Add a [[rule]] for it.\n")] {
        scratch.write(name, text);
        write_to(&scratch, KINDS[1].0, name).exits_with(FAILED_JOB).says("is not a recipe");
        assert_eq!(scratch.read(name), text.as_bytes());
    }
}

#[test]
fn a_dry_run_warns_of_what_a_real_one_would_refuse() {
    let scratch = folder_with(&models::ordinary());
    scratch.requant("model.gguf model.gguf Q4_0 --dry-run").succeeds().says("is the input");
}

#[test]
fn a_batch_does_not_follow_a_link_to_its_earlier_output() {
    let scratch = folder_with(&models::ordinary());
    models::mixed_sources().write(&scratch.path("other.gguf"));
    symlink("model-Q4_0.gguf", scratch.path("other-Q4_0.gguf")).unwrap();
    let run = scratch.requant_on_cpu("batch Q4_0 . model.gguf other.gguf");
    run.exits_with(FAILED_JOB).says("already the output of model.gguf");
    assert!(scratch.read("model-Q4_0.gguf") == peer_output("ordinary/Plain/Q4_0"));
}

#[test]
fn two_outputs_cannot_share_a_path() {
    let scratch = folder_with(&models::ordinary());
    symlink("out", scratch.path("link")).unwrap();
    let names = scratch.names();
    let run = scratch.requant_on_cpu("model.gguf out Q4_0 --save-recipe link");
    run.exits_with(FAILED_JOB).says("also the output");
    assert_eq!(scratch.names(), names);
}

#[test]
fn a_batch_replaces_none_of_its_inputs() {
    let scratch = Scratch::new();
    models::ordinary().write(&scratch.path("m-f16.gguf"));
    models::mixed_sources().write(&scratch.path("m-Q8_0.gguf"));
    let input = scratch.read("m-Q8_0.gguf");
    for inputs in ["m-f16.gguf m-Q8_0.gguf", "m-Q8_0.gguf m-f16.gguf"] {
        let run = scratch.requant_on_cpu(&format!("batch Q8_0 . {inputs}"));
        run.exits_with(FAILED_JOB).says("is the input m-Q8_0.gguf").says("1 of 2 models failed");
        assert!(scratch.read("m-Q8_0.gguf") == input);
    }
}

/// A link of the test's own, since a fault would replace /dev/stdout for the whole machine.
fn link_to_stdout(scratch: &Scratch) {
    symlink("/dev/fd/1", scratch.path("stdout")).unwrap();
}

#[test]
fn standard_output_receives_every_kind() {
    for (job, start) in KINDS {
        let scratch = folder_with_text(&models::sample());
        link_to_stdout(&scratch);
        let job = job.replace("OUT", "stdout") + " --backend cpu --quiet";
        let redirected = File::create(scratch.path("received")).unwrap();
        Run::of(scratch.command(REQUANT, &job).stdout(redirected)).succeeds();
        assert!(scratch.path("stdout").is_symlink(), "{job}");
        assert_starts_with(&scratch.read("received"), start, &job);
    }
}

#[test]
fn a_pipe_receives_the_whole_model() {
    let scratch = folder_with(&models::ordinary());
    link_to_stdout(&scratch);
    let (mut reader, writer) = std::io::pipe().unwrap();
    let receiver = thread::spawn(move || {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    });
    let job = "model.gguf stdout Q4_0 --backend cpu";
    Run::of(scratch.command(REQUANT, job).stdout(writer)).succeeds();
    assert!(receiver.join().unwrap() == peer_output("ordinary/Plain/Q4_0"));
}

#[test]
fn standard_output_takes_only_one_thing() {
    let scratch = folder_with(&models::LLAMA.build());
    link_to_stdout(&scratch);
    let run = scratch.requant_on_cpu("model.gguf stdout Q4_0 --json");
    assert_eq!(run.exits_with(WRONG_USAGE).json()["error"]["kind"], "usage");
    let run = scratch.requant_on_cpu("model.gguf stdout Q8_0 --split-max-size 30k");
    assert_eq!(run.exits_with(FAILED_JOB).says("several files").stdout, "");
    let run = scratch.requant_on_cpu("model.gguf stdout Q8_0 --save-recipe /dev/fd/1");
    assert_eq!(run.exits_with(FAILED_JOB).says("also the output").stdout, "");
    let run = scratch.requant_on_cpu("compare model.gguf model.gguf --html stdout");
    assert!(run.succeeds().stdout.trim_end().ends_with("</html>"), "{run}");
}

// macOS refuses such names.
#[cfg(target_os = "linux")]
#[test]
fn paths_need_not_be_utf8() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let scratch = Scratch::new();
    let path = |name: &[u8]| scratch.path("").join(OsStr::from_bytes(name));
    models::ordinary().write(&path(b"caf\xe9-bf16.gguf"));
    for (output, written) in [
        (&b"\xe9/{type}\xff.gguf"[..], &b"\xe9/Q4_0\xff.gguf"[..]),
        (b"folder/", b"folder/caf\xe9-Q4_0.gguf"),
    ] {
        let mut command = scratch.command(REQUANT, "--backend cpu --json");
        Run::of(command.args([path(b"caf\xe9-bf16.gguf"), path(output)]).arg("Q4_0,Q8_0"))
            .succeeds()
            .json();
        assert!(fs::read(path(written)).unwrap() == peer_output("ordinary/Plain/Q4_0"));
    }
}

#[test]
fn a_name_may_be_as_long_as_the_file_system_allows() {
    let (scratch, name) = (folder_with(&models::ordinary()), "n".repeat(255));
    scratch.requant_on_cpu(&format!("model.gguf {name} Q4_0 --resume")).succeeds();
    assert!(scratch.read(&name) == peer_output("ordinary/Plain/Q4_0"));
}
