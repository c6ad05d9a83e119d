//! Text files, which are read and not mapped.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;

use crate::error::terms::IMATRIX;
use crate::error::{Error, Result};

/// A file in which more than one character in so many is NUL or undecodable is binary, or in
/// another encoding.
const CHARACTERS_PER_STRAY: usize = 20;

const NOT_UTF_8: &str = "it is not UTF-8 text; save it as UTF-8";

/// The start of a text that a person has saved.
pub struct TextStart {
    pub text: String,
    pub is_whole: bool,
    /// How many of its characters are a U+FFFD in the place of bytes that could not be decoded.
    pub replaced: usize,
}

pub fn open_regular(path: &Path) -> io::Result<File> {
    // Checked before opening, which on a pipe would block until there is a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path)
}

/// Reads a file of a model, of at most `limit` bytes. Its loaders take nothing but UTF-8.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    check_len(path, limit)?;
    let bytes = read_start(path, limit)?;
    let (text, is_malformed) = UTF_8.decode_with_bom_removal(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(Error::input(path, NOT_UTF_8));
    }
    Ok(text.into())
}

/// Reads a file that a person has typed, of at most `limit` bytes.
pub fn read_typed_text(path: &Path, limit: usize) -> Result<String> {
    check_len(path, limit)?;
    Ok(read_text_start(path, limit)?.text)
}

/// Reads about `len` bytes, as UTF-8 unless a byte order mark says UTF-16.
pub fn read_text_start(path: &Path, len: usize) -> Result<TextStart> {
    let bytes = read_start(path, len + 1)?;
    let is_whole = bytes.len() <= len;
    let (text, _, is_malformed) = UTF_8.decode(&bytes);
    let mut text = text.into_owned();
    if !is_whole {
        // The cut may have gone through the last character.
        text.pop();
    }
    let replaced = if is_malformed { text.matches(char::REPLACEMENT_CHARACTER).count() } else { 0 };
    let strays = replaced + text.matches('\0').count();
    if strays > 0
        && let Some(problem) = explain_binary(&bytes)
    {
        return Err(Error::input(path, problem));
    }
    if strays > 1 + text.chars().count() / CHARACTERS_PER_STRAY {
        return Err(Error::input(path, NOT_UTF_8));
    }
    Ok(TextStart { text, is_whole, replaced })
}

/// Up to `len` bytes.
pub fn read_start(path: &Path, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = |file: File| file.take(len as u64).read_to_end(&mut bytes);
    open_regular(path).and_then(read).map_err(Error::read(path))?;
    Ok(bytes)
}

fn check_len(path: &Path, limit: usize) -> Result<()> {
    if path.metadata().is_ok_and(|file| file.len() > limit as u64) {
        let problem = format!("it is larger than the limit of {} MiB", limit >> 20);
        return Err(Error::input(path, problem));
    }
    Ok(())
}

/// Knows by their magic numbers the files that are mistaken for a text. Some start with so much
/// text that counting stray bytes would let them pass.
fn explain_binary(bytes: &[u8]) -> Option<String> {
    const EXPORT: &str = "export it as JSONL, as `Dataset.to_json` does";
    const UNPACK: &str = "unpack it first";
    const MODEL: &str = "check the order of the arguments";
    let imatrix = format!("pass an imatrix to {IMATRIX}");
    let (kind, remedy) = match bytes {
        [b'G', b'G', b'U', b'F', ..] => ("a GGUF file", &*imatrix),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => ("a safetensors file", MODEL),
        [0x08, ..] => ("an ONNX model", MODEL),
        [b'P', b'A', b'R', b'1', ..] => ("a Parquet file", EXPORT),
        [b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..] => {
            ("an Arrow file", EXPORT)
        }
        [0x1f, 0x8b, ..] => ("a gzip file", UNPACK),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("a Zstandard file", UNPACK),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => ("an xz file", UNPACK),
        [b'B', b'Z', b'h', ..] => ("a bzip2 file", UNPACK),
        [b'P', b'K', 3, 4, ..] => ("a zip file", UNPACK),
        [b'%', b'P', b'D', b'F', ..] => ("a PDF file", "save its text as UTF-8"),
        _ => return None,
    };
    Some(format!("it is {kind}, not text; {remedy}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_ends_between_characters_wherever_it_is_cut() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "aé€😀z";
        let marked = format!("\u{feff}{text}");
        let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), marked.as_bytes(), &utf16] {
            std::fs::write(&file, bytes).unwrap();
            for len in 0..bytes.len() + 2 {
                let start = read_text_start(file.path(), len).unwrap();
                assert!(text.starts_with(&start.text), "{len}: {:?}", start.text);
                assert_eq!(start.is_whole, len >= bytes.len());
                assert_eq!(start.is_whole, start.text == text);
            }
        }
    }
}
