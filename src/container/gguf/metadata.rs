//! The keys and values of a GGUF header. Values stay encoded, so unknown ones are kept exactly. A
//! `type_id` is a value of ggml's `enum gguf_type`.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::json;

use crate::container::Problem;
use crate::container::cursor::Cursor;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

const MOST_KEYS: usize = 1 << 16;
const DEEPEST_ARRAY: usize = 8;

/// Describes a key whose value has the wrong type, worded to follow "it has".
pub type WrongKind = String;

#[derive(Clone, Default)]
pub struct Metadata {
    entries: Vec<(Vec<u8>, Value)>,
}

#[derive(Clone, Debug)]
pub struct Value {
    type_id: u32,
    bytes: Vec<u8>,
}

impl Metadata {
    pub fn read(cursor: &mut Cursor, count: u64) -> Result<Self, Problem> {
        let count = cursor.bounded(count, 13, "metadata keys")?;
        if count > MOST_KEYS {
            return Err(format!("it claims {count} metadata keys, and the limit is {MOST_KEYS}"));
        }
        let mut entries = Vec::new();
        let mut seen = HashSet::new();
        for _ in 0..count {
            let key = read_string(cursor)?;
            if !seen.insert(key) {
                return Err(format!("it has the key '{}' twice", String::from_utf8_lossy(key)));
            }
            let type_id = cursor.read()?;
            let start = cursor.position();
            skip_value(cursor, type_id, 0)?;
            entries.push((key.to_vec(), Value { type_id, bytes: cursor.since(start).to_vec() }));
        }
        Ok(Self { entries })
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn write(&self, output: &mut Vec<u8>) {
        for (key, value) in &self.entries {
            write_string(output, key);
            output.extend(value.type_id.to_le_bytes());
            output.extend(&value.bytes);
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.iter().find(|(own, _)| own == key.as_bytes()).map(|(_, value)| value)
    }

    pub fn architecture(&self) -> String {
        String::from_utf8_lossy(
            self.get("general.architecture").and_then(Value::to_text).unwrap_or_default(),
        )
        .into()
    }

    /// The integer at `<architecture>.<key>`, or the first layer's if that is a per-layer array.
    pub fn hyperparameter(&self, key: &str) -> Result<Option<usize>, WrongKind> {
        self.count(&format!("{}.{key}", self.architecture()))
    }

    /// Counts the layers but those for multi-token prediction, which fine-tunes and converters often
    /// drop.
    pub fn layers_without_mtp(&self) -> Option<usize> {
        let count = |key| self.hyperparameter(key).ok().flatten();
        Some(count("block_count")?.saturating_sub(count("nextn_predict_layers").unwrap_or(0)))
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>, WrongKind> {
        self.get_as(key, "an integer of 0 or more", Value::to_count)
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>, WrongKind> {
        self.get_as(key, "a single finite number", |value| value.to_json(0).as_f64())
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, WrongKind> {
        self.get_as(key, "true or false", |value| value.to_json(0).as_bool())
    }

    pub fn text(&self, key: &str) -> Result<Option<&[u8]>, WrongKind> {
        self.get_as(key, "a string", Value::to_text)
    }

    /// Only a key that is absent gives `None`, so a default never hides a value of the wrong kind.
    fn get_as<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, WrongKind> {
        let wrong_kind = || format!("a value for {key} that is not {kind}");
        self.get(key).map(|value| convert(value).ok_or_else(wrong_kind)).transpose()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Cow<'_, str>, &Value)> {
        self.entries.iter().map(|(key, value)| (String::from_utf8_lossy(key), value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Cow<'_, str>, &mut Value)> {
        self.entries.iter_mut().map(|(key, value)| (String::from_utf8_lossy(key), value))
    }

    pub fn remove(&mut self, key: &str) {
        self.entries.retain(|(own, _)| own != key.as_bytes());
    }

    /// Moves an existing key to the end, as llama-quantize does.
    pub fn set(&mut self, key: &str, value: Value) {
        self.remove(key);
        self.entries.push((key.into(), value));
    }
}

impl Value {
    pub fn u16(value: u16) -> Self {
        Self { type_id: 2, bytes: value.to_le_bytes().into() }
    }

    pub fn u32(value: u32) -> Self {
        Self { type_id: 4, bytes: value.to_le_bytes().into() }
    }

    pub fn i32(value: i32) -> Self {
        Self { type_id: 5, bytes: value.to_le_bytes().into() }
    }

    pub fn f32(value: f32) -> Self {
        Self { type_id: 6, bytes: value.to_le_bytes().into() }
    }

    pub fn bool(value: bool) -> Self {
        Self { type_id: 7, bytes: vec![value.into()] }
    }

    /// A u32, which is the type that llama.cpp wants for every count and id.
    pub fn count(count: usize) -> Self {
        Self::u32(count.try_into().unwrap_or(u32::MAX))
    }

    pub fn text(text: &str) -> Self {
        Self::string(text.as_bytes())
    }

    pub fn string(text: &[u8]) -> Self {
        let mut bytes = Vec::new();
        write_string(&mut bytes, text);
        Self { type_id: STRING, bytes }
    }

    pub fn strings(texts: impl ExactSizeIterator<Item = impl AsRef<[u8]>>) -> Self {
        Self::array(STRING, texts, |bytes, text| write_string(bytes, text.as_ref()))
    }

    pub fn u8s(values: &[u8]) -> Self {
        Self::array(0, values.iter(), |bytes, &value| bytes.push(value))
    }

    pub fn i32s(values: impl ExactSizeIterator<Item = i32>) -> Self {
        Self::array(5, values, |bytes, value| bytes.extend(value.to_le_bytes()))
    }

    pub fn bools(values: impl ExactSizeIterator<Item = bool>) -> Self {
        Self::array(7, values, |bytes, value| bytes.push(value.into()))
    }

    pub fn f32s(values: &[f32]) -> Self {
        Self::array(6, values.iter(), |bytes, value| bytes.extend(value.to_le_bytes()))
    }

    fn array<T>(
        element_type: u32,
        elements: impl ExactSizeIterator<Item = T>,
        write: impl Fn(&mut Vec<u8>, T),
    ) -> Self {
        let mut bytes = [&element_type.to_le_bytes()[..], &elements.len().to_le_bytes()].concat();
        elements.for_each(|element| write(&mut bytes, element));
        Self { type_id: ARRAY, bytes }
    }

    /// The type and the bytes of the value itself, or of the first element of an array.
    fn first(&self) -> Option<(u32, Cursor<'_>)> {
        let mut cursor = Cursor::new(&self.bytes, usize::MAX);
        if self.type_id != ARRAY {
            return Some((self.type_id, cursor));
        }
        let element_type = cursor.read().ok()?;
        cursor.read::<u64>().ok()?;
        Some((element_type, cursor))
    }

    pub fn array_len(&self) -> Option<usize> {
        (self.type_id == ARRAY)
            .then(|| bytemuck::pod_read_unaligned::<u64>(&self.bytes[4..12]) as usize)
    }

    pub fn retain(&mut self, keeps: impl Fn(usize) -> bool) {
        let Some((len, (element_type, mut cursor))) = self.array_len().zip(self.first()) else {
            return;
        };
        let mut next_element = || {
            let start = cursor.position();
            skip_value(&mut cursor, element_type, 0).ok().map(|()| cursor.since(start))
        };
        let kept: Vec<_> =
            (0..len).filter_map(|index| next_element().filter(|_| keeps(index))).collect();
        self.bytes =
            [&self.bytes[..4], &(kept.len() as u64).to_le_bytes(), &kept.concat()].concat();
    }

    /// The value, or an array's first element, if it is a non-negative integer of any type.
    pub fn to_count(&self) -> Option<usize> {
        let (type_id, mut cursor) = self.first()?;
        let bytes = cursor.take(scalar_bytes(type_id)?).ok()?;
        let is_count = match type_id {
            0 | 2 | 4 | 10 => true,
            1 | 3 | 5 | 11 => bytes.last()?.cast_signed() >= 0,
            _ => false,
        };
        is_count.then(|| bytes.iter().rev().fold(0, |count, &byte| count << 8 | usize::from(byte)))
    }

    /// The value, or an array's first element, if it is a string.
    pub fn to_text(&self) -> Option<&[u8]> {
        let (type_id, mut cursor) = self.first()?;
        if type_id == STRING { read_string(&mut cursor).ok() } else { None }
    }

    /// An array of more than `longest` elements becomes `{"length": n, "first": [...]}`.
    pub fn to_json(&self, longest: usize) -> serde_json::Value {
        let json = read_json(&mut Cursor::new(&self.bytes, usize::MAX), self.type_id, longest);
        json.unwrap_or_default()
    }
}

fn read_json(
    cursor: &mut Cursor,
    type_id: u32,
    longest: usize,
) -> Result<serde_json::Value, Problem> {
    Ok(match type_id {
        0 => cursor.read::<u8>()?.into(),
        1 => cursor.read::<i8>()?.into(),
        2 => cursor.read::<u16>()?.into(),
        3 => cursor.read::<i16>()?.into(),
        4 => cursor.read::<u32>()?.into(),
        5 => cursor.read::<i32>()?.into(),
        // Widened directly, 1e-5 would show as 0.000009999999747378752.
        6 => cursor.read::<f32>()?.to_string().parse::<f64>().ok().into(),
        7 => (cursor.read::<u8>()? != 0).into(),
        10 => cursor.read::<u64>()?.into(),
        11 => cursor.read::<i64>()?.into(),
        12 => cursor.read::<f64>()?.into(),
        STRING => String::from_utf8_lossy(read_string(cursor)?).into(),
        _ => {
            let element_type = cursor.read()?;
            let length = cursor.read::<u64>()? as usize;
            let first = (0..length.min(longest)).map(|_| read_json(cursor, element_type, longest));
            let first = first.collect::<Result<Vec<_>, _>>()?;
            (first.len()..length).try_for_each(|_| skip_value(cursor, element_type, 0))?;
            if length > longest {
                json!({ "length": length, "first": first })
            } else {
                first.into()
            }
        }
    })
}

fn scalar_bytes(type_id: u32) -> Option<usize> {
    match type_id {
        0 | 1 | 7 => Some(1),
        2 | 3 => Some(2),
        4..=6 => Some(4),
        10..=12 => Some(8),
        _ => None,
    }
}

fn skip_value(cursor: &mut Cursor, type_id: u32, depth: usize) -> Result<(), Problem> {
    match (type_id, scalar_bytes(type_id)) {
        (_, Some(len)) => cursor.take(len).map(drop),
        (STRING, _) => read_string(cursor).map(drop),
        (ARRAY, _) if depth == DEEPEST_ARRAY => {
            Err(format!("its arrays nest more than {depth} deep"))
        }
        (ARRAY, _) => {
            let element_type = cursor.read()?;
            let count = cursor.read()?;
            let len = scalar_bytes(element_type);
            let count = cursor.bounded(count, len.unwrap_or(8), "array elements")?;
            match len {
                Some(len) => cursor.take(count * len).map(drop),
                None => (0..count).try_for_each(|_| skip_value(cursor, element_type, depth + 1)),
            }
        }
        _ => Err(format!("its metadata has a value of unknown type {type_id}")),
    }
}

pub fn read_string<'a>(cursor: &mut Cursor<'a>) -> Result<&'a [u8], Problem> {
    let len = cursor.read()?;
    cursor.take(cursor.bounded(len, 1, "bytes in one string")?)
}

pub fn write_string(output: &mut Vec<u8>, text: &[u8]) {
    output.extend((text.len() as u64).to_le_bytes());
    output.extend(text);
}
