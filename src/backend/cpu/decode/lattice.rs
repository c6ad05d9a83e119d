//! IQ1, IQ2 and IQ3. Their products are exact, so the order of multiplication does not matter.

use half::f16;

use super::block::EncodedBlock;
use crate::format::Format::{self, *};
use crate::format::{Lattice, SHIFT};

pub fn decode(format: Format, lattice: &Lattice, block: EncodedBlock, values: &mut [f32]) {
    let (grid, d) =
        (lattice.grid, if format == IQ1_M { scattered_half(block) } else { block.half(0) });
    for (g, values) in values.chunks_mut(grid.group_len).enumerate() {
        let first = g * grid.group_len;
        let scale_code = scale_code(format, block, first / format.geometry().sub_block_len);
        let scale = d * lattice.unit * (2 * scale_code + 1) as f32;
        let (position, signs) = (position(format, block, g), signs(format, block, first / 8));
        for (i, value) in values.iter_mut().enumerate() {
            let (level, negative) = (grid.level(position, i), signs >> ((first + i) % 8) & 1 == 1);
            *value = match (lattice.signs.are_shifted(), negative) {
                (true, false) => scale * (level + SHIFT),
                (true, true) => scale * (level - SHIFT),
                (false, false) => scale * level,
                (false, true) => -(scale * level),
            };
        }
    }
}

fn scattered_half(block: EncodedBlock) -> f32 {
    let bits: usize = (0..4).map(|nibble| block.bits(49 + 2 * nibble, 4, 4) << (4 * nibble)).sum();
    f16::from_bits(bits as u16).to_f32()
}

fn position(format: Format, block: EncodedBlock, g: usize) -> usize {
    let with_high = |byte, high: usize| block.bits(byte, 0, 8) | high << 8;
    match format {
        IQ1_S => with_high(2 + g, block.wide_bits(34 + g / 4 * 2, g % 4 * 3, 3)),
        IQ1_M => with_high(g, block.bits(32 + g / 2, g % 2 * 4, 3)),
        IQ2_XXS => with_high(2 + g / 4 * 8 + g % 4, 0),
        IQ2_XS => block.wide_bits(2 + 2 * g, 0, 9),
        IQ2_S => with_high(2 + g, block.bits(66 + g / 4, g % 4 * 2, 2)),
        IQ3_XXS => with_high(2 + g, 0),
        _ => with_high(2 + g, block.bits(66 + g / 8, g % 8, 1)),
    }
}

fn scale_code(format: Format, block: EncodedBlock, j: usize) -> usize {
    match format {
        IQ1_S => block.bits(35 + 2 * j, 4, 3),
        IQ1_M => block.wide_bits(48 + j / 4 * 2, j % 4 * 3, 3),
        IQ2_XXS => block.bits(9 + 8 * j, 4, 4),
        IQ2_XS => block.bits(66 + j / 2, j % 2 * 4, 4),
        IQ2_S => block.bits(74 + j / 2, j % 2 * 4, 4),
        IQ3_XXS => block.bits(69 + 4 * j, 4, 4),
        _ => block.bits(106 + j / 2, j % 2 * 4, 4),
    }
}

/// One bit for each of eight weights: set if it is negative, or in IQ1 if its shift is.
fn signs(format: Format, block: EncodedBlock, octet: usize) -> usize {
    let made_even = |seven: usize| seven | (seven.count_ones() as usize & 1) << 7;
    match format {
        IQ1_S => 0xff * block.bits(35 + octet / 4 * 2, 7, 1),
        IQ1_M => 0xff * block.bits(32 + octet / 2, octet % 2 * 4 + 3, 1),
        IQ2_XXS => made_even(block.wide_bits(6 + octet / 4 * 8, octet % 4 * 7, 7)),
        IQ2_XS => made_even(block.bits(3 + 2 * octet, 1, 7)),
        IQ2_S => block.bits(34 + octet, 0, 8),
        IQ3_XXS => made_even(block.wide_bits(66 + octet / 4 * 4, octet % 4 * 7, 7)),
        _ => block.bits(74 + octet, 0, 8),
    }
}
