//! The schedule of `min` operations for the CPU's exhaustive search of an i-quant grid.
//!
//! Each high byte needs the least cost among its low bytes. Loads are the bottleneck, so four that
//! several high bytes share are taken only once.

/// A grid split for the search. A point's cost is that of its high byte plus that of its low byte,
/// and either byte takes at most 81 values.
pub struct Halves {
    /// Every low byte that occurs.
    pub lows: Vec<u8>,
    /// Each high byte, with the low bytes that it occurs with.
    pub runs: Vec<(u8, Vec<u8>)>,
}

/// Indices into a table of 256 costs, where slot `b` holds the cost of the low byte `b`.
pub struct Walk {
    /// An unused slot, and the four slots whose minimum is cached there.
    pub shared: Vec<(u8, [u8; 4])>,
    /// For each of the 256 high bytes, the slots that it forms a point with.
    pub runs: Vec<Vec<u8>>,
}

impl Walk {
    pub fn new(halves: &Halves) -> Self {
        let mut runs: Vec<_> = halves.runs.iter().map(|(_, lows)| lows.clone()).collect();
        let mut walk = Self { shared: Vec::new(), runs: vec![Vec::new(); 256] };
        for slot in (0..=u8::MAX).filter(|slot| !halves.lows.contains(slot)) {
            let Some(four) = most_shared(&runs) else { break };
            for run in runs.iter_mut().filter(|run| four.iter().all(|member| run.contains(member)))
            {
                run.retain(|member| !four.contains(member));
                run.push(slot);
            }
            walk.shared.push((slot, four));
        }
        for (&(high, _), run) in halves.runs.iter().zip(runs) {
            walk.runs[usize::from(high)] = run;
        }
        walk
    }
}

/// Four slots common to at least three runs, grown greedily by the slot that keeps the most runs.
fn most_shared(runs: &[Vec<u8>]) -> Option<[u8; 4]> {
    // For each slot, a bit for each run that has it. A grid has at most 81 runs.
    let mut holders = [0u128; 256];
    for (index, run) in runs.iter().enumerate() {
        run.iter().for_each(|&slot| holders[usize::from(slot)] |= 1 << index);
    }
    let slots: Vec<_> = (0..=u8::MAX).filter(|&slot| holders[usize::from(slot)] != 0).collect();
    let grow = |&first: &u8| {
        let (mut four, mut common) = ([first; 4], holders[usize::from(first)]);
        for i in 1..4 {
            let others = slots.iter().filter(|slot| !four[..i].contains(slot));
            four[i] =
                *others.max_by_key(|&&slot| (common & holders[usize::from(slot)]).count_ones())?;
            common &= holders[usize::from(four[i])];
        }
        Some((common.count_ones(), four))
    };
    slots.iter().filter_map(grow).max().filter(|&(count, _)| count >= 3).map(|(_, four)| four)
}
