//! Picks one item from each list, for the least loss within a budget of bytes.

use std::collections::BinaryHeap;

#[derive(Clone, Copy)]
pub struct Item {
    pub bytes: u64,
    pub loss: f64,
}

/// A step from one item of a list to a larger one. Upgrades are ordered so that the best compares
/// greatest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Upgrade {
    /// The loss that the step saves for each byte. It is stored as the bits of a positive float,
    /// which sort in the same order as the float.
    gain: u64,
    list: usize,
    item: usize,
    extra_bytes: u64,
}

/// The smallest item of each list. None if a list has no item of finite loss.
pub fn smallest(lists: &[Vec<Item>]) -> Option<Vec<usize>> {
    let of_list = |items: &Vec<Item>| {
        let usable = (0..items.len()).filter(|&index| items[index].loss.is_finite());
        usable.min_by_key(|&index| (items[index].bytes, items[index].loss.to_bits()))
    };
    lists.iter().map(of_list).collect()
}

/// Starts from the smallest items, and keeps making the upgrade that saves the most loss for
/// each byte. With many lists, that is all but optimal. None if even the smallest do not fit.
pub fn pick(lists: &[Vec<Item>], budget: u64) -> Option<Vec<usize>> {
    let mut picks = smallest(lists)?;
    let used = lists.iter().zip(&picks).map(|(items, &pick)| items[pick].bytes).sum();
    let mut left = budget.checked_sub(used)?;

    let best_upgrade = |list: usize, from: usize, left: u64| {
        let from = lists[list][from];
        let upgrades = lists[list].iter().enumerate().filter_map(|(index, to)| {
            let cost = to.bytes.checked_sub(from.bytes).filter(|&cost| cost <= left)?;
            let gain = (from.loss - to.loss) / cost as f64;
            (gain > 0.0).then_some(Upgrade {
                gain: gain.to_bits(),
                list,
                item: index,
                extra_bytes: cost,
            })
        });
        upgrades.max()
    };
    let mut upgrades: BinaryHeap<_> =
        (0..lists.len()).filter_map(|list| best_upgrade(list, picks[list], left)).collect();
    while let Some(Upgrade { list, item, extra_bytes, .. }) = upgrades.pop() {
        if extra_bytes <= left {
            picks[list] = item;
            left -= extra_bytes;
        }
        upgrades.extend(best_upgrade(list, picks[list], left));
    }
    Some(picks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_fit_and_come_near_the_best_of_all_combinations() {
        let mut random = fastrand::Rng::with_seed(0);
        let (mut found_loss, mut best_loss) = (0.0, 0.0);
        for _ in 0..50 {
            let mut items = |_| {
                let (size, scale) = (random.u64(10..20), random.f64());
                let item = |bits| Item { bytes: size * bits, loss: scale / (bits * bits) as f64 };
                (2..6).map(item).collect()
            };
            let lists: Vec<Vec<_>> = (0..6).map(&mut items).collect();
            let budget = random.u64(240..400);
            let total = |picks: Vec<usize>| {
                let chosen = lists.iter().zip(picks).map(|(items, pick)| items[pick]);
                chosen.fold((0, 0.0), |(bytes, loss), it| (bytes + it.bytes, loss + it.loss))
            };
            let (bytes, loss) = total(pick(&lists, budget).unwrap());
            assert!(bytes <= budget);
            let all = (0..4096).map(|code| total((0..6).map(|it| code >> (2 * it) & 3).collect()));
            best_loss += all.filter(|it| it.0 <= budget).map(|it| it.1).fold(f64::MAX, f64::min);
            found_loss += loss;
        }
        assert!(found_loss < 1.02 * best_loss, "{found_loss} against {best_loss}");
    }
}
