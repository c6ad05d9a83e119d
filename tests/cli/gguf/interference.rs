//! Another program changes a job's files while it runs. The library's progress callback makes the
//! change, so that it always lands in the middle.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::ops::ControlFlow::Continue;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Once;
use std::time::SystemTime;

use requant::{Backend, Error, Hardware, Model, Options};
use rustix::fs::{XattrFlags, fsetxattr};

use super::cases::peer_output;
use super::fixtures::{folder_with, models};
use crate::support::needs::skip;
use crate::support::scratch::Scratch;

/// Quantizes `model.gguf` to `out.gguf`, and calls `interfere` once part of that is done.
fn run_with(scratch: &Scratch, resume: bool, interfere: impl Fn() + Sync) -> Result<(), Error> {
    let (mut hardware, mut options) = (Hardware::default(), Options::default());
    (hardware.backend, hardware.threads) = (Backend::Cpu, NonZeroUsize::new(1));
    options.resume = resume;
    let model = Model::open(scratch.path("model.gguf"))?;
    let plan = model.plan("Q4_0", Some(&scratch.path("out.gguf")), &options)?;
    let once = Once::new();
    let outcome = plan.run(&hardware, |progress| {
        if (1..progress.total).contains(&progress.done) {
            once.call_once(&interfere);
        }
        Continue(())
    });
    assert!(once.is_completed(), "the job ended first: {outcome:?}");
    outcome.map(drop)
}

/// An old time, since a change within one tick of the file system's clock would not show.
fn aged_input(scratch: &Scratch) -> File {
    let input = File::options().write(true).open(scratch.path("model.gguf")).unwrap();
    input.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    input
}

#[test]
fn an_input_that_is_overwritten_or_truncated_leaves_no_output_and_no_progress() {
    for (resume, cause) in
        [false, true].into_iter().flat_map(|it| [(it, "changed"), (it, "truncated")])
    {
        let scratch = folder_with(&models::ordinary());
        let (input, len) = (aged_input(&scratch), scratch.read("model.gguf").len());
        let result = run_with(&scratch, resume, || match cause {
            "changed" => scratch.write("model.gguf", vec![1; len]),
            _ => input.set_len(100).unwrap(),
        });
        let error = result.unwrap_err();
        assert!(
            matches!(error, Error::Input { .. }) && error.to_string().contains(cause),
            "{error}"
        );
        assert_eq!(error.path(), Some(&*scratch.path("model.gguf")));
        assert!(!scratch.path("out.gguf").exists() && !scratch.path(".out.gguf.partial").exists());
    }
}

/// Repeats `change` until the input's ctime shows it, as the file system's clock is coarse.
fn until_ctime_moves(input: &File, change: impl Fn()) {
    let ctime = || input.metadata().map(|file| (file.ctime(), file.ctime_nsec())).unwrap();
    let before = ctime();
    while ctime() == before {
        change();
    }
}

#[test]
fn a_write_is_noticed_although_the_time_is_set_back() {
    let scratch = folder_with(&models::ordinary());
    let input = aged_input(&scratch);
    let overwrite = || {
        input.write_all_at(b"GGUF", 0).unwrap();
        input.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    };
    let error = run_with(&scratch, false, || until_ctime_moves(&input, overwrite)).unwrap_err();
    assert!(error.to_string().contains("it changed"), "{error}");
}

#[test]
fn an_extended_attribute_of_the_input_stops_no_run_and_no_resume() {
    let scratch = folder_with(&models::ordinary());
    let input = aged_input(&scratch);
    let set = |value: &[u8]| fsetxattr(&input, "user.last-used", value, XattrFlags::empty());
    if set(b"Monday").is_err() {
        skip::<()>("extended attributes, which this file system lacks");
        return;
    }
    // ext4 ignores a value that is set again, so each differs from the last.
    let touch = || set(&fastrand::u64(..).to_le_bytes()).unwrap();
    run_with(&scratch, true, || until_ctime_moves(&input, touch)).unwrap();
    let expected = peer_output("ordinary/Plain/Q4_0");
    assert!(scratch.read("out.gguf") == expected);

    let run = scratch.requant_on_cpu("model.gguf out.gguf Q4_0 --resume --json");
    assert_eq!(run.succeeds().json()["resumed_bytes"], expected.len());
}

#[test]
fn an_input_may_be_renamed_over_as_a_download_does() {
    let scratch = folder_with(&models::ordinary());
    models::mixed_sources().write(&scratch.path("download"));
    let replace = || fs::rename(scratch.path("download"), scratch.path("model.gguf")).unwrap();
    run_with(&scratch, false, replace).unwrap();
    assert!(scratch.read("out.gguf") == peer_output("ordinary/Plain/Q4_0"));
}

#[test]
fn the_partial_file_of_another_run_is_neither_published_nor_removed() {
    let scratch = folder_with(&models::ordinary());
    let result = run_with(&scratch, false, || {
        fs::remove_file(scratch.path(".out.gguf.partial")).unwrap();
        scratch.write(".out.gguf.partial", "another run's");
    });
    assert!(matches!(result, Err(Error::Write { .. })), "{result:?}");
    assert!(!scratch.path("out.gguf").exists());
    assert_eq!(scratch.read(".out.gguf.partial"), b"another run's");
}

#[test]
fn an_output_that_has_become_a_link_to_the_input_is_refused() {
    let scratch = folder_with(&models::ordinary());
    let input = scratch.read("model.gguf");
    let link = || std::os::unix::fs::symlink("model.gguf", scratch.path("out.gguf")).unwrap();
    assert!(run_with(&scratch, false, link).unwrap_err().to_string().contains("is the input"));
    assert!(scratch.read("model.gguf") == input);
}
