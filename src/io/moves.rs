//! Renames finished outputs into place: all of them, or none.

use std::path::Path;
use std::{fs, io};

use super::disk;
use super::names::hidden_sibling;
use crate::error::{Error, Result};

/// A rename of a finished file or folder.
pub struct Move<'a> {
    /// The output, for messages.
    pub named: &'a Path,
    pub from: &'a Path,
    pub to: &'a Path,
}

/// Makes all the moves in order, or none.
pub fn replace_all(moves: &[Move]) -> Result<()> {
    // `rename` atomically replaces one file, but not a folder or several files. So the earlier
    // outputs are first renamed to `.<name>.previous`, starting with the file that refers to the
    // others. That way, a mix of old and new files never loads as one model.
    let asides: Vec<_> = moves.iter().map(|step| hidden_sibling(step.to, "previous")).collect();
    let mut stepping_aside = Vec::new();
    for (step, aside) in moves.iter().zip(&asides).rev() {
        let is_in_the_way = step.to.is_dir() || (moves.len() > 1 && step.to.exists());
        if is_in_the_way {
            stepping_aside.push(Move { named: step.named, from: step.to, to: aside });
        }
    }
    let renames: Vec<_> = stepping_aside.iter().chain(moves).collect();

    for (done, Move { named, from, to }) in renames.iter().enumerate() {
        if let Err(error) = disk::rename(from, to) {
            for undone in renames[..done].iter().rev() {
                let _ = disk::rename(undone.to, undone.from);
            }
            return Err(Error::write(named)(error));
        }
    }
    for aside in asides {
        let _ = if aside.is_dir() { fs::remove_dir_all(aside) } else { fs::remove_file(aside) };
    }
    Ok(())
}

/// Tells where the finished outputs are, when another program holds the earlier ones open.
pub fn with_advice(cause: &io::Error, moves: &[Move]) -> io::Error {
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    let kept = match moves {
        [Move { from, .. }] => format!("the finished output beside it, {}", name(from)),
        _ => "each finished output, .<name>.partial".into(),
    };
    let advice = format!("{cause}; close any program that uses it, and then rename {kept}");
    io::Error::new(cause.kind(), advice)
}
