//! The order in which GPTQ takes the columns: the most important first, so that the most columns are
//! left to make up for their errors.

use crate::format::Format;

/// Sorts the blocks of a row by their greatest `importance`, then the sub-blocks within each block,
/// and then the columns within those. Since a block's columns stay together, its scale is fitted
/// after all earlier errors have reached them, and the file needs no table of columns.
pub fn nested_order(importance: &[f32], formats: &[Format]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..importance.len());
    if !formats.iter().all(|format| format.fits(importance.len())) {
        return order;
    }
    // A lattice point is 8 neighbouring columns, which stay together.
    let finest = if formats.iter().any(|format| format.lattice().is_some()) { 8 } else { 1 };
    let mut lens = vec![finest, order.len()];
    for format in formats {
        lens.extend([format.geometry().block_len, format.geometry().sub_block_len]);
    }
    lens.sort_unstable();
    lens.dedup();

    let greatest = |run: &[usize]| run.iter().map(|&column| importance[column]).fold(0.0, f32::max);
    for &[inner, outer] in lens.array_windows() {
        for part in order.chunks_mut(outer) {
            let mut runs: Vec<_> = part.chunks(inner).map(|run| (greatest(run), run)).collect();
            runs.sort_by(|(a, _), (b, _)| b.total_cmp(a));
            let sorted: Vec<_> = runs.into_iter().flat_map(|(_, run)| run).copied().collect();
            part.copy_from_slice(&sorted);
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::chunk::{Chunk, Search};
    use crate::backend::cpu::Cpu;
    use crate::backend::gpu::{Kernel, SideInputs};
    use crate::backend::synthetic;
    use crate::backend::testing::encode_on;

    #[test]
    fn restored_blocks_decode_to_the_same_values_in_their_own_columns() {
        let cpu = Cpu::detect();
        let columns = 768;
        let weights = synthetic::weights(0, 4 * columns);
        let inputs = SideInputs::new(4, columns);
        for kernel in
            Kernel::all().filter(|it| matches!(it, Kernel::Encode { search: Search::Gptq, .. }))
        {
            let chunk: Chunk =
                inputs.chunk(kernel, bytemuck::cast_slice(&weights), Format::F32).unwrap();
            let mut blocks = encode_on(cpu, chunk).unwrap();
            let order = nested_order(&inputs.importance, &[chunk.to]);
            assert!(!order.is_sorted());
            let [mut before, mut after] = [weights.clone(), weights.clone()];
            cpu.decode(chunk.to, &blocks, &mut before).unwrap();
            Cpu::restore_order(chunk.to, &order, &mut blocks);
            cpu.decode(chunk.to, &blocks, &mut after).unwrap();
            let reordered = after.chunks(columns).flat_map(|row| order.iter().map(|&it| row[it]));
            assert!(reordered.eq(before), "{}", chunk.to);
        }
    }

    #[test]
    fn the_most_important_column_comes_first_and_brings_its_block() {
        let mut importance = vec![1.0; 64];
        importance[40] = 9.0;
        importance[3] = 5.0;
        let order = nested_order(&importance, &[Format::Q4_0]);
        assert_eq!([order[0], order[1], order[32], order[33]], [40, 32, 3, 0]);
    }
}
