//! Parses a GGUF header, and checks all of it before any tensor is handed out.

use std::collections::HashSet;
use std::sync::Arc;

use super::metadata::{Metadata, read_string};
use super::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, MAGIC, SPLIT_KEYS, format_of};
use crate::container::cursor::Cursor;
use crate::container::{Fault, Problem};
use crate::error::Result;
use crate::format::Format;
use crate::io::{Source, Span};

const LARGEST_HEADER: usize = 256 << 20;
const MOST_TENSORS: usize = 1 << 20;
/// llama.cpp reads at most four, but diffusion models have tensors with five.
const MOST_DIMENSIONS: u32 = 8;
const MOST_WEIGHTS: usize = 1 << 48;
const LARGEST_ALIGNMENT: usize = 1 << 20;

/// Reads one file, even if it is a shard.
pub fn read_file(file: Arc<Source>) -> Result<Gguf> {
    parse(&file).map_err(|fault| fault.in_file(file.path()))
}

/// Whether the header goes on after `start`, the first bytes of a file.
pub fn header_continues(start: &[u8]) -> bool {
    let mut cursor = Cursor::new(start, LARGEST_HEADER);
    read_header(&mut cursor).is_err() && cursor.is_exhausted() && start.len() < LARGEST_HEADER
}

struct GgufHeader {
    metadata: Metadata,
    alignment: usize,
    infos: Vec<TensorInfo>,
}

fn read_header(cursor: &mut Cursor) -> Result<GgufHeader, Fault> {
    cursor.take(MAGIC.len())?;
    check_version(cursor.read()?)?;
    let tensor_count = cursor.read()?;
    let key_count = cursor.read()?;
    let tensor_count = cursor.bounded(tensor_count, 24, "tensors")?;
    if tensor_count > MOST_TENSORS {
        return Err(
            format!("it claims {tensor_count} tensors, and the limit is {MOST_TENSORS}").into()
        );
    }
    let metadata = Metadata::read(cursor, key_count)?;
    let alignment = alignment(&metadata)?;
    // If a malformed `split.*` key were ignored, one shard would pass for the whole model.
    for key in SPLIT_KEYS {
        metadata.count(key).map_err(|key| format!("it has {key}"))?;
    }
    let infos = (0..tensor_count).map(|_| read_info(cursor)).collect::<Result<Vec<_>, _>>()?;
    Ok(GgufHeader { metadata, alignment, infos })
}

fn parse(file: &Arc<Source>) -> Result<Gguf, Fault> {
    let mut cursor = Cursor::new(file, LARGEST_HEADER);
    let GgufHeader { metadata, alignment, infos } = read_header(&mut cursor)?;
    let data_start = cursor.position().next_multiple_of(alignment);
    let tensor = |TensorInfo { raw_name, shape, format, offset }| {
        let start = data_start.saturating_add(offset);
        let range = start..start.saturating_add(format.bytes_for(shape.iter().product()));
        GgufTensor::stored(raw_name, shape, format, Span { source: file.clone(), range })
    };
    let tensors: Vec<_> = infos.into_iter().map(tensor).collect();
    check_tensors(&tensors, file.len())?;
    let path = file.path().into();
    let name = file.path().file_stem().unwrap_or_default().into();
    Ok(Gguf { path, name, shards: vec![file.clone()], metadata, alignment, tensors })
}

fn check_version(version: u32) -> Result<(), Problem> {
    match version {
        2 | 3 => Ok(()),
        1 => {
            Err("it is GGUF version 1, which is obsolete; convert the original weights again"
                .into())
        }
        _ if (1..=3).contains(&version.swap_bytes()) => {
            Err("it is a big-endian GGUF file; convert it with gguf-convert-endian first".into())
        }
        _ => Err(format!("it is GGUF version {version}, and requant reads versions 2 and 3")),
    }
}

fn alignment(metadata: &Metadata) -> Result<usize, Problem> {
    let Some(value) = metadata.get("general.alignment") else { return Ok(DEFAULT_ALIGNMENT) };
    // The specification asks for a multiple of 8, and ggml for a power of two.
    let usable = |alignment: &usize| {
        (alignment.is_multiple_of(8) || alignment.is_power_of_two())
            && (1..=LARGEST_ALIGNMENT).contains(alignment)
    };
    let problem =
        || format!("its general.alignment is not a multiple of 8, from 8 to {LARGEST_ALIGNMENT}");
    value.to_count().filter(usable).ok_or_else(problem)
}

struct TensorInfo {
    raw_name: Vec<u8>,
    shape: Vec<usize>,
    format: Format,
    /// From the start of the data section, not of the file.
    offset: usize,
}

fn read_info(cursor: &mut Cursor) -> Result<TensorInfo, Fault> {
    let raw_name = read_string(cursor)?.to_vec();
    let name = String::from_utf8_lossy(&raw_name);
    let rank = cursor.read::<u32>()?;
    if rank > MOST_DIMENSIONS {
        return Err(Fault::of_tensor(
            &name,
            format!("claims {rank} dimensions, and the limit is {MOST_DIMENSIONS}"),
        ));
    }
    let mut shape = (0..rank)
        .map(|_| cursor.read::<u64>().map(|len| len as usize))
        .collect::<Result<Vec<_>, _>>()?;
    shape.resize(shape.len().max(1), 1);
    // A zero counts as one, or it would hide absurd dimensions beside it.
    if shape.iter().fold(1, |product: usize, &len| product.saturating_mul(len.max(1)))
        > MOST_WEIGHTS
    {
        return Err(Fault::of_tensor(&name, format!("claims the impossible shape {shape:?}")));
    }
    let type_id = cursor.read()?;
    let format = format_of(type_id).ok_or_else(|| {
        Fault::of_tensor(
            &name,
            format!("has the unknown type {type_id}, perhaps from a fork of llama.cpp"),
        )
    })?;
    if !format.fits(shape[0]) {
        return Err(Fault::of_tensor(
            &name,
            format!("has rows of {} weights, which {format} cannot store", shape[0]),
        ));
    }
    let offset = cursor.read::<u64>()? as usize;
    Ok(TensorInfo { raw_name, shape, format, offset })
}

fn check_tensors(tensors: &[GgufTensor], file_len: usize) -> Result<(), Fault> {
    let mut names = HashSet::new();
    if let Some(tensor) = tensors.iter().find(|tensor| !names.insert(&tensor.raw_name)) {
        let name = tensor.name();
        return Err(Fault::naming(&name, format!("it has the tensor '{name}' twice")));
    }
    let mut in_file_order: Vec<_> = tensors.iter().collect();
    in_file_order.sort_by_key(|tensor| (tensor.matrix.origin().range.start, tensor.weights()));
    let mut end = 0;
    for tensor in in_file_order {
        let name = tensor.name();
        let range = &tensor.matrix.origin().range;
        if range.start < end {
            return Err(Fault::of_tensor(&name, "overlaps the one before it"));
        }
        end = range.end;
        if end > file_len {
            let problem = format!(
                "the file is truncated: it has {file_len} bytes, \
                 and tensor '{name}' claims up to {end}"
            );
            return Err(Fault::naming(&name, problem));
        }
    }
    Ok(())
}
