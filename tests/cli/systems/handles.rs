//! Replays a job's system calls under two rules of Windows: a folder that holds an open file cannot
//! be renamed, and a locked file can be read or written only through the handle that locked it.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::checkpoint::{JOB, folder_with_checkpoint};
use super::{RESUMED_BEST, killed_before_the_rename};
use crate::support::needs::strace;
use crate::support::run::{REQUANT, Run};
use crate::support::scratch::Scratch;

/// A descriptor as strace prints it: `3</path>`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Handle<'a> {
    number: &'a str,
    path: &'a str,
}

impl<'a> Handle<'a> {
    fn first_in(text: &'a str) -> Option<Self> {
        let (before, rest) = text.split_once('<')?;
        let number = before.rsplit(['(', ' ']).next()?;
        Some(Self { number, path: rest.split_once('>')?.0 })
    }
}

/// Runs the job, asserts both rules, and returns the trace.
fn assert_keeps_the_rules(scratch: &Scratch, job: &str) -> String {
    let calls = "openat,close,mmap,flock,read,pread64,write,pwrite64,/^rename";
    let options = format!("-f -qq -y -z -s 0 -o trace -e trace={calls}");
    Run::of(scratch.command("strace", &options).arg(REQUANT).args(job.split_whitespace()))
        .succeeds();
    let trace = String::from_utf8(scratch.read("trace")).unwrap();

    let mut open = HashMap::new();
    let mut mapped = HashSet::new();
    // For each locked path, the descriptor. None if only a mapping still holds the lock.
    let mut locks = HashMap::new();
    for line in trace.lines() {
        let call = line.split('(').next().unwrap().rsplit(' ').next().unwrap();
        if call.starts_with("rename") {
            let from = Path::new(line.split('"').nth(1).unwrap());
            let is_inside = |path: &&&str| Path::new(path).parent().unwrap().starts_with(from);
            assert_eq!(open.values().find(is_inside), None, "still open at {line}");
            continue;
        }
        let part = if call == "openat" { line.rsplit('=').next().unwrap() } else { line };
        let Some(handle) = Handle::first_in(part) else { continue };
        let Handle { number, path } = handle;
        match call {
            "openat" => _ = open.insert(number, path),
            "mmap" => _ = mapped.insert(handle),
            "flock" if line.contains("LOCK_UN") => _ = locks.remove(path),
            "flock" => _ = locks.insert(path, Some(number)),
            "close" => {
                open.remove(number);
                let holds_the_lock = locks.get(path) == Some(&Some(number));
                if holds_the_lock && mapped.contains(&handle) {
                    locks.insert(path, None);
                } else if holds_the_lock {
                    locks.remove(path);
                }
            }
            _ => {
                let is_allowed = locks.get(path).is_none_or(|holder| *holder == Some(number));
                assert!(is_allowed, "a second handle in {line}");
            }
        }
    }
    trace
}

#[test]
fn a_folder_is_closed_before_it_is_renamed() {
    let Some(()) = strace() else { return };
    let scratch = folder_with_checkpoint();
    // The last run finds every file finished.
    for flags in ["", "--resume", "--resume"] {
        let trace = assert_keeps_the_rules(&scratch, &format!("{JOB} {flags}"));
        assert!(trace.contains(r#"/.out.partial", "#), "the folder's rename is not in {trace}");
    }
}

#[test]
fn files_of_a_folder_that_are_reopened_for_each_write_are_not_locked() {
    let Some(()) = strace() else { return };
    let scratch = folder_with_checkpoint();
    // More than requant keeps open.
    for index in 0..70 {
        scratch.write(&format!("in/{index}.txt"), "a side file");
    }
    assert_keeps_the_rules(&scratch, JOB);
}

#[test]
fn a_resumed_effort_best_reads_its_partial_file_within_the_rules() {
    let Some(()) = strace() else { return };
    let (scratch, _) = killed_before_the_rename();
    let trace = assert_keeps_the_rules(&scratch, RESUMED_BEST);
    let reads_back = |line: &str| line.contains("pread64(") && line.contains(".out.gguf.partial>");
    assert!(trace.lines().any(reads_back), "nothing was read back in {trace}");
}
