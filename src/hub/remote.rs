//! A file on the hub, and the reading of a range of it.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Mutex;

use ureq::http::StatusCode;

use super::checksum::Checksum;
use super::client::{Client, HubAnswer};
use super::fault::HubFault;
use crate::error::lock;

const BUFFER_LEN: usize = 256 << 10;
/// The hub's bridge to Xet refuses to send a very large file unless it is asked for a range.
const LARGEST_WITHOUT_RANGE: u64 = 1 << 20;

#[derive(Clone)]
pub struct RemoteFile {
    /// Its path in the repository.
    pub name: String,
    pub len: u64,
    /// Names the content, and the blob in the cache.
    pub etag: String,
    pub checksum: Checksum,
}

pub struct RangeReader {
    url: String,
    len: u64,
    /// Where the hub redirected to. Going there directly saves a request against the rate limit.
    storage_url: Mutex<Option<String>>,
}

/// An answer whose bytes have not been read. Dropping it hangs up.
pub struct OpenResponse {
    answer: HubAnswer,
    /// All of the file, if the server knows no ranges.
    pub range: Range<u64>,
}

impl RangeReader {
    pub fn new(client: &Client, commit: &str, file: &RemoteFile) -> Self {
        let url = client.file_url(commit, &file.name);
        Self { url, len: file.len, storage_url: Mutex::new(None) }
    }

    pub fn open(&self, client: &Client, range: &Range<u64>) -> Result<OpenResponse, HubFault> {
        let is_small_and_whole = *range == (0..self.len) && self.len <= LARGEST_WITHOUT_RANGE;
        let answer = self.request(client, Some(range).filter(|_| !is_small_and_whole))?;
        if answer.response.status() != StatusCode::PARTIAL_CONTENT {
            if answer.number("content-length").is_some_and(|len| len != self.len) {
                return Err(HubFault::OtherContent);
            }
            return Ok(OpenResponse { answer, range: 0..self.len });
        }
        let stated = answer.header("content-range").and_then(ContentRange::parse);
        let stated = stated.ok_or(HubFault::Answer("Content-Range"))?;
        if stated.file_len.is_some_and(|len| len != self.len) {
            return Err(HubFault::OtherContent);
        } else if !stated.range.contains(&range.start) || stated.range.end > self.len {
            return Err(HubFault::Answer("Content-Range"));
        }
        Ok(OpenResponse { answer, range: stated.range })
    }

    fn request(&self, client: &Client, range: Option<&Range<u64>>) -> Result<HubAnswer, HubFault> {
        let storage_url = lock(&self.storage_url).clone();
        if let Some(url) = storage_url {
            match client.get(&url, range) {
                Ok(answer) => return Ok(answer),
                Err(fault) => {
                    *lock(&self.storage_url) = None;
                    // Any other failure may be that the URL's signature has expired.
                    if fault.may_pass() {
                        return Err(fault);
                    }
                }
            }
        }
        let answer = client.get(&self.url, range)?;
        if answer.url != self.url {
            *lock(&self.storage_url) = Some(answer.url.clone());
        }
        Ok(answer)
    }
}

impl OpenResponse {
    /// Hands `write` each run of bytes before the offset `end`, with its offset in the file.
    pub fn copy(
        self,
        end: u64,
        mut write: impl FnMut(u64, &[u8]) -> Result<(), HubFault>,
    ) -> Result<(), HubFault> {
        let Self { answer, range } = self;
        let is_page = answer.is_page();
        let has_marked_end = answer.header("transfer-encoding").is_some();
        let end = end.min(range.end);
        let mut body = answer.response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_LEN];
        let mut position = range.start;
        while position < end {
            let wanted = (end - position).min(BUFFER_LEN as u64) as usize;
            match body.read(&mut buffer[..wanted]).map_err(ureq::Error::from)? {
                0 if is_page || has_marked_end => return Err(HubFault::OtherContent),
                0 => return Err(ureq::Error::Io(io::ErrorKind::UnexpectedEof.into()).into()),
                len => {
                    write(position, &buffer[..len])?;
                    position += len as u64;
                }
            }
        }
        if end == range.end {
            // Reading the end of the body returns the connection to the pool.
            let _ = body.read(&mut buffer);
        }
        Ok(())
    }
}

struct ContentRange {
    range: Range<u64>,
    file_len: Option<u64>,
}

impl ContentRange {
    /// `bytes 0-99/1234`, with `*` for a length that is not known.
    fn parse(header: &str) -> Option<Self> {
        let (range, file_len) = header.strip_prefix("bytes ")?.split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
        Some(Self { range, file_len: file_len.parse().ok() })
    }
}
