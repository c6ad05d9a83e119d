//! The format of `torch.save` since PyTorch 1.6: a ZIP archive with one folder of any name. That
//! holds the pickle as `data.pkl`, and each storage as `data/<key>`.

use std::collections::HashMap;
use std::ops::Range;

use super::pickle::{self, LARGEST_PICKLE};
use super::state_dict::StateDict;
use super::zip::{self, Entry};
use crate::container::Problem;
use crate::container::cursor::Cursor;
use crate::io::Source;

const PICKLE: &str = "data.pkl";
/// Older files lack this entry, and are little-endian.
const BYTE_ORDER: &str = "byteorder";
const STORAGE_FOLDER: &str = "data/";

pub fn read(file: &Source) -> Result<StateDict<'_>, Problem> {
    let entries = zip::entries(file)?;
    let content = |name| match find(&entries, name) {
        Some(entry) => entry.data(file).map(|range| Some(&file[range])),
        None => Ok(None),
    };
    let pickled = content(PICKLE)?;
    let pickled = pickled.ok_or("it is a ZIP archive, but not one that torch.save has written")?;
    let pickle = pickle::read(&mut Cursor::new(pickled, LARGEST_PICKLE))?;
    if content(BYTE_ORDER)?.is_some_and(|order| order != b"little") {
        return Err("its tensors are big-endian; load it in PyTorch and save it again".into());
    }

    let mut storages = HashMap::new();
    for entry in &entries {
        let Some(key) = name_in_folder(entry).strip_prefix(STORAGE_FOLDER) else { continue };
        // In the preview of a download, each local header would cost a request.
        let data = if file.is_hollow() { entry.aligned_data() } else { entry.data(file) }?;
        file.release(entry.extent.start..entry.extent.start + 1);
        storages.insert(key, data);
    }
    Ok(StateDict { pickle, storages })
}

/// What [`read`] needs of a preview besides the archive's directory.
pub fn header_entries(file: &[u8]) -> Vec<Range<usize>> {
    let entries = zip::entries(file).unwrap_or_default();
    let found = [PICKLE, BYTE_ORDER].into_iter().filter_map(|name| find(&entries, name));
    let capped = |Range { start, end }: Range<usize>| start..end.min(start + 2 * LARGEST_PICKLE);
    found.map(|entry| capped(entry.extent.clone())).collect()
}

/// Whether the entries lie where PyTorch puts them, which a preview relies on. One that another
/// program has packed again does not. This reads the [`header_entries`].
pub fn is_aligned(file: &[u8]) -> bool {
    let entries = zip::entries(file).unwrap_or_default();
    let is_elsewhere = |entry: &Entry| match entry.data(file) {
        Ok(data) => entry.aligned_data() != Ok(data),
        Err(_) => false,
    };
    !find(&entries, PICKLE).is_some_and(is_elsewhere)
}

fn find<'a, 'b>(entries: &'a [Entry<'b>], name: &str) -> Option<&'a Entry<'b>> {
    entries.iter().find(|entry| name_in_folder(entry) == name)
}

/// The folder is named after the file as it was saved, which need not be UTF-8.
fn name_in_folder<'a>(entry: &Entry<'a>) -> &'a str {
    let inner = entry.name.splitn(2, |&byte| byte == b'/').nth(1);
    inner.and_then(|name| str::from_utf8(name).ok()).unwrap_or_default()
}
