//! How a file stores a kernel's output: as whole blocks, or as codes, scales and zero points apart.

use super::{Format, Precision, Rtn, Scaling};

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
    /// What an affine format adds to scale · q. It is stored like the scale.
    Offsets,
    /// The second level of scales, such as NVFP4's global scale.
    OuterScales,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Packing {
    /// Row by row, each padded to whole groups and whole bytes.
    PaddedRows,
    /// With no padding, so that a byte may straddle two rows or columns.
    Flat(Order),
    /// Row by row, each padded to whole 32-bit words.
    WordRows,
    /// Each 32-bit word packs one column's elements from consecutive rows.
    WordColumns,
    /// Row by row, with the first of two 4-bit codes in the high nibble. Rows are whole bytes.
    HighNibbleFirst,
    /// Bytes in the tiles that NVIDIA's tensor cores read block scales from: see [`swizzled`].
    Swizzled,
}

/// A swizzled plane is padded to tiles of this many rows and four columns.
pub const SWIZZLE_ROWS: usize = 128;

pub fn swizzled_shape(rows: usize, columns: usize) -> [usize; 2] {
    [rows.next_multiple_of(SWIZZLE_ROWS), columns.next_multiple_of(4)]
}

/// The place of an element in a swizzled plane that has this many `columns`. The tiles go row by
/// row, and within one, rows r, r + 32, r + 64 and r + 96 lie side by side.
pub fn swizzled(row: usize, column: usize, columns: usize) -> usize {
    let tile = row / SWIZZLE_ROWS * columns.div_ceil(4) + column / 4;
    512 * tile + 16 * (row % 32) + 4 * (row % SWIZZLE_ROWS / 32) + column % 4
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
    /// How many rows have the same elements, which are stored once.
    rows_sharing: usize,
}

