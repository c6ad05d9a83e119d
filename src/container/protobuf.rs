//! Reads protobuf's wire format.

use std::ops::Range;

use crate::container::Problem;

const TRUNCATED: &str = "the file is truncated or damaged: a field runs past its end";

pub struct WireField {
    pub number: u64,
    pub value: WireValue,
    /// The whole field, with its tag.
    pub range: Range<usize>,
}

pub enum WireValue {
    Varint(i64),
    Fixed32([u8; 4]),
    Fixed64,
    Bytes(Range<usize>),
}

/// Walks over a range of a file. The ranges that it returns count from the file's start.
pub struct Wire<'a> {
    file: &'a [u8],
    rest: Range<usize>,
}

impl<'a> Wire<'a> {
    pub fn new(file: &'a [u8], range: Range<usize>) -> Self {
        Self { file, rest: range }
    }

    pub fn field(&mut self) -> Result<Option<WireField>, Problem> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let start = self.rest.start;
        let key = self.varint()?.cast_unsigned();
        let value = match (key >> 3, key & 7) {
            (1.., 0) => WireValue::Varint(self.varint()?),
            (1.., 1) => self.take(8).map(|_| WireValue::Fixed64)?,
            (1.., 2) => {
                self.varint().and_then(|len| self.take(len as usize)).map(WireValue::Bytes)?
            }
            (1.., 5) => WireValue::Fixed32(bytemuck::pod_read_unaligned(&self.file[self.take(4)?])),
            _ => return Err(format!("the file is damaged: no protobuf field at byte {start}")),
        };
        Ok(Some(WireField { number: key >> 3, value, range: start..self.rest.start }))
    }

    fn take(&mut self, len: usize) -> Result<Range<usize>, Problem> {
        if len > self.rest.len() {
            return Err(TRUNCATED.into());
        }
        self.rest.start += len;
        Ok(self.rest.start - len..self.rest.start)
    }

    fn varint(&mut self) -> Result<i64, Problem> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.file[self.rest.next().ok_or(TRUNCATED)?];
            value |= i64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err("the file is damaged: a varint is longer than 10 bytes".into())
    }
}

impl WireValue {
    /// The elements of a repeated integer field, which come either packed or one to a field.
    pub fn for_each_integer(&self, file: &[u8], mut visit: impl FnMut(i64)) -> Result<(), Problem> {
        match self {
            Self::Varint(value) => visit(*value),
            Self::Bytes(range) => {
                let mut packed = Wire::new(file, range.clone());
                while !packed.rest.is_empty() {
                    visit(packed.varint()?);
                }
            }
            _ => return Err("the file is damaged: an integer field holds something else".into()),
        }
        Ok(())
    }
}
