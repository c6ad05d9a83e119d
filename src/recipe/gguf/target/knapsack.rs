//! Picks one offer from each list, for the least loss within a budget of bytes.

use std::collections::BinaryHeap;

#[derive(Clone, Copy)]
pub struct Offer {
    pub bytes: u64,
    pub loss: f64,
}

/// The smallest offer of each list. None if a list has no offer of finite loss.
pub fn smallest(lists: &[Vec<Offer>]) -> Option<Vec<usize>> {
    let of_list = |offers: &Vec<Offer>| {
        let usable = (0..offers.len()).filter(|&index| offers[index].loss.is_finite());
        usable.min_by_key(|&index| (offers[index].bytes, offers[index].loss.to_bits()))
    };
    lists.iter().map(of_list).collect()
}

/// Starts from the smallest offers, and keeps making the upgrade that saves the most loss for
/// each byte. With many lists, that is all but optimal. None if even the smallest do not fit.
pub fn pick(lists: &[Vec<Offer>], budget: u64) -> Option<Vec<usize>> {
    let mut picks = smallest(lists)?;
    let used = lists.iter().zip(&picks).map(|(offers, &pick)| offers[pick].bytes).sum();
    let mut left = budget.checked_sub(used)?;

    // The gain comes first, as bits, which order as a positive float does.
    let best_upgrade = |list: usize, from: usize, left: u64| {
        let from = lists[list][from];
        let upgrades = lists[list].iter().enumerate().filter_map(|(index, to)| {
            let cost = to.bytes.checked_sub(from.bytes).filter(|&cost| cost <= left)?;
            let gain = (from.loss - to.loss) / cost as f64;
            (gain > 0.0).then_some((gain.to_bits(), list, index, cost))
        });
        upgrades.max()
    };
    let mut upgrades: BinaryHeap<_> =
        (0..lists.len()).filter_map(|list| best_upgrade(list, picks[list], left)).collect();
    while let Some((_, list, index, cost)) = upgrades.pop() {
        if cost <= left {
            (picks[list], left) = (index, left - cost);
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
            let mut offers = |_| {
                let (size, scale) = (random.u64(10..20), random.f64());
                let offer = |bits| Offer { bytes: size * bits, loss: scale / (bits * bits) as f64 };
                (2..6).map(offer).collect()
            };
            let lists: Vec<Vec<_>> = (0..6).map(&mut offers).collect();
            let budget = random.u64(240..400);
            let total = |picks: Vec<usize>| {
                let chosen = lists.iter().zip(picks).map(|(offers, pick)| offers[pick]);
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
