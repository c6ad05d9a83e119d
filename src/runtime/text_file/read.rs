//! Reads and tokenizes only as much of a file as the wanted number of tokens needs.

use std::path::Path;

use super::json::{self, Records};
use super::record::Record;
use super::stream::TokenStream;
use crate::container::checkpoint::json::with_nulls_for_nan;
use crate::container::{Container, Problem, explain_lfs_pointer};
use crate::error::terms::CHUNKS;
use crate::error::{Error, Result};
use crate::io::{TextStart, read_text_start};
use crate::model::vocabulary::ChatTemplate;
use crate::runtime::tokenizer::Tokenizer;

const LARGEST_TEXT: usize = 1 << 30;
/// A guess at the bytes per token. It is a little high for prose, so one read is usually enough.
const BYTES_PER_TOKEN: usize = 5;
/// Extra tokens to read, since the last few before a cut may differ from those of the whole text.
const SPARE_TOKENS: usize = 64;

/// Returns at least `count` tokens if the text has that many. Only the start of a long text is
/// read.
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
    let mut len = enough.saturating_mul(BYTES_PER_TOKEN);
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
        let has_records = json::has_records(path, &as_json);
        let template = if has_records { ChatTemplate::of(model)? } else { None };
        let mut stream = TokenStream::new(tokenizer, template, parses_special);
        if has_records {
            push_records(&mut stream, Records::new(&as_json, is_whole), enough).map_err(blame)?;
        } else {
            stream.push_text(text.strip_suffix('\n').unwrap_or(&text)).map_err(blame)?;
        }
        stream.flush().map_err(blame)?;

        if stream.ids.len() >= enough || is_whole {
            let path = path.display();
            warnings.extend(stream.warning().map(|warning| format!("{path}: {warning}")));
            if replaced > 0 {
                warnings.push(format!(
                    "{path}: it has bytes that are not UTF-8, which are read as U+FFFD ({replaced} in all)"
                ));
            }
            return Ok(stream.ids);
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
