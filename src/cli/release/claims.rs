//! A release replaces and removes files under names that the user did not give. So it takes only a
//! name that is free, or that an earlier release in the folder has taken.

use std::fs;
use std::path::{Path, PathBuf};

use requant::{Error, GeneratedFile, Model};

use super::card::link_target;
use super::journal::Journal;
use crate::failure::Failure;

pub fn generated_file(path: PathBuf) -> Result<GeneratedFile, Failure> {
    match GeneratedFile::new(&path) {
        Err(Error::Write { .. }) if path.is_file() => Err(Failure::Occupied(path)),
        file => Ok(file?),
    }
}

pub fn check(path: &Path, card: &GeneratedFile, journal: &Journal) -> Result<(), Failure> {
    let Ok(file) = path.symlink_metadata() else { return Ok(()) };
    let is_listed =
        card.read().is_some_and(|text| text.contains(&format!("]({})", link_target(path))));
    let card_time = fs::metadata(card.path()).and_then(|card| card.modified());
    let is_unchanged = file.modified().is_ok_and(|own| card_time.is_ok_and(|card| own <= card));
    let is_own = journal.has_claimed(path) || (is_listed && is_unchanged);
    if is_own && !file.is_symlink() { Ok(()) } else { Err(Failure::Occupied(path.into())) }
}

/// A card also lists an imatrix that the user has given.
pub fn check_imatrix(path: &Path) -> Result<(), Failure> {
    let Ok(imatrix) = Model::open(path) else { return Ok(()) };
    let contents = imatrix.inspect();
    let datasets = contents.metadata().find(|(key, _)| *key == "imatrix.datasets");
    match datasets {
        Some((_, names)) if names.contains("the built-in text") => Ok(()),
        _ => Err(Failure::Occupied(path.into())),
    }
}
