//! Writes protobuf's wire format, around holes for the data that the engine fills in.

use std::ops::Range;

use super::Span;

/// Smaller spans are copied while planning, since an engine task would cost more than the copy.
const SMALLEST_HOLE: usize = 256;

#[derive(Clone)]
pub enum Fill {
    Copy(Box<Span>),
    /// A tensor that the engine computes, by its index in [`super::TensorData::Planned`].
    Planned(usize),
    /// Padding, which nothing writes.
    Zeros,
}

#[derive(Default)]
pub struct Splice {
    pub len: usize,
    /// The bytes of the message, with the holes left out.
    bytes: Vec<u8>,
    pub holes: Vec<(Range<usize>, Fill)>,
}

impl Splice {
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        self.len += bytes.len();
    }

    pub fn push_fill(&mut self, fill: Fill, len: usize) {
        match fill {
            Fill::Copy(span) if len < SMALLEST_HOLE => {
                self.push_bytes(span.bytes());
            }
            fill => {
                self.holes.push((self.len..self.len + len, fill));
                self.len += len;
            }
        }
    }

    pub fn push_spans(&mut self, spans: &[Span]) {
        for span in spans {
            self.push_fill(Fill::Copy(span.clone().into()), span.range.len());
        }
    }

    fn push_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push_bytes(&[value as u8 | 0x80]);
            value >>= 7;
        }
        self.push_bytes(&[value as u8]);
    }

    pub fn int(&mut self, number: u64, value: i64) {
        self.push_varint(number << 3);
        self.push_varint(value.cast_unsigned());
    }

    pub fn float(&mut self, number: u64, value: f32) {
        self.push_varint(number << 3 | 5);
        self.push_bytes(&value.to_le_bytes());
    }

    /// Starts a field whose `len` bytes the caller pushes next.
    pub fn start_bytes(&mut self, number: u64, len: usize) {
        self.push_varint(number << 3 | 2);
        self.push_varint(len as u64);
    }

    pub fn text(&mut self, number: u64, text: &str) {
        self.start_bytes(number, text.len());
        self.push_bytes(text.as_bytes());
    }

    pub fn text_unless_empty(&mut self, number: u64, text: &str) {
        if !text.is_empty() {
            self.text(number, text);
        }
    }

    pub fn message(&mut self, number: u64, mut message: Self) {
        self.start_bytes(number, message.len);
        for (range, _) in &mut message.holes {
            *range = self.len + range.start..self.len + range.end;
        }
        self.len += message.len;
        join(&mut self.bytes, message.bytes);
        join(&mut self.holes, message.holes);
    }

    /// The bytes between the holes, each run with its offset.
    pub fn literals(&self) -> Vec<(u64, Vec<u8>)> {
        let starts = [0].into_iter().chain(self.holes.iter().map(|(hole, _)| hole.end));
        let ends = self.holes.iter().map(|(hole, _)| hole.start).chain([self.len]);
        let mut rest = &self.bytes[..];
        let runs = starts.zip(ends).filter(|(start, end)| start < end);
        runs.filter_map(|(start, end)| Some((start as u64, rest.split_off(..end - start)?.into())))
            .collect()
    }

    /// The encoding of a small message that has no holes.
    pub fn into_span(self) -> Span {
        Span::owned(self.bytes)
    }
}

/// Appends into the allocation of the longer one, so that a whole graph is never held twice.
pub fn join<T>(front: &mut Vec<T>, mut back: Vec<T>) {
    if front.len() < back.len() {
        back.splice(..0, front.drain(..));
        *front = back;
    } else {
        front.append(&mut back);
    }
}
