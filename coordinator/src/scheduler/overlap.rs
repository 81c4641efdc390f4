//! Decides into how many buckets a gradient is divided, so that its all-reduce can overlap the backward pass.

use coord_collective::Topology;
use coord_step::Pace;

const MAX_BUCKETS: u32 = 8;
/// The backward pass's part of a pass.
const BACKWARD_FRACTION: f64 = 0.6;
/// Each further bucket costs the all-reduce's latency once more, and half of it again for its handshake.
const LATENCIES_PER_BUCKET: f64 = 1.5;
/// An overlapped step has no claims, and its last pass is not replayed as a graph, so it must gain at least this much.
const MIN_GAIN_FRACTION: f64 = 0.05;
const MIN_GAIN_SECONDS: f64 = 0.025;

/// Returns the number of buckets, and the seconds that they save. `members` are each one's pace and share.
pub fn overlap(topology: &Topology, members: impl IntoIterator<Item = (Pace, u32)>) -> (u32, f64) {
    // All members finish together, so the shortest last pass decides when a bucket is complete everywhere.
    let (mut last_pass, mut computing) = (f64::INFINITY, 0f64);
    for (pace, share) in members.into_iter().filter(|&(_, share)| share > 0) {
        last_pass = last_pass.min(pace.seconds((share - 1) % pace.slots_per_pass.max(1) + 1));
        computing = computing.max(pace.seconds(share));
    }
    let hidden = (BACKWARD_FRACTION * last_pass).min(topology.seconds - topology.latency_seconds);
    let gain = |buckets: u32| {
        f64::from(buckets - 1)
            * (hidden / f64::from(buckets) - LATENCIES_PER_BUCKET * topology.latency_seconds)
    };
    let least = MIN_GAIN_SECONDS.max(MIN_GAIN_FRACTION * (computing + topology.seconds));
    let choices = (2..=MAX_BUCKETS).map(|buckets| (buckets, gain(buckets)));
    // NCCL and RCCL reduce in the stream that computes.
    let useful = choices.filter(|&(_, gain)| gain >= least && topology.groups.is_empty());
    useful.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((1, 0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buckets(seconds: f64, latency_seconds: f64, groups: Vec<Vec<usize>>) -> u32 {
        let pace = Pace { seconds_per_slot: 0.25, seconds_per_pass: 0.0, slots_per_pass: 2 };
        overlap(&Topology { seconds, latency_seconds, groups, ..Default::default() }, [(pace, 2), (pace, 0)])
            .0
    }

    #[test]
    fn buckets_are_used_only_where_they_hide_more_than_they_cost() {
        let (lan, nearby, internet, one_host) = ((0.33, 4e-4), (0.5, 0.02), (15.0, 0.1), (0.02, 4e-4));
        let chosen =
            [lan, nearby, internet, one_host].map(|(seconds, latency)| buckets(seconds, latency, Vec::new()));
        assert_eq!(chosen, [8, 3, 1, 1]);
        assert_eq!(buckets(lan.0, lan.1, vec![vec![0, 1]]), 1);
    }
}
