//! The format of `torch.save` before PyTorch 1.6. It has five pickles: a magic number, a version,
//! the sizes of C's types, the state_dict, and the keys of its storages. The storages follow in the
//! order of those keys, each with its number of elements in front as an i64.

use std::collections::HashMap;

use super::objects::{Value, damaged};
use super::pickle::{self, LARGEST_PICKLE, Pickle};
use super::state_dict::StateDict;
use crate::container::Problem;
use crate::container::cursor::Cursor;
use crate::io::Source;

/// 0x1950a86a20f9469cfc6c
const MAGIC_NUMBER: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const VERSION: i64 = 1001;
const COUNT_LEN: usize = size_of::<i64>();

struct Header<'a> {
    state_dict: Pickle<'a>,
    keys: Pickle<'a>,
}

impl<'a> Header<'a> {
    fn read(cursor: &mut Cursor<'a>) -> Result<Self, Problem> {
        if !matches!(pickle::read(cursor)?.root, Value::BigInt(MAGIC_NUMBER))
            || !matches!(pickle::read(cursor)?.root, Value::Int(VERSION))
        {
            return Err("it is a pickle, but not one that torch.save has written".into());
        }
        let _type_sizes = pickle::read(cursor)?.root;
        Ok(Self { state_dict: pickle::read(cursor)?, keys: pickle::read(cursor)? })
    }
}

/// Whether the pickles go on after `start`, which is the start of a file.
pub fn header_continues(start: &[u8]) -> bool {
    let mut cursor = Cursor::new(start, LARGEST_PICKLE);
    Header::read(&mut cursor).is_err() && cursor.is_exhausted() && start.len() < LARGEST_PICKLE
}

pub fn read(file: &Source) -> Result<StateDict<'_>, Problem> {
    let mut cursor = Cursor::new(file, LARGEST_PICKLE);
    let Header { state_dict, keys } = Header::read(&mut cursor)?;
    let by_key: HashMap<_, _> =
        state_dict.objects.storages.iter().map(|storage| (storage.key, *storage)).collect();
    let bad_keys = || damaged("its list of storages does not match its tensors");

    let mut storages = HashMap::new();
    let mut position = cursor.position();
    for key in keys.objects.items(keys.root).ok_or_else(bad_keys)? {
        let Value::Text(key) = *key else { return Err(bad_keys()) };
        let storage = by_key.get(key).ok_or_else(bad_keys)?;
        let start = position + COUNT_LEN;
        let len = storage.elements.saturating_mul(storage.dtype.bits() / 8);
        let end = start.saturating_add(len);
        if end > file.len() {
            return Err("the file is truncated; download it again".into());
        }
        // The preview of a download has only the pickles.
        let count = (storage.elements as u64).to_le_bytes();
        if !file.is_hollow() && file[position..start] != count {
            return Err(format!("it is damaged: storage '{key}' has another size than it claims"));
        }
        file.release(position..start);
        storages.insert(key, start..end);
        position = end;
    }
    Ok(StateDict { pickle: state_dict, storages })
}
