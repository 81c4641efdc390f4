//! How a member scales its learning rate and its weight delta under `sync = "local"`.
//!
//! No two members take the same step, so averaging their deltas, as DiLoCo (Douillard et al., 2023) does, wastes most
//! steps. Adding them up diverges instead: what every member learns within one round is counted once for each. So a
//! member that takes a fraction of the steps divides its rate by that fraction, as the linear scaling rule does for a
//! larger batch (Goyal et al., 2017), and the deltas are averaged. A step then moves the shared weights as far as it
//! would on one worker.

/// The largest factor on the learning rate, and so the most workers whose learning was measured.
pub const MAX_RATE_SCALE: usize = 8;
/// The deltas' weights may add up to this. Beyond it, what all members have learned overshoots by more than it gains.
pub const MAX_TOTAL_WEIGHT: usize = 2;

/// `fraction` is the member's part of the round's steps. A slow member's rate is not raised beyond an equal one's.
pub fn rate_scale(fraction: f64, members: usize) -> f64 {
    fraction.recip().min(members.clamp(1, MAX_RATE_SCALE) as f64)
}

pub fn delta_weight(fraction: f64, rate_scale: f64) -> f64 {
    rate_scale.recip().min(MAX_TOTAL_WEIGHT as f64 * fraction)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scaling(fraction: f64, members: usize) -> (f64, f64) {
        let scale = rate_scale(fraction, members);
        (scale, delta_weight(fraction, scale))
    }

    #[test]
    fn equal_members_average_their_deltas_and_a_lone_one_changes_nothing() {
        let scalings = [1, 4, 8, 32].map(|members| scaling(1.0 / members as f64, members));
        assert_eq!(scalings, [(1.0, 1.0), (4.0, 0.25), (8.0, 0.125), (8.0, 0.0625)]);
    }

    #[test]
    fn a_member_without_steps_adds_nothing() {
        assert_eq!(scaling(0.0, 3), (3.0, 0.0));
    }

    proptest! {
        #[test]
        fn no_step_counts_for_more_than_one(steps in prop::collection::vec(1..100u32, 1..20)) {
            let total = f64::from(steps.iter().sum::<u32>());
            let scalings = Vec::from_iter(steps.iter().map(|&own| scaling(f64::from(own) / total, steps.len())));
            prop_assert!(scalings.iter().all(|(scale, weight)| scale * weight <= 1.0 + 1e-9));
            prop_assert!(scalings.iter().map(|(_, weight)| weight).sum::<f64>() <= 2.0 + 1e-9);
        }
    }
}
