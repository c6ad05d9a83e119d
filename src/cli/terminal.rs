//! All terminal output passes through here, so that control characters from a model are escaped.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::Serialize;

use super::Failure;
use super::hub_names::as_typed;

/// Writes a line to standard error. If that is closed, there is nobody left to tell.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&as_typed(&line.to_string())));
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

pub fn print_lines(lines: &[String]) -> Result<(), Failure> {
    print(&lines.iter().map(|line| printable(line) + "\n").collect::<String>())
}

/// Prints only the first document, so a command that fails after its report still emits valid JSON.
pub fn print_json(document: &impl Serialize) -> Result<(), Failure> {
    static IS_PRINTED: AtomicBool = AtomicBool::new(false);
    if IS_PRINTED.swap(true, Relaxed) {
        return Ok(());
    }
    let json =
        serde_json::to_string_pretty(document).map_err(|error| Failure::Report(error.into()))?;
    // serde_json escapes only ASCII controls. Others occur only in strings, where `\uXXXX` is
    // valid.
    let escape = |character: char| match character {
        '\n' => "\n".into(),
        _ if is_unprintable(character) => format!("\\u{:04x}", character as u32),
        _ => String::from(character),
    };
    print(&(json.chars().map(escape).collect::<String>() + "\n"))
}

fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        // A reader such as `head` has all that it wanted.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::Report(error)),
        _ => Ok(()),
    }
}

/// Whether `path` is the file or pipe that standard output goes to.
pub fn is_stdout(path: &Path) -> bool {
    #[cfg(unix)]
    if let (Ok(named), Ok(stdout)) = (rustix::fs::stat(path), rustix::fs::fstat(io::stdout())) {
        let is_device = rustix::fs::FileType::from_raw_mode(named.st_mode).is_char_device();
        // Through /dev/fd, macOS reports the descriptor's inode, but the device number of /dev.
        let is_descriptor = cfg!(target_os = "macos")
            && rustix::fs::stat("/dev/fd").is_ok_and(|folder| folder.st_dev == named.st_dev);
        let is_same_volume = is_descriptor || named.st_dev == stdout.st_dev;
        return !is_device && is_same_volume && named.st_ino == stdout.st_ino;
    }
    let _ = path;
    false
}

/// Control characters, and Unicode's bidirectional overrides, embeddings and isolates.
fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    let escape =
        |it: char| if is_unprintable(it) { it.escape_default().to_string() } else { it.into() };
    text.chars().map(escape).collect()
}

pub fn dimensions(shape: &[usize]) -> String {
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join(" x ")
}

/// A column of a table: its alignment and its heading.
#[derive(Clone, Copy)]
pub enum Column {
    Left(&'static str),
    Right(&'static str),
}

impl Column {
    pub fn heading(self) -> &'static str {
        let (Self::Left(heading) | Self::Right(heading)) = self;
        heading
    }
}

/// Lines up the columns.
pub fn table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    // One absurd name must not pad every line to its length.
    const WIDEST_COLUMN: usize = 100;
    let mut cells = vec![columns.map(|column| column.heading().to_owned())];
    cells.extend(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    let widths: [usize; N] = std::array::from_fn(|index| {
        let widest = cells.iter().map(|row| row[index].chars().count()).max();
        widest.unwrap_or(0).min(WIDEST_COLUMN)
    });
    let line = |row: &[String; N]| {
        let padded =
            row.iter().zip(widths).zip(columns).map(|((cell, width), column)| match column {
                Column::Left(_) => format!("{cell:<width$}"),
                Column::Right(_) => format!("{cell:>width$}"),
            });
        padded.collect::<Vec<_>>().join("  ").trim_end().to_string()
    };
    cells.iter().map(line).collect()
}
