//! Committed SHA-256 digests of a peer's outputs, which let a test check bytes without the peer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};

/// When this is set, the tests that run a peer rewrite its digests instead of checking them.
const RECORD: &str = "REQUANT_RECORD_DIGESTS";

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A file of digests by case name, laid out as `sha256sum` prints them.
pub struct Digests {
    path: PathBuf,
    by_case: BTreeMap<String, String>,
}

impl Digests {
    /// `path` starts from the root of the repository.
    pub fn load(path: &str) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
        let by_case = fs::read_to_string(&path)
            .unwrap()
            .lines()
            .map(|line| line.split_once("  ").expect("a digest, two spaces and a name"))
            .map(|(digest, case)| (case.to_owned(), digest.to_owned()))
            .collect();
        Self { path, by_case }
    }

    pub fn matches(&self, case: &str, output: &[u8]) -> bool {
        let Some(digest) = self.by_case.get(case) else {
            panic!("{case} has no digest: record it with `{RECORD}=1 tests/run digests_are`");
        };
        *digest == sha256(output)
    }

    /// The cases that `live` lacks, adds, or has another digest for.
    pub fn differences<'a>(&'a self, live: &'a BTreeMap<String, String>) -> Vec<&'a String> {
        let added = live.keys().filter(|case| !self.by_case.contains_key(*case));
        let stale = self.by_case.keys().filter(|case| live.get(*case) != self.by_case.get(*case));
        added.chain(stale).collect()
    }

    /// Checks that the file holds exactly the digests that the peer has just produced.
    pub fn check_or_record(&self, live: &BTreeMap<String, String>) {
        if env::var_os(RECORD).is_some() {
            let lines = live.iter().map(|(case, digest)| format!("{digest}  {case}\n"));
            return fs::write(&self.path, lines.collect::<String>()).unwrap();
        }
        let wrong = self.differences(live);
        assert!(wrong.is_empty(), "{wrong:#?} differ from the peer; {RECORD}=1 rewrites them");
    }
}
