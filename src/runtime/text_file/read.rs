//! Reads and tokenizes only as much of a file as the wanted number of tokens needs.

use std::path::Path;

use super::json::{self, Records};
use super::record::Record;
use super::search_record;
use super::stream::TokenStream;
use crate::container::checkpoint::json::with_nulls_for_nan;
use crate::container::{Container, Problem, explain_lfs_pointer};
use crate::error::terms::CHUNKS;
use crate::error::{Error, Result};
use crate::io::{TextStart, read_text_start};
use crate::runtime::passages::{Entry, Passages};
use crate::runtime::tokenizer::Tokenizer;

const LARGEST_TEXT: usize = 1 << 30;
/// A guess at the bytes per token. It is a little high for prose, so one read is usually enough.
const BYTES_PER_TOKEN: usize = 5;
/// Extra tokens to read, since the last few before a cut may differ from those of the whole text.
const SPARE_TOKENS: usize = 64;

/// The start of a file, or all of it.
enum Content<'a> {
    Plain(&'a str),
    Records(Records<'a>),
}

/// What has been made of a [`Content`].
struct Parsed<T> {
    value: T,
    is_enough: bool,
    warning: Option<String>,
}

/// Returns at least `count` tokens if the text has that many.
pub fn tokens(
    path: &Path,
    count: usize,
    model: &Container,
    tokenizer: &Tokenizer,
    parses_special: bool,
    warnings: &mut Vec<String>,
) -> Result<Vec<u32>> {
    let blame = |problem| Error::input(path, problem);
    let enough = count.saturating_add(SPARE_TOKENS);
    read_enough(path, enough, warnings, |content| {
        let has_records = matches!(content, Content::Records(_));
        let template = if has_records { tokenizer.chat_template(model)? } else { None };
        let mut stream = TokenStream::new(tokenizer, template, parses_special);
        match content {
            Content::Records(records) => push_records(&mut stream, records, enough),
            Content::Plain(text) => stream.push_text(text.strip_suffix('\n').unwrap_or(text)),
        }
        .map_err(blame)?;
        stream.flush().map_err(blame)?;
        let is_enough = stream.ids.len() >= enough;
        Ok(Parsed { is_enough, warning: stream.warning(), value: stream.ids })
    })
}

/// Fills the `empty` passages with the lines of a plain text, or with the records of any other.
pub fn passages<'a>(
    path: &Path,
    empty: Passages<'a>,
    warnings: &mut Vec<String>,
) -> Result<Passages<'a>> {
    let entry_of = |record: Result<json::Located, json::SyntaxError>| {
        let json::Located { line, value } = record.map_err(|error| error.to_string())?;
        search_record::entry_of(value).map_err(|problem| format!("line {line}: {problem}"))
    };
    read_enough(path, empty.wanted_tokens().saturating_add(SPARE_TOKENS), warnings, |content| {
        let mut passages = empty.clone();
        let filled = match content {
            Content::Records(records) => passages.extend(records.map(entry_of)),
            Content::Plain(text) => passages.extend(text.lines().map(Entry::of_line).map(Ok)),
        };
        filled.map_err(|problem| Error::input(path, problem))?;
        Ok(Parsed { is_enough: passages.is_full(), warning: None, value: passages })
    })
}

/// Reads a start of the file that should hold this many `tokens`, and twice as much each time that
/// `parse` finds too little in it.
fn read_enough<T>(
    path: &Path,
    tokens: usize,
    warnings: &mut Vec<String>,
    parse: impl Fn(Content) -> Result<Parsed<T>>,
) -> Result<T> {
    let blame = |problem| Error::input(path, problem);
    let mut len = tokens.saturating_mul(BYTES_PER_TOKEN);
    loop {
        if len > LARGEST_TEXT && path.metadata().is_ok_and(|file| file.len() > LARGEST_TEXT as u64)
        {
            let problem = format!("requant reads at most 1 GiB of a text; pass fewer {CHUNKS}");
            return Err(blame(problem));
        }
        let TextStart { text, is_whole, replaced } = read_text_start(path, len.min(LARGEST_TEXT))?;
        if let Some(problem) = explain_lfs_pointer(text.as_bytes()) {
            return Err(blame(problem.into()));
        }
        let text = text.replace("\r\n", "\n");

        let as_json = with_nulls_for_nan(&text);
        let parsed = parse(if json::has_records(path, &as_json) {
            Content::Records(Records::new(&as_json, is_whole))
        } else {
            Content::Plain(&text)
        })?;
        if parsed.is_enough || is_whole {
            let path = path.display();
            warnings.extend(parsed.warning.map(|warning| format!("{path}: {warning}")));
            if replaced > 0 {
                warnings.push(format!(
                    "{path}: it has bytes that are not UTF-8, which are read as U+FFFD ({replaced} in all)"
                ));
            }
            return Ok(parsed.value);
        }
        len = len.saturating_mul(2);
    }
}

fn push_records(stream: &mut TokenStream, records: Records, enough: usize) -> Result<(), Problem> {
    for record in records {
        let json::Located { line, value } = record.map_err(|error| error.to_string())?;
        match Record::of(value).map_err(|problem| format!("line {line}: {problem}"))? {
            Record::Text(text) => stream.push_text(&text)?,
            Record::Chat(chat) => stream.push_chat(chat, line)?,
        }
        if stream.ids.len() >= enough {
            break;
        }
    }
    Ok(())
}
