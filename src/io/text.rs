//! Text files, which are read and not mapped.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::terms::IMATRIX;
use crate::error::{Error, Result};

pub fn open_regular(path: &Path) -> io::Result<File> {
    // Checked before opening, which on a pipe would block until there is a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path)
}

/// Reads a text file, and fails if it has more than `limit` bytes.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    if path.metadata().is_ok_and(|file| file.len() > limit as u64) {
        let problem = format!("it is larger than the limit of {} MiB", limit >> 20);
        return Err(Error::input(path, problem));
    }
    read_text_start(path, limit).map(|(text, _)| text)
}

/// Reads up to `len` bytes, cut at a character boundary. Also tells whether that is the whole file.
pub fn read_text_start(path: &Path, len: usize) -> Result<(String, bool)> {
    let mut bytes = Vec::new();
    let read = |file: File| file.take(len as u64 + 1).read_to_end(&mut bytes);
    let is_whole = open_regular(path).and_then(read).map_err(Error::read(path))? <= len;
    if bytes.starts_with(b"GGUF") && bytes.contains(&0) {
        let problem = format!("it is a GGUF file, not text; pass an imatrix to {IMATRIX}");
        return Err(Error::input(path, problem));
    } else if !is_whole {
        let is_continuation = |byte: &u8| byte & 0xc0 == 0x80;
        bytes.truncate(bytes.iter().rposition(|byte| !is_continuation(byte)).unwrap_or(0));
    }
    // UTF-16 without a byte order mark can be valid UTF-8, but its NUL bytes give it away.
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::input(path, "it is not UTF-8 text; save it as UTF-8"))?;
    // Editors on Windows put a byte order mark on UTF-8 too.
    Ok((text.trim_start_matches('\u{feff}').into(), is_whole))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_ends_between_characters_wherever_it_is_cut() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "aé€😀z";
        std::fs::write(&file, text).unwrap();
        for len in 0..text.len() + 2 {
            let expected = (text[..text.floor_char_boundary(len)].into(), len >= text.len());
            assert_eq!(read_text_start(file.path(), len).unwrap(), expected);
        }
    }
}
