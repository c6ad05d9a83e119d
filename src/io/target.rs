//! What the path of an output leads to: a file to replace, or a stream to write through.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::iter::successors;
use std::path::{Path, PathBuf};

use clap_lex::OsStrExt;

use super::names::folder_of;
use crate::error::{Error, Result};

/// Linux's own limit on symbolic links in one path.
const MOST_LINKS: usize = 40;

/// The path, and then what each link in turn points at.
fn links_from(path: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    successors(Some(path.into()), follow).take(MOST_LINKS)
}

/// The absolute path with links followed, so that writing keeps a link. It need not exist yet.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    // NTFS would take the rest of the name for an alternate data stream, which cannot be renamed.
    if cfg!(windows) && path.file_name().is_some_and(|name| name.contains(":")) {
        return Err(io::Error::other("a name on Windows cannot have a colon"));
    }
    // Ask the OS first: it refuses loops of links, and other users' links in /tmp.
    match path.metadata() {
        Ok(_) => return path.canonicalize(),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) => {}
    }
    let end = links_from(path).last().unwrap_or_default();
    match end.file_name() {
        Some(name) => Ok(resolve(folder_of(&end))?.join(name)),
        None => std::path::absolute(end),
    }
}

/// Whether it is a pipe, a device such as /dev/null, or a descriptor's path such as /dev/stdout.
#[cfg(unix)]
pub fn is_stream(path: &Path) -> bool {
    use std::os::unix::fs::FileTypeExt;
    let is_descriptor = |link: PathBuf| {
        let folder = folder_of(&link).canonicalize().unwrap_or_default();
        folder.ends_with("fd") && (folder.starts_with("/proc") || folder.starts_with("/dev"))
    };
    path.metadata().map(|it| it.file_type()).is_ok_and(|kind| {
        kind.is_fifo() || kind.is_char_device() || links_from(path).any(is_descriptor)
    })
}

/// Whether it is NUL, by any of its spellings.
#[cfg(windows)]
pub fn is_stream(path: &Path) -> bool {
    std::path::absolute(path).is_ok_and(|path| path.as_os_str().eq_ignore_ascii_case(r"\\.\NUL"))
}

/// The same for every path that leads to one stream. A pipe has no path, only `pipe:[inode]`.
pub fn stream_name(path: &Path) -> PathBuf {
    let end = links_from(path).last().unwrap_or_default();
    path.canonicalize().unwrap_or_else(|_| end.file_name().unwrap_or_default().into())
}

pub fn open_stream(path: &Path, is_text: bool) -> io::Result<File> {
    let stream = match as_stdout(path)? {
        Some(stdout) => stdout,
        None => File::options().append(true).open(path)?,
    };
    if stream.is_terminal() && !is_text {
        return Err(io::Error::other("it is a terminal; redirect it to a file or a pipe"));
    }
    Ok(stream)
}

/// Stdout's own descriptor, if `path` leads to it. That has its own offset, and may be a socket,
/// which no path opens.
#[cfg(unix)]
fn as_stdout(path: &Path) -> io::Result<Option<File>> {
    use std::os::fd::AsFd;

    use super::FileId;
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    Ok((FileId::at(path)? == FileId::of(&stdout)?).then_some(stdout))
}

#[cfg(windows)]
fn as_stdout(_: &Path) -> io::Result<Option<File>> {
    Ok(None)
}

/// Refuses a stream as the path of an output whose other files are named after `path`.
pub fn check_takes_several_files(path: &Path) -> Result<()> {
    let problem = "it is a pipe or a device, and this output has several files";
    if is_stream(path) { Err(Error::write(path)(io::Error::other(problem))) } else { Ok(()) }
}

/// Refuses a link into another folder, as a loader would look for the data file beside the link.
pub fn check_stays_in_its_folder(path: &Path) -> Result<()> {
    let file = resolve(path).map_err(Error::write(path))?;
    if folder_of(&file) == resolve(folder_of(path)).map_err(Error::write(path))? {
        return Ok(());
    }
    let problem = format!(
        "it is a link into another folder, and this output has several files; name {}",
        file.display()
    );
    Err(Error::write(path)(io::Error::other(problem)))
}

/// Gives `new` the owner, group and mode of what it replaces, so that a private output stays
/// private, but lets the owner write. Errors are ignored, as not every file system has owners.
pub fn inherit_access(earlier: &Path, new: &Path) {
    #[cfg(unix)]
    if let Ok(earlier) = earlier.metadata() {
        use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
        let _ = chown(new, None, Some(earlier.gid()));
        let mode = match earlier.is_dir() {
            true => earlier.mode() | 0o700,
            false => earlier.mode() & 0o777 | 0o600,
        };
        let _ = std::fs::set_permissions(new, PermissionsExt::from_mode(mode));
        let _ = chown(new, Some(earlier.uid()), None);
    }
    #[cfg(not(unix))]
    let _ = (earlier, new);
}
