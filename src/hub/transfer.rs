//! Brings a file's bytes over a connection that may fail.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use ring::digest::{Context, SHA256};

use super::client::{Client, Fault, RemoteFile};
use crate::error::{Error, Result};
use crate::io::disk;

/// Before the second attempt and the third.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];
const BUFFER_LEN: usize = 1 << 20;

/// Gets how many bytes of the file are there. An error stops the transfer.
type Report<'a> = &'a dyn Fn(u64) -> Result<()>;

pub fn retrying<T>(mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T, Fault> {
    for pause in PAUSES {
        match attempt() {
            Err(fault) if fault.may_pass() => thread::sleep(pause),
            result => return result,
        }
    }
    attempt()
}

/// Completes the file at `path`, which an earlier attempt or an earlier run may have begun.
pub fn complete(client: &Client, file: &RemoteFile, path: &Path, report: Report) -> Result<()> {
    let mut furthest = len_of(path);
    loop {
        match retrying(|| append(client, file, path, report).and_then(|()| verify(file, path))) {
            // A large file may take any number of connections, as long as it grows.
            Err(fault) if fault.may_pass() && len_of(path) > furthest => furthest = len_of(path),
            result => return result.map_err(|fault| client.explain(fault, Some(&file.name))),
        }
    }
}

fn len_of(path: &Path) -> u64 {
    path.metadata().map_or(0, |it| it.len())
}

fn append(client: &Client, file: &RemoteFile, path: &Path, report: Report) -> Result<(), Fault> {
    let unwritable = |cause| Error::write(path)(cause);
    let output = File::options().write(true).create(true).truncate(false).open(path);
    let (mut output, present) = (output.map_err(unwritable)?, len_of(path));
    if present == file.len {
        return Ok(());
    }
    let (mut position, body) = client.read(file, if present < file.len { present } else { 0 })?;
    output.set_len(position).and(output.seek(SeekFrom::Start(position))).map_err(unwritable)?;
    let mut body = BufReader::with_capacity(BUFFER_LEN, body);
    while position < file.len {
        report(position)?;
        let bytes = body.fill_buf().map_err(ureq::Error::from)?;
        let len = bytes.len();
        if len == 0 {
            return Err(ureq::Error::Io(io::ErrorKind::UnexpectedEof.into()).into());
        }
        output.write_all(bytes).map_err(unwritable)?;
        body.consume(len);
        position += len as u64;
    }
    Ok(disk::sync(&output).map_err(unwritable)?)
}

/// Deletes a file that differs from its SHA-256. Small files have another kind of ETag.
fn verify(file: &RemoteFile, path: &Path) -> Result<(), Fault> {
    let is_sha256 = file.etag.len() == 64 && file.etag.bytes().all(|it| it.is_ascii_hexdigit());
    if is_sha256 && !sha256(path).map_err(Error::read(path))?.eq_ignore_ascii_case(&file.etag) {
        fs::remove_file(path).map_err(Error::write(path))?;
        return Err(Fault::Damaged);
    }
    Ok(())
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(BUFFER_LEN, File::open(path)?);
    let mut context = Context::new(&SHA256);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        context.update(bytes);
        let len = bytes.len();
        reader.consume(len);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
