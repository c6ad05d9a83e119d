//! Puts the codes of a matrix back in their own columns, after GPTQ has taken those in another order.

use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::block::Packed;
use super::formats::{fields, lattice};
use super::instruction_set::Cpu;
use super::lanes::*;
use crate::format::{BlockGeometry, Format, ScaleStorage, Shift, Signs};

/// The bits of a block that belong to some columns, in the same order for each run of that many.
struct ColumnBits {
    columns: usize,
    bits: Vec<Vec<usize>>,
}

impl Cpu {
    /// `blocks` has rows whose column k is really column `order[k]`. The order keeps blocks,
    /// sub-blocks and the octets of a lattice together.
    pub fn restore_order(format: Format, order: &[usize], blocks: &mut [u8]) {
        let BlockGeometry { block_len, block_bytes, .. } = format.geometry();
        let block_of = |column: usize| column / block_len * 8 * block_bytes;
        let of_bit = |bit: usize| {
            block_of(order[bit / 8 / block_bytes * block_len]) + bit % (8 * block_bytes)
        };
        let mut places: Vec<_> = (0..8 * format.bytes_for(order.len())).map(of_bit).collect();
        for ColumnBits { columns, bits } in fields_of(Self::baseline(), format) {
            let bits_of = |column: usize| {
                bits[column % block_len / columns].iter().map(move |bit| block_of(column) + bit)
            };
            for (now, &own) in order.iter().enumerate().step_by(columns) {
                bits_of(now).zip(bits_of(own)).for_each(|(from, to)| places[from] = to);
            }
        }
        let mut sources = vec![0; places.len()];
        places.iter().zip(0u32..).for_each(|(&to, from)| sources[to] = from);
        blocks.par_chunks_mut(places.len() / 8).for_each(|row| {
            let encoded = row.to_vec();
            let push =
                |byte: u8, &from: &u32| byte >> 1 | encoded[from as usize / 8] >> (from % 8) << 7;
            row.iter_mut()
                .zip(sources.as_chunks::<8>().0)
                .for_each(|(byte, it)| *byte = it.iter().fold(0, push));
        });
    }
}

/// The encoder shows where its bits go: each lane stores other random values, so that each bit of a
/// field has its own pattern across the lanes, wherever that field lies.
fn fields_of<S: Simd>(simd: S, format: Format) -> [ColumnBits; 2] {
    let BlockGeometry { block_len, sub_block_len, block_bytes } = format.geometry();
    let mut random = fastrand::Rng::with_seed(0);
    let mut below = |count: usize| Words::from_fn(simd, |_| random.u64(..count as u64) as u32);
    let field = |columns: usize, put: &dyn Fn(&mut Packed<S>, usize)| {
        let bits_of = |index| {
            let mut packed = Packed::new(simd);
            put(&mut packed, index);
            let pattern = |bit: usize| *(packed.words()[bit / 32] >> (bit % 32) as u32 & 1);
            let mut bits: Vec<_> =
                (0..8 * block_bytes).filter(|&it| pattern(it) != [0; LANES]).collect();
            bits.sort_by_cached_key(|&it| pattern(it));
            bits
        };
        ColumnBits { columns, bits: (0..block_len / columns).map(bits_of).collect() }
    };
    if let Some(it) = format.lattice() {
        let (none, groups, octets) = (below(1), 8 / it.grid.group_len, sub_block_len / 8);
        let points = [(); 2].map(|()| below(it.grid.points.len()));
        let (scale, signs, down) = (below(it.scale_codes), below(256), below(2));
        let down_if = |signs| if it.signs == signs { down } else { none };
        let put_scale = |packed: &mut Packed<S>, j| {
            lattice::put_scale(packed, format, j, scale, none);
            lattice::put_point(
                packed,
                format,
                j * octets * groups,
                none,
                down_if(Signs::ShiftedSubBlock),
            );
        };
        let put_octet = |packed: &mut Packed<S>, octet: usize| {
            lattice::put_scale(
                packed,
                format,
                octet / octets,
                none,
                signs << (octet % octets * 8) as u32,
            );
            for g in 0..groups {
                lattice::put_point(
                    packed,
                    format,
                    octet * groups + g,
                    points[g],
                    down_if(Signs::ShiftedGroup),
                );
            }
        };
        return [field(sub_block_len, &put_scale), field(8, &put_octet)];
    }
    let levels = format.levels().expect("only GPTQ reorders");
    let codes = if levels.are_uneven { 16 } else { (levels.high - levels.low) as usize + 1 };
    let scales = match levels.scales {
        ScaleStorage::Coded { low, high } => (high - low) as usize + 1,
        // A lone scale moves with its block.
        _ if block_len == sub_block_len => 1,
        _ => 1 << 32,
    };
    let shifts = if levels.shift == Shift::ZeroPoint { codes } else { scales };
    let (code, scale, shift) = (below(codes), below(scales), below(shifts));
    [
        field(sub_block_len, &|packed, j| fields::put_scales(packed, format, j, scale, shift)),
        field(1, &|packed, i| fields::put_code(packed, format, i, code)),
    ]
}
