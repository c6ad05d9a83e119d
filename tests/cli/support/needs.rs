//! What a test may need from the machine, and what happens when that is missing.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::LazyLock;

use super::run::items;
use super::scratch::Scratch;

/// Announces that a test cannot run here. In CI, where everything must run, it fails the test.
pub fn skip<T>(why: &str) -> Option<T> {
    assert!(!env::var("CI").is_ok_and(|ci| ci == "true"), "cannot skip in CI: {why}");
    // The harness would swallow `eprintln!` from a test that passes.
    io::stderr().write_all(format!("skipped: {why}\n").as_bytes()).unwrap();
    None
}

/// Where `tests/run` says that it put a peer.
pub fn installed(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// An interpreter that has the packages in `tests/requirements.txt`.
pub fn python() -> Option<PathBuf> {
    installed("REQUANT_PYTHON")
        .or_else(|| skip("tests that need the Python peers (tests/run sets REQUANT_PYTHON)"))
}

/// strace, where it is allowed to trace.
#[cfg(target_os = "linux")]
pub fn strace() -> Option<()> {
    let traced = Scratch::new().command("strace", "-qq -o /dev/null true").status();
    traced
        .is_ok_and(|status| status.success())
        .then_some(())
        .or_else(|| skip("the tests that inject faults with strace"))
}

/// What `requant devices` lists, if that is anything.
pub fn adapters() -> Option<&'static [serde_json::Value]> {
    static REPORT: LazyLock<serde_json::Value> =
        LazyLock::new(|| Scratch::new().requant("devices --json").succeeds().json());
    match items(&REPORT["devices"]) {
        [] => skip("tests that need a GPU adapter, of which there is none"),
        adapters => Some(adapters),
    }
}