impl Elements {
    fn new(format: Format, field: Field) -> Self {
        let layout = format.geometry();
        let bits_of = |precision: Precision| 8 * precision.format().bytes_for(1);
        let (code_bits, scale_bits) = match format {
            Format::NBits(nbits) => (nbits.bits, bits_of(nbits.scale)),
            Format::Rtn(it) => (it.code.stored_bits(), it.scale_precision().map_or(8, bits_of)),
            _ => (8, 0),
        };
        let (group_len, group_bytes) = match field {
            Field::Blocks => (layout.block_len, layout.block_bytes),
            _ => (layout.sub_block_len, layout.sub_block_bytes()),
        };
        let code_bytes = group_len * code_bits / 8;
        let (bits, per_group, offset) = match field {
            Field::Blocks => (8 * group_bytes, 1, 0),
            Field::Codes => (code_bits, group_len, 0),
            Field::Scales => (scale_bits, 1, code_bytes),
            Field::ZeroPoints => (code_bits, 1, code_bytes + 4),
            Field::Offsets => (scale_bits, 1, code_bytes + 4),
            Field::OuterScales => (32, 1, code_bytes + 4),
        };
        // Every group holds a copy of its outer scale, and only the first in a span is stored.
        let is_outer = match (field, format) {
            (Field::Scales | Field::ZeroPoints, Format::Rtn(Rtn { scaling, .. })) => {
                matches!(scaling, Scaling::Row | Scaling::Block)
            }
            _ => field == Field::OuterScales,
        };
        let [rows_sharing, span] =
            format.outer_span().filter(|_| is_outer).unwrap_or([1, group_len]);
        let group_bytes = span / group_len * group_bytes;
        Self { bits, per_group, offset, group_len: span, group_bytes, rows_sharing }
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
            Packing::Flat(order) => order,
            _ => Order::RowMajor,
        }
    }

    pub fn bytes(self, format: Format, rows: usize, columns: usize) -> usize {
        let elements = Elements::new(format, self.field);
        let (rows, count) = (rows.div_ceil(elements.rows_sharing), elements.per_row(columns));
        match self.packing {
            Packing::PaddedRows => rows * elements.padded_row_bytes(columns),
            Packing::Flat(_) | Packing::HighNibbleFirst => {
                (rows * count * elements.bits).div_ceil(8)
            }
            Packing::WordRows => 4 * rows * (count * elements.bits).div_ceil(32),
            Packing::WordColumns => 4 * count * (rows * elements.bits).div_ceil(32),
            Packing::Swizzled => swizzled_shape(rows, count).iter().product(),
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
            blocks.chunks(format.bytes_for(columns.next_multiple_of(format.geometry().block_len)));
        let (row_count, count) = (rows.len(), elements.per_row(columns));
        buffer.clear();
        buffer.resize(self.bytes(format, row_count, columns), 0);

        for (index, row) in rows.step_by(elements.rows_sharing).enumerate() {
            match self.packing {
                Packing::PaddedRows => {
                    let len = elements.padded_row_bytes(columns);
                    let output = &mut buffer[index * len..][..len];
                    copy_row(&elements, row, count, output, 0);
                    self.pad_row(&elements, count, output);
                }
                Packing::WordRows => copy_row(
                    &elements,
                    row,
                    count,
                    &mut buffer[self.bytes(format, index, columns)..],
                    0,
                ),
                Packing::WordColumns => {
                    let per_word = 32 / elements.bits;
                    let place = |i| (index / per_word * count + i) * per_word + index % per_word;
                    (0..count).for_each(|i| copy_element(&elements, row, i, buffer, place(i)));
                }
                Packing::Flat(Order::RowMajor) | Packing::HighNibbleFirst => {
                    copy_row(&elements, row, count, buffer, index * count)
                }
                Packing::Swizzled => {
                    let groups = row[elements.offset..].chunks(elements.group_bytes);
                    for (i, group) in groups.take(count).enumerate() {
                        buffer[swizzled(index, i, count)] = group[0];
                    }
                }
                Packing::Flat(Order::ColumnMajor) => {
                    (0..count).for_each(|i| {
                        copy_element(&elements, row, i, buffer, i * row_count + index)
                    });
                }
            }
        }
        if self.packing == Packing::HighNibbleFirst {
            buffer.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        }
        buffer
    }

    /// The inverse of [`Self::extract`], into `blocks` that start as zeros.
    pub fn restore(self, format: Format, plane: &[u8], columns: usize, blocks: &mut [u8]) {
        if self.field == Field::Blocks {
            return blocks.copy_from_slice(plane);
        }
        let (elements, layout) = (Elements::new(format, self.field), format.geometry());
        let rows = blocks.chunks_mut(format.bytes_for(columns.next_multiple_of(layout.block_len)));
        let (row_count, count, bits) = (rows.len(), elements.per_row(columns), elements.bits);
        let per_word = 32 / bits;
        for (index, row) in
            rows.enumerate().map(|(index, row)| (index / elements.rows_sharing, row))
        {
            for i in 0..count {
                let place = match self.packing {
                    Packing::PaddedRows | Packing::WordRows => {
                        8 * self.bytes(format, index, columns) / bits + i
                    }
                    Packing::WordColumns => {
                        (index / per_word * count + i) * per_word + index % per_word
                    }
                    Packing::Flat(Order::RowMajor) => index * count + i,
                    Packing::Flat(Order::ColumnMajor) => i * row_count + index,
                    Packing::HighNibbleFirst => (index * count + i) ^ 1,
                    Packing::Swizzled => swizzled(index, i, count),
                };
                // Every group within a span has its own copy.
                let end = (8 * row.len())
                    .min(elements.locate(i).saturating_add(elements.group_bytes.saturating_mul(8)));
                for start in (elements.locate(i)..end).step_by(8 * layout.sub_block_bytes()) {
                    for (to, from) in (start..).zip(place * bits..(place + 1) * bits) {
                        row[to / 8] |= (plane[from / 8] >> (from % 8) & 1) << (to % 8);
                    }
                }
            }
        }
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
    if whole_groups > 0 {
        let output = &mut output[start / 8..][..whole_groups * group_bits / 8];
        let groups = row[elements.offset..].chunks(elements.group_bytes);
        // With its length known, a short copy is one instruction instead of a call.
        match group_bits / 8 {
            1 => gather::<1>(groups, output),
            2 => gather::<2>(groups, output),
            4 => gather::<4>(groups, output),
            8 => gather::<8>(groups, output),
            16 => gather::<16>(groups, output),
            32 => gather::<32>(groups, output),
            64 => gather::<64>(groups, output),
            len => output
                .chunks_mut(len)
                .zip(groups)
                .for_each(|(to, from)| to.copy_from_slice(&from[..len])),
        }
    }
    for index in whole_groups * elements.per_group..count {
        copy_element(elements, row, index, output, first + index);
    }
}

fn gather<'a, const LEN: usize>(groups: impl Iterator<Item = &'a [u8]>, output: &mut [u8]) {
    for (to, from) in output.as_chunks_mut::<LEN>().0.iter_mut().zip(groups) {
        to.copy_from_slice(&from[..LEN]);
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
