use crate::Pace;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Minimises the step time, even if a device gets no slot.
    Fastest,
    /// Gives every device a slot, if the batch is large enough.
    Everyone,
}

/// How many of `batch` slots each device takes so that the last one finishes soonest.
pub fn shares(paces: &[Pace], batch: u32, sharing: Sharing) -> Vec<u32> {
    top_up(paces, vec![0; paces.len()], batch, sharing)
}

/// `previous` if it is predicted to take at most `1 + tolerance` times as long as `best`. A share that follows every
/// fluctuation gains nothing, and each new size of micro-batch costs a device new kernel plans and memory blocks.
pub(crate) fn steady(paces: &[Pace], previous: Vec<u32>, best: Vec<u32>, tolerance: f64) -> Vec<u32> {
    let limit = (1.0 + tolerance) * compute_seconds(paces, &best);
    if compute_seconds(paces, &previous) <= limit { previous } else { best }
}

/// Greedily assigns `more` slots to devices that already have `counts`.
pub(crate) fn top_up(paces: &[Pace], mut counts: Vec<u32>, more: u32, sharing: Sharing) -> Vec<u32> {
    for _ in 0..more {
        let must_wait = |device: usize| sharing == Sharing::Everyone && counts[device] > 0;
        let finish = |device: usize| paces[device].seconds(counts[device] + 1);
        let next = (0..paces.len())
            .min_by(|&a, &b| must_wait(a).cmp(&must_wait(b)).then(finish(a).total_cmp(&finish(b))));
        if let Some(device) = next {
            counts[device] += 1;
        }
    }
    counts
}

/// The time until the last device finishes its share.
pub fn compute_seconds(paces: &[Pace], shares: &[u32]) -> f64 {
    paces.iter().zip(shares).map(|(pace, &slots)| pace.seconds(slots)).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_device_at_a_third_of_the_speed_takes_a_quarter() {
        assert_eq!(shares(&[1.0, 3.0].map(Pace::per_slot), 8, Sharing::Fastest), [6, 2]);
    }

    #[test]
    fn a_very_slow_device_works_only_when_everyone_must() {
        let paces = [100.0, 1.0].map(Pace::per_slot);
        assert_eq!(shares(&paces, 4, Sharing::Fastest), [0, 4]);
        assert_eq!(shares(&paces, 4, Sharing::Everyone), [1, 3]);
        assert_eq!(shares(&paces, 1, Sharing::Everyone), [0, 1]);
    }

    #[test]
    fn shares_move_only_for_more_than_the_tolerance() {
        let after = |slowdown| {
            let paces = [1.0, slowdown].map(Pace::per_slot);
            steady(&paces, vec![32, 32], shares(&paces, 64, Sharing::Fastest), 0.03)
        };
        assert_eq!([after(1.05), after(1.2)], [[32, 32], [35, 29]]);
    }

    proptest! {
        #[test]
        fn no_other_split_ends_sooner(
            devices in prop::array::uniform3((0.01..5.0, 0.0..5.0, 1..5u32)),
            batch in 1..12u32,
        ) {
            let paces = devices.map(|(seconds_per_slot, seconds_per_pass, slots_per_pass)| {
                Pace { seconds_per_slot, seconds_per_pass, slots_per_pass }
            });
            let chosen = shares(&paces, batch, Sharing::Fastest);
            prop_assert_eq!(chosen.iter().sum::<u32>(), batch);
            for a in 0..=batch {
                for b in 0..=batch - a {
                    let other = compute_seconds(&paces, &[a, b, batch - a - b]);
                    prop_assert!(compute_seconds(&paces, &chosen) <= other);
                }
            }
        }
    }
}
