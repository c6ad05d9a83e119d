//! The ZIP archive that `torch.save` writes, as PKWARE's APPNOTE.TXT defines it. Its entries are not
//! compressed, so each is a range of the mapped file.

use std::ops::Range;

use crate::container::Problem;
use crate::container::cursor::Cursor;

pub const LOCAL_HEADER: &[u8] = b"PK\x03\x04";
const DIRECTORY_HEADER: &[u8] = b"PK\x01\x02";
const END: &[u8] = b"PK\x05\x06";
const ZIP64_END: &[u8] = b"PK\x06\x06";
const ZIP64_LOCATOR: &[u8] = b"PK\x06\x07";

// The lengths of the records' fixed parts.
const LOCAL_HEADER_LEN: usize = 30;
const DIRECTORY_HEADER_LEN: usize = 46;
const END_LEN: usize = 22;
const ZIP64_END_LEN: usize = 56;
const ZIP64_LOCATOR_LEN: usize = 20;

/// The id of the extra field that has the sizes and offsets which do not fit 32 bits.
const ZIP64_FIELD: u16 = 1;
/// The compression method that compresses nothing.
const STORED: usize = 0;
/// PyTorch pads each local header so that its data starts at a multiple of this.
const ALIGNMENT: usize = 64;

/// Holds the end records, and a comment of any usual length after them.
const TAIL_LEN: usize = 4 << 10;
/// An entry takes under 100 bytes.
const LARGEST_DIRECTORY: usize = 32 << 20;

pub struct Entry<'a> {
    pub name: &'a [u8],
    len: usize,
    is_compressed: bool,
    /// From its local header up to the next one, or up to the central directory.
    pub extent: Range<usize>,
}

/// The end of the file, which [`directory`] reads.
pub fn tail(file: &[u8]) -> Range<usize> {
    file.len().saturating_sub(TAIL_LEN)..file.len()
}

/// Where the central directory is, which lists the entries.
pub fn directory(file: &[u8]) -> Result<Range<usize>, Problem> {
    let tail = &file[tail(file)];
    let end_at = tail.windows(END_LEN).rposition(|record| record.starts_with(END));
    let end_at = end_at.ok_or("the file is truncated; download it again")?;
    let end = Record(&tail[end_at..]);
    let locator = end_at.checked_sub(ZIP64_LOCATOR_LEN);
    let locator = locator.and_then(|at| Record::at(tail, at, ZIP64_LOCATOR, ZIP64_LOCATOR_LEN));
    let (len, start) = match locator {
        Some(locator) => {
            let end = Record::at(file, locator.u64(8), ZIP64_END, ZIP64_END_LEN);
            let end = end.ok_or_else(damaged)?;
            (end.u64(40), end.u64(48))
        }
        None => (end.u32(12), end.u32(16)),
    };
    if len > LARGEST_DIRECTORY {
        let limit = LARGEST_DIRECTORY >> 20;
        return Err(format!("its ZIP directory claims more than the limit of {limit} MiB"));
    }
    within(start, len, file.len()).ok_or_else(damaged)
}

/// The entries, in the order of their data. This reads only the [`tail`] and the [`directory`].
pub fn entries(file: &[u8]) -> Result<Vec<Entry<'_>>, Problem> {
    let directory = directory(file)?;
    let mut cursor = Cursor::new(&file[directory.clone()], LARGEST_DIRECTORY);
    let mut entries = Vec::new();
    while cursor.remaining() > 0 {
        entries.push(Entry::read(&mut cursor).ok_or_else(damaged)?);
    }
    entries.sort_by_key(|entry| entry.extent.start);
    let mut next = directory.start;
    for entry in entries.iter_mut().rev() {
        if entry.extent.start >= next {
            return Err(damaged());
        }
        entry.extent.end = next;
        next = entry.extent.start;
    }
    Ok(entries)
}

impl<'a> Entry<'a> {
    /// Reads a header of the central directory. The entry's extent is still empty.
    fn read(cursor: &mut Cursor<'a>) -> Option<Self> {
        let fixed = cursor.take(DIRECTORY_HEADER_LEN).ok()?;
        let header = Record::at(fixed, 0, DIRECTORY_HEADER, DIRECTORY_HEADER_LEN)?;
        let name = cursor.take(header.u16(28)).ok()?;
        let extra = cursor.take(header.u16(30)).ok()?;
        let _comment = cursor.take(header.u16(32)).ok()?;

        // A field that is all ones has its value in the ZIP64 field, in the order of these lines.
        let mut wide_values = zip64_field(extra).as_chunks().0.iter();
        let mut widen = |narrow: usize| match narrow as u32 {
            u32::MAX => wide_values.next().map(|&bytes| u64::from_le_bytes(bytes) as usize),
            _ => Some(narrow),
        };
        let len = widen(header.u32(24))?;
        let _compressed_len = widen(header.u32(20))?;
        let start = widen(header.u32(42))?;
        let is_compressed = header.u16(10) != STORED;
        Some(Self { name, len, is_compressed, extent: start..start })
    }

    /// Where its data is. That follows the local header, whose length only that header tells.
    pub fn data(&self, file: &[u8]) -> Result<Range<usize>, Problem> {
        if self.is_compressed {
            let problem = "it is a compressed ZIP archive, which torch.save does not write; load it in PyTorch and save it again";
            return Err(problem.into());
        }
        let header = Record::at(file, self.extent.start, LOCAL_HEADER, LOCAL_HEADER_LEN);
        let header = header.ok_or_else(damaged)?;
        let name_len = header.u16(26);
        let extra_len = header.u16(28);
        let start = self.extent.start + LOCAL_HEADER_LEN + name_len + extra_len;
        within(start, self.len, self.extent.end).ok_or_else(damaged)
    }

    /// Where its data is if PyTorch wrote the archive, found without the local header: the data is
    /// aligned, and only a descriptor of up to 24 bytes lies between it and the next entry.
    pub fn aligned_data(&self) -> Result<Range<usize>, Problem> {
        let latest_start = self.extent.end.checked_sub(self.len).ok_or_else(damaged)?;
        let start = latest_start / ALIGNMENT * ALIGNMENT;
        Ok(start..start + self.len)
    }
}

/// The content of the ZIP64 field among an entry's extra fields. It is empty if there is none.
fn zip64_field(extra: &[u8]) -> &[u8] {
    let mut cursor = Cursor::new(extra, extra.len());
    while let Ok([id, len]) = cursor.read::<[u16; 2]>()
        && let Ok(content) = cursor.take(len.into())
    {
        if id == ZIP64_FIELD {
            return content;
        }
    }
    &[]
}

fn within(start: usize, len: usize, limit: usize) -> Option<Range<usize>> {
    start.checked_add(len).filter(|&end| end <= limit).map(|end| start..end)
}

fn damaged() -> Problem {
    "its ZIP archive is damaged; download it again".into()
}

/// The fixed part of a record. Its fields are read by their offsets.
struct Record<'a>(&'a [u8]);

impl<'a> Record<'a> {
    fn at(bytes: &'a [u8], start: usize, signature: &[u8], len: usize) -> Option<Self> {
        let record = &bytes[within(start, len, bytes.len())?];
        record.starts_with(signature).then_some(Self(record))
    }

    fn field<T: bytemuck::Pod>(&self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&self.0[offset..][..size_of::<T>()])
    }

    fn u16(&self, offset: usize) -> usize {
        self.field::<u16>(offset).into()
    }

    fn u32(&self, offset: usize) -> usize {
        self.field::<u32>(offset) as usize
    }

    fn u64(&self, offset: usize) -> usize {
        self.field::<u64>(offset) as usize
    }
}
