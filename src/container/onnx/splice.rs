//! Writes protobuf's wire format, around holes for the data that the engine fills in.

use super::Span;

/// Smaller spans are copied while planning, since an engine task would cost more than the copy.
const SMALLEST_HOLE: usize = 256;

#[derive(Clone)]
pub enum Fill {
    Copy(Span),
    /// A tensor that the engine computes, by its index in [`super::Data::Planned`].
    Planned(usize),
}

#[derive(Default)]
pub struct Splice {
    pub len: usize,
    pub literals: Vec<(usize, Vec<u8>)>,
    pub holes: Vec<(usize, Fill)>,
}

impl Splice {
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        match self.literals.last_mut() {
            Some((start, last)) if *start + last.len() == self.len => last.extend(bytes),
            _ => self.literals.push((self.len, bytes.into())),
        }
        self.len += bytes.len();
    }

    pub fn push_fill(&mut self, fill: Fill, len: usize) {
        match fill {
            Fill::Copy(span) if len < SMALLEST_HOLE => {
                self.push_bytes(span.bytes());
            }
            fill => {
                self.holes.push((self.len, fill));
                self.len += len;
            }
        }
    }

    pub fn push_spans(&mut self, spans: &[Span]) {
        for span in spans {
            self.push_fill(Fill::Copy(span.clone()), span.range.len());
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

    pub fn message(&mut self, number: u64, message: Self) {
        self.start_bytes(number, message.len);
        let start = self.len;
        for (offset, bytes) in message.literals {
            self.len = start + offset;
            self.push_bytes(&bytes);
        }
        self.holes.extend(message.holes.into_iter().map(|(offset, fill)| (start + offset, fill)));
        self.len = start + message.len;
    }

    /// The encoding of a small message that has no holes.
    pub fn into_span(self) -> Span {
        Span::owned(self.literals.into_iter().flat_map(|(_, bytes)| bytes).collect())
    }
}
