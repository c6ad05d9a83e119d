//! The calls that file systems differ on: positional reads and writes, syncs and renames.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

/// Each pause before another attempt at a rename is twice the last, so they add up to 5 seconds.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const PAUSES: u32 = 9;

/// Renames, and waits a while for a file that [is held](is_held). On Windows, virus scanners and
/// indexers open each new file for a moment, and neither it nor its folder can move meanwhile.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    for attempt in 0..PAUSES {
        match fs::rename(from, to) {
            Err(error) if is_held(&error) => thread::sleep(FIRST_PAUSE * (1 << attempt)),
            result => return result,
        }
    }
    fs::rename(from, to)
}

/// Whether a rename may have failed only because another program has a file open. Unix sees that
/// too, on an SMB share or on a Windows drive under WSL.
pub fn is_held(error: &io::Error) -> bool {
    const ERROR_SHARING_VIOLATION: i32 = 32;
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ResourceBusy)
        || (cfg!(windows) && error.raw_os_error() == Some(ERROR_SHARING_VIOLATION))
}

/// Flushes a file to its disk, as far as its file system can.
pub fn sync(file: &File) -> io::Result<()> {
    let mut result = file.sync_all();
    // On macOS that was F_FULLFSYNC, which most SMB servers refuse although they have fsync.
    if cfg!(target_os = "macos") && result.as_ref().is_err_and(is_unsupported) {
        result = plain_fsync(file);
    }
    match result {
        Err(error) if is_unsupported(&error) => Ok(()),
        result => result,
    }
}

#[cfg(unix)]
fn plain_fsync(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fsync(file)?)
}

#[cfg(windows)]
fn plain_fsync(file: &File) -> io::Result<()> {
    file.sync_all()
}

fn is_unsupported(error: &io::Error) -> bool {
    // The codes for "not supported". ENOTSUP and EOPNOTSUPP are the same number only on Linux.
    #[cfg(unix)]
    const CODES: &[i32] =
        &[libc::ENOTSUP, libc::EOPNOTSUPP, libc::EINVAL, libc::ENOSYS, libc::ENOTTY];
    // ERROR_INVALID_FUNCTION and ERROR_NOT_SUPPORTED.
    #[cfg(windows)]
    const CODES: &[i32] = &[1, 50];
    error.raw_os_error().is_some_and(|code| CODES.contains(&code))
}

#[cfg(unix)]
pub fn read_exact_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(unix)]
pub fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
pub fn read_exact_at(file: &File, mut offset: u64, mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let read = std::os::windows::fs::FileExt::seek_read(file, bytes, offset)?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        offset += read as u64;
        bytes = &mut bytes[read..];
    }
    Ok(())
}

#[cfg(windows)]
pub fn write_all_at(file: &File, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        offset += written as u64;
        bytes = &bytes[written..];
    }
    Ok(())
}
