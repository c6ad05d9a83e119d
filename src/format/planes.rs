//! How a file stores what a kernel wrote: as it is, or with codes, scales and zero points apart.

use super::Format;

/// The order of a matrix in memory. Rows are always the direction in which blocks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    RowMajor,
    ColumnMajor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Field {
    /// Everything, interleaved as the kernel wrote it.
    Blocks,
    Codes,
    Scales,
    ZeroPoints,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Packing {
    /// Row by row, each filled up to whole groups and whole bytes.
    PaddedRows,
    /// With no padding, so that a byte may hold parts of two lines.
    Flat(Order),
}

/// One field of a matrix, stored on its own. Within a byte, earlier elements take lower bits.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Plane {
    pub field: Field,
    pub packing: Packing,
}

/// Where the elements of a field are in a kernel's output.
struct Elements {
    bits: usize,
    per_group: usize,
    offset: usize,
    group_len: usize,
    group_bytes: usize,
}

impl Elements {
    fn new(format: Format, field: Field) -> Self {
        let layout = format.layout();
        let Format::Grouped(grouped) = format else {
            let (group_len, group_bytes) = (layout.block_len, layout.block_bytes);
            let per_group = if field == Field::Codes { group_len } else { 1 };
            return Self {
                bits: 8 * group_bytes / per_group,
                per_group,
                offset: 0,
                group_len,
                group_bytes,
            };
        };
        let (bits, per_group, offset) = match field {
            Field::Blocks | Field::Codes => (grouped.bits, grouped.group_len, 0),
            Field::Scales => (8 * grouped.scale.format().bytes_for(1), 1, grouped.code_bytes()),
            Field::ZeroPoints => (grouped.bits, 1, grouped.code_bytes() + 4),
        };
        Self {
            bits,
            per_group,
            offset,
            group_len: grouped.group_len,
            group_bytes: grouped.group_bytes(),
        }
    }

    fn per_row(&self, columns: usize) -> usize {
        columns.div_ceil(self.group_len / self.per_group)
    }

    fn padded_row_bytes(&self, columns: usize) -> usize {
        (columns.div_ceil(self.group_len) * self.per_group * self.bits).div_ceil(8)
    }

    /// The position of the first bit of an element in its row.
    fn locate(&self, index: usize) -> usize {
        8 * (index / self.per_group * self.group_bytes + self.offset)
            + index % self.per_group * self.bits
    }
}

impl Plane {
    pub const BLOCKS: Self = Self { field: Field::Blocks, packing: Packing::PaddedRows };

    pub fn order(self) -> Order {
        match self.packing {
            Packing::PaddedRows => Order::RowMajor,
            Packing::Flat(order) => order,
        }
    }

    pub fn bytes(self, format: Format, rows: usize, columns: usize) -> usize {
        let elements = Elements::new(format, self.field);
        match self.packing {
            Packing::PaddedRows => rows * elements.padded_row_bytes(columns),
            Packing::Flat(_) => (rows * elements.per_row(columns) * elements.bits).div_ceil(8),
        }
    }

    /// Picks this plane out of a kernel's `blocks`, whose rows may be padded beyond `columns`.
    pub fn extract<'a>(
        self,
        format: Format,
        blocks: &'a [u8],
        columns: usize,
        buffer: &'a mut Vec<u8>,
    ) -> &'a [u8] {
        if self.field == Field::Blocks {
            return blocks;
        }
        let elements = Elements::new(format, self.field);
        let rows =
            blocks.chunks(format.bytes_for(columns.next_multiple_of(format.layout().block_len)));
        let (row_count, count) = (rows.len(), elements.per_row(columns));
        buffer.clear();
        buffer.resize(self.bytes(format, row_count, columns), 0);

        for (index, row) in rows.enumerate() {
            match self.packing {
                Packing::PaddedRows => {
                    let len = elements.padded_row_bytes(columns);
                    let output = &mut buffer[index * len..][..len];
                    copy_row(&elements, row, count, output, 0);
                    self.pad_row(&elements, count, output);
                }
                Packing::Flat(Order::RowMajor) => {
                    copy_row(&elements, row, count, buffer, index * count)
                }
                Packing::Flat(Order::ColumnMajor) => {
                    (0..count).for_each(|i| {
                        copy_element(&elements, row, i, buffer, i * row_count + index)
                    });
                }
            }
        }
        buffer
    }

    /// Fills the spare slots of a row's last byte. Nothing reads them, but ONNX Runtime's
    /// quantizer leaves these values there.
    fn pad_row(self, elements: &Elements, count: usize, row: &mut [u8]) {
        let (last, used_bits) = (count * elements.bits / 8, count * elements.bits % 8);
        if used_bits == 0 {
            return;
        }
        let filler = match self.field {
            Field::ZeroPoints if elements.bits == 2 => 0b1010_1010,
            Field::ZeroPoints => 0b1000_1000,
            _ if last.is_multiple_of(elements.group_len) => 0,
            _ => row[last - 1],
        };
        row[last] |= filler >> used_bits << used_bits;
    }
}

/// Copies the first `count` elements of a row to `output`, from element `first` on.
fn copy_row(elements: &Elements, row: &[u8], count: usize, output: &mut [u8], first: usize) {
    let (start, group_bits) = (first * elements.bits, elements.per_group * elements.bits);
    let is_bytewise = start.is_multiple_of(8) && group_bits.is_multiple_of(8);
    let whole_groups = if is_bytewise { count / elements.per_group } else { 0 };
    let len = group_bits / 8;
    for group in 0..whole_groups {
        let bytes = &row[group * elements.group_bytes + elements.offset..][..len];
        output[start / 8 + group * len..][..len].copy_from_slice(bytes);
    }
    for index in whole_groups * elements.per_group..count {
        copy_element(elements, row, index, output, first + index);
    }
}

#[inline]
fn copy_element(elements: &Elements, row: &[u8], index: usize, output: &mut [u8], place: usize) {
    let (from, to) = (elements.locate(index), place * elements.bits);
    if elements.bits <= 8 {
        output[to / 8] |=
            (row[from / 8] >> (from % 8) & u8::MAX >> (8 - elements.bits)) << (to % 8);
    } else {
        output[to / 8..][..elements.bits / 8]
            .copy_from_slice(&row[from / 8..][..elements.bits / 8]);
    }
}
