//! The `.requant.json` of an output folder, which says what requant wrote there. It never deletes
//! anything else.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::names::portable;

pub const MANIFEST: &str = ".requant.json";
const VERSION: u32 = 1;

/// Nobody edits a larger file by hand.
const LARGEST_HASHED: u64 = 64 << 20;

/// Its names are in [`portable`] form.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    files: BTreeSet<String>,
    /// The XXH3 of each file but the weights, to tell whether the user has changed it. Optional.
    hashes: Option<BTreeMap<String, String>>,
    /// A fingerprint of the model that the folder was made from. A manifest need not have one.
    source: Option<String>,
}

impl Manifest {
    pub fn new(source: Option<u64>) -> Self {
        let hashes = Some(BTreeMap::new());
        Self { version: VERSION, files: BTreeSet::new(), hashes, source: source.map(hex) }
    }

    /// None if there is none that can be read.
    pub fn of(folder: &Path) -> Option<Self> {
        let file = File::open(folder.join(MANIFEST)).ok()?;
        serde_json::from_reader(BufReader::new(file)).ok()
    }

    /// `name` is that of a finished file in `folder`.
    pub fn add(&mut self, folder: &Path, name: &Path) -> io::Result<()> {
        let path = folder.join(name);
        let is_weights = name.extension().is_some_and(|extension| extension == "safetensors");
        if !is_weights && let Some(hash) = hash_of_file(&path)? {
            self.hashes.get_or_insert_default().insert(portable(name), hash);
        }
        self.files.insert(portable(name));
        Ok(())
    }

    /// Whether requant wrote a file of this name, or it is the journal of one.
    pub fn covers(&self, name: &Path) -> bool {
        let journal_of =
            name.file_name().and_then(|it| it.to_str()?.strip_prefix('.')?.strip_suffix(".resume"));
        let file = journal_of.map_or(name.into(), |file| name.with_file_name(file));
        name == Path::new(MANIFEST) || self.files.contains(&portable(&file))
    }

    /// Whether a file is no longer what requant wrote. Where there are no hashes, a card counts as
    /// edited unless it equals its `replacement`.
    pub fn is_edited(
        &self,
        folder: &Path,
        name: &Path,
        replacement: Option<&[u8]>,
    ) -> io::Result<bool> {
        let expected = match &self.hashes {
            Some(hashes) => hashes.get(&portable(name)).cloned(),
            None if name == Path::new("README.md") => {
                Some(hex(xxh3_64(replacement.unwrap_or_default())))
            }
            None => None,
        };
        Ok(expected.is_some() && hash_of_file(&folder.join(name))? != expected)
    }
}

/// The [`OutputFile::source`](super::OutputFile::source) of an output folder, if it records one.
pub fn recorded_source(folder: &Path) -> Option<u64> {
    u64::from_str_radix(&Manifest::of(folder)?.source?, 16).ok()
}

/// None for a file that is too large, and for a pipe.
fn hash_of_file(path: &Path) -> io::Result<Option<String>> {
    let metadata = path.metadata()?;
    if !metadata.is_file() || metadata.len() > LARGEST_HASHED {
        return Ok(None);
    }
    Ok(Some(hex(xxh3_64(&fs::read(path)?))))
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}
