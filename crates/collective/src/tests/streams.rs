use futures::future::join_all;
use proptest::prelude::*;

use super::rank;
use crate::links::{Links, RingPosition, Upstream};
use crate::{CollectiveError, Stream, Topology, plan_routes};

/// Connects the members by in-memory pipes that hold less than one chunk.
fn wire(topology: &Topology, members: usize, chunk_values: usize, is_compressed: bool) -> Vec<Links> {
    let pipe = || <[_; 2]>::from(tokio::io::duplex(32)).map(|end| Box::new(end) as Stream);
    let alone = |_| Links {
        children: Vec::new(),
        upstream: Upstream::None,
        chunk_values,
        residual: is_compressed.then(Vec::new),
        loss: 0.0,
    };
    let mut all: Vec<_> = (0..members).map(alone).collect();
    for (&child, &parent) in &topology.parents {
        let [up, down] = pipe();
        all[child].upstream = Upstream::Parent(up);
        all[parent].children.push(down);
    }
    let size = topology.ring.len();
    let (outward, mut inward): (Vec<_>, Vec<_>) = (0..size).map(|_| pipe().into()).unzip();
    inward.rotate_right(1);
    for (rank, (to_next, from_previous)) in outward.into_iter().zip(inward).enumerate().filter(|_| size > 1) {
        all[topology.ring[rank]].upstream =
            Upstream::Ring { position: RingPosition { rank, size }, to_next, from_previous };
    }
    all
}

fn reduce(all: &mut [Links], round: u64, mut parts: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let outcomes = runtime.block_on(join_all(
        all.iter_mut().zip(&mut parts).map(|(links, part)| links.all_reduce(round, part)),
    ));
    outcomes.into_iter().for_each(Result::unwrap);
    parts
}

/// A random topology, and each member's values. Some are all zero, as for a member without slots.
fn fleets() -> impl Strategy<Value = (Topology, Vec<Vec<f32>>)> {
    let member = |length| {
        let part =
            prop_oneof![4 => prop::collection::vec(-100f32..100.0, length), 1 => Just(vec![0.0; length])];
        (
            prop::sample::select(&["a", "b", "c", "d", "e"]),
            prop::sample::select(&["", "", "", "lab", "home"]),
            prop::sample::select(&[10.0, 12.0, 1000.0]),
            part,
        )
    };
    let members = prop_oneof![0..40usize, 250..600usize]
        .prop_flat_map(move |length| prop::collection::vec(member(length), 2..8));
    (members, any::<u64>()).prop_map(|(members, relayed)| {
        let ranks: Vec<_> =
            members.iter().map(|&(host, site, megabits, _)| rank(host, site, None, megabits)).collect();
        let topology = plan_routes(&ranks, 1e8, |a, b| relayed >> (8 * a.min(b) + a.max(b)) & 3 == 0);
        (topology, members.into_iter().map(|(.., part)| part).collect())
    })
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

proptest! {
    #[test]
    fn every_member_gets_the_same_bytes_of_the_right_sum((topology, parts) in fleets(), chunk_values in prop_oneof![1..30usize, 250..700usize], is_compressed: bool) {
        const ROUNDS: u32 = 6;
        let mut all = wire(&topology, parts.len(), chunk_values, is_compressed);
        let mut over_rounds = vec![0f64; parts[0].len()];
        for round in 1..=ROUNDS {
            all.iter_mut().zip(0..).for_each(|(links, member)| links.loss = 2f64.powi(member));
            let totals = reduce(&mut all, round.into(), parts.clone());
            prop_assert!(parts[0].is_empty() || all.iter().all(|links| links.loss == 2f64.powi(parts.len() as i32) - 1.0));
            prop_assert!(totals.iter().all(|total| bits(total) == bits(&totals[0])));
            for (at, sum) in over_rounds.iter_mut().enumerate() {
                *sum += f64::from(totals[0][at]);
                // Whatever compression has rounded away so far is in some member's residual.
                let residuals: Vec<_> = all.iter().filter_map(|links| Some(f64::from(links.residual.as_ref()?[at]))).collect();
                let exact: f64 = parts.iter().map(|part| f64::from(part[at])).sum();
                prop_assert!((*sum + residuals.iter().sum::<f64>() - exact * f64::from(round)).abs() < 3e-4 * f64::from(round));
                prop_assert!(residuals.iter().all(|residual| residual.abs() < 0.81 * parts.len() as f64));
            }
        }
    }
}

fn pair(is_compressed: bool) -> Vec<Links> {
    wire(&Topology { ring: vec![0, 1], ..Default::default() }, 2, 4, is_compressed)
}

#[test]
fn compression_hides_no_overflow() {
    for non_finite in [f32::NAN, f32::INFINITY] {
        assert!(!reduce(&mut pair(true), 1, vec![vec![1.0, non_finite], vec![1.0; 2]])[0][1].is_finite());
    }
}

#[tokio::test]
async fn members_at_different_steps_do_not_mix_their_sums() {
    let at_step =
        async |(mut links, step): (Links, u64)| links.all_reduce(step, &mut [1.0]).await.unwrap_err();
    let errors = join_all(pair(false).into_iter().zip(1..).map(at_step)).await;
    assert!(errors.iter().any(|error| matches!(error, CollectiveError::Protocol(_))));
}

#[tokio::test]
async fn a_neighbour_that_vanishes_is_an_error_not_a_hang() {
    let mut survivor = pair(false).remove(0);
    assert!(matches!(survivor.all_reduce(1, &mut [1.0]).await, Err(CollectiveError::Link(_))));
}
