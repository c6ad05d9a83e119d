//! A state_dict that `torch.save` has written, such as `pytorch_model.bin`.
//!
//! Such a file has a pickle that describes the tensors, and their raw bytes apart from it. A pickle
//! can name any function for Python to call. Here it is only read as data, and refused if it names
//! anything but the few [`globals`] that describe tensors. The bytes are mapped, as in safetensors.

mod archive;
mod globals;
mod legacy;
mod objects;
mod pickle;
mod state_dict;
#[cfg(test)]
mod tests;
mod zip;

use std::ops::Range;
use std::sync::Arc;

use super::safetensors::Tensor;
use crate::container::Fault;
use crate::io::Source;

/// The first read of a legacy file's pickles, which holds those of about 100 tensors.
const FIRST_LEGACY_READ: usize = 16 << 10;

/// Any pickle counts, so that one which is no model is refused for what it names.
pub fn looks_like_pytorch(bytes: &[u8]) -> bool {
    bytes.starts_with(zip::LOCAL_HEADER) || matches!(bytes, [pickle::PROTO, 2..=5, ..])
}

/// The file's tensors, in the order of their data.
pub fn read(file: &Arc<Source>, shard: usize) -> Result<Vec<Tensor>, Fault> {
    let is_archive = file.starts_with(zip::LOCAL_HEADER);
    let state_dict = if is_archive { archive::read(file) } else { legacy::read(file) }?;
    let tensors = state_dict.tensors(file, shard)?;
    file.release(0..file.len());
    Ok(tensors)
}

/// For a file of which only the first bytes have been downloaded, calls `fetch` with each range that
/// [`read`] will need. Tells whether those are enough. In a damaged file this just stops, and `read`
/// will say what is wrong.
pub fn fetch_header<E>(
    file: &[u8],
    mut fetch: impl FnMut(Range<usize>) -> Result<(), E>,
) -> Result<bool, E> {
    if !file.starts_with(zip::LOCAL_HEADER) {
        let mut len = 0;
        while len < file.len() && legacy::header_continues(&file[..len]) {
            len = (2 * len).max(FIRST_LEGACY_READ).min(file.len());
            fetch(0..len)?;
        }
        return Ok(true);
    }
    fetch(zip::tail(file))?;
    let Ok(directory) = zip::directory(file) else { return Ok(true) };
    fetch(directory)?;
    archive::header_entries(file).into_iter().try_for_each(fetch)?;
    Ok(archive::is_aligned(file))
}
