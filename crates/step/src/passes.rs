//! Divides a member's share into passes, of which the later ones can be yielded to a member that finishes early.

use crate::Pace;

/// The sizes of the passes, in order. Each takes about half of what is left, as in guided self-scheduling
/// (Polychronopoulos and Kuck, 1987), so that the last ones are short. All sizes but one are powers of two, which gives a
/// device few shapes whatever its share.
///
/// The passes beyond those that the device needs anyway may add the fraction `overhead` to its time. The last pass lasts at
/// least `min_seconds`, or else the whole share is one.
pub(crate) fn passes(pace: Pace, share: u32, overhead: f64, min_seconds: f64) -> Vec<u32> {
    let largest = pace.slots_per_pass.max(1);
    let guided = |smallest: u32| {
        let (mut sizes, mut left) = (Vec::new(), share);
        while left > 0 {
            let half = if left < 2 * smallest { left } else { 1 << (left / 2).ilog2() };
            sizes.push(half.min(largest));
            left -= half.min(largest);
        }
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes
    };
    let is_suitable = |sizes: &Vec<u32>| {
        let added = (sizes.len() as u32 - share.div_ceil(largest)) as f64 * pace.seconds_per_pass;
        added <= overhead * pace.seconds(share)
            && sizes.last().is_none_or(|&last| pace.seconds(last) >= min_seconds)
    };
    // Passes below a sixteenth of the share would gain too little, and a device may be inefficient at them.
    let smallest =
        std::iter::successors(Some((share / 16).max(1).next_power_of_two()), |size| size.checked_mul(2));
    let mut choices = smallest.take_while(|&size| size / 2 <= share).map(guided);
    choices.find(is_suitable).unwrap_or_else(|| Vec::from_iter((share > 0).then_some(share)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pace(seconds_per_pass: f64, slots_per_pass: u32) -> Pace {
        Pace { seconds_per_slot: 1.0, seconds_per_pass, slots_per_pass }
    }

    #[test]
    fn the_cheaper_a_pass_the_finer_the_division() {
        let sizes = [0.1, 0.25, 2.0].map(|per_pass| passes(pace(per_pass, 64), 40, 0.02, 0.0));
        assert_eq!(sizes, [&[16, 8, 8, 4, 2, 2][..], &[16, 8, 8, 8], &[40]]);
    }

    #[test]
    fn the_pass_that_can_be_yielded_is_the_shortest() {
        assert_eq!(passes(pace(0.5, 64), 40, 0.02, 0.0), [24, 16]);
    }

    #[test]
    fn passes_that_memory_forces_cost_nothing() {
        assert_eq!(passes(pace(2.0, 2), 6, 0.0, 0.0), [2, 2, 2]);
    }

    #[test]
    fn a_distant_leader_leaves_the_share_whole() {
        assert_eq!(passes(pace(0.0, 1), 6, 0.02, 1.5), [6]);
    }

    proptest! {
        #[test]
        fn the_passes_add_up_to_the_share(per_pass in 0.0..3.0, largest in 1..40u32, share in 0..300u32, min_seconds in 0.0..9.0) {
            let sizes = passes(pace(per_pass, largest), share, 0.02, min_seconds);
            prop_assert_eq!(sizes.iter().sum::<u32>(), share);
            prop_assert!(!sizes.contains(&0));
        }
    }
}
