//! Lays out a GGUF file: its header, and the place of each tensor after it.

use super::metadata::{Metadata, write_string};
use super::{MAGIC, type_id_of};
use crate::format::Format;

const VERSION: u32 = 3;

pub struct TensorHeader<'a> {
    pub name: &'a [u8],
    pub shape: &'a [usize],
    pub format: Format,
}

pub struct GgufFileLayout {
    pub header: Vec<u8>,
    /// Where each tensor starts, from the start of the file.
    pub offsets: Vec<u64>,
    pub len: u64,
}

pub fn lay_out(metadata: &Metadata, alignment: usize, tensors: &[TensorHeader]) -> GgufFileLayout {
    let mut header = MAGIC.to_vec();
    header.extend(VERSION.to_le_bytes());
    header.extend((tensors.len() as u64).to_le_bytes());
    header.extend((metadata.len() as u64).to_le_bytes());
    metadata.write(&mut header);

    let mut offsets = Vec::new();
    let mut data_len = 0;
    for tensor in tensors {
        write_string(&mut header, tensor.name);
        header.extend((tensor.shape.len() as u32).to_le_bytes());
        header.extend(tensor.shape.iter().flat_map(|&len| (len as u64).to_le_bytes()));
        header.extend(type_id_of(tensor.format).to_le_bytes());
        header.extend(u64::to_le_bytes(data_len));
        offsets.push(data_len);
        data_len +=
            tensor.format.bytes_for(tensor.shape.iter().product()).next_multiple_of(alignment)
                as u64;
    }

    let data_start = header.len().next_multiple_of(alignment) as u64;
    let offsets = offsets.iter().map(|offset| data_start + offset).collect();
    GgufFileLayout { header, offsets, len: data_start + data_len }
}
