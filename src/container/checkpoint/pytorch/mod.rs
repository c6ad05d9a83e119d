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
use crate::container::{Fault, Problem};
use crate::io::Source;
use state_dict::StateDict;

/// The first read of a legacy file's pickles, which holds those of about 100 tensors.
const FIRST_LEGACY_READ: usize = 16 << 10;

/// Any pickle counts, so that one which is no model is refused for what it names.
pub fn looks_like_pytorch(bytes: &[u8]) -> bool {
    bytes.starts_with(zip::LOCAL_HEADER) || matches!(bytes, [pickle::PROTO, 2..=5, ..])
}

/// The file's tensors, in the order of their data.
pub fn read(file: &Arc<Source>, shard: usize) -> Result<Vec<Tensor>, Fault> {
    let tensors = state_dict_of(file)?.tensors(file, shard, None)?;
    file.release(0..file.len());
    Ok(tensors)
}

/// The tensor of a file that holds just one, in no dict. It gets this `name`.
pub fn read_lone_tensor(file: &Arc<Source>, name: &str) -> Result<Tensor, Fault> {
    let tensors = state_dict_of(file)?.tensors(file, 0, Some(name))?;
    let [tensor] = tensors.try_into().map_err(|_| "it does not hold exactly one tensor")?;
    Ok(tensor)
}

fn state_dict_of(file: &Source) -> Result<StateDict<'_>, Problem> {
    if file.starts_with(zip::LOCAL_HEADER) { archive::read(file) } else { legacy::read(file) }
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
