use std::collections::BTreeMap;

use super::simulator::{Mutation, Simulator};
use super::{A, B};
use crate::Step;

const SCHEDULES: u64 = 10_000;

fn schedule(seed: u64, mutation: Option<Mutation>) -> (Simulator, Vec<String>) {
    let speeds = &[1.0, 0.3, 4.0, 1.0, 2.0][..=(seed % 5) as usize];
    // A quarter of the fleets are too slow to be planned ahead.
    let speeds = &Vec::from_iter(speeds.iter().map(|speed| speed * if seed % 7 < 2 { 10.0 } else { 0.1 }));
    let mut simulator = Simulator::new(seed, speeds, 1 + (seed / 5 % 8) as u32, Step(12));
    simulator.mutation = mutation;
    let outcome = simulator.run([0.003, 0.01, 0.03][(seed / 40 % 3) as usize]);
    (simulator, outcome)
}

#[test]
fn every_schedule_counts_each_slot_once_has_one_result_for_each_step_and_ends() {
    let mut event_counts = BTreeMap::new();
    for seed in 0..SCHEDULES {
        let (simulator, outcome) = schedule(seed, None);
        assert!(outcome.is_empty(), "seed {seed}: {outcome:?}");
        simulator
            .event_counts
            .into_iter()
            .for_each(|(what, times)| *event_counts.entry(what).or_insert(0) += times);
    }
    println!("{event_counts:?}");
    let faults = ["crash", "freeze", "partition", "leader change", "drain", "join", "drift"];
    for what in
        faults.into_iter().chain(["entry", "healing", "steps adopted", "restart", "applied early", "grant"])
    {
        assert!(
            event_counts.get(what).is_some_and(|&times| times > 1000),
            "too little of {what}: {event_counts:?}"
        );
    }
}

#[test]
fn each_broken_rule_is_caught() {
    let rules = [
        (Mutation::CommitBeforeAllHold, "is redone"),
        (Mutation::ForgetLostSlots, "other slots"),
        (Mutation::ObeyOldLeaders, "no progress"),
        (Mutation::HideHeldTotals, "two results"),
        (Mutation::EnterBeforeCatchingUp, "no progress"),
        (Mutation::HideUnconfirmed, "follows step"),
        (Mutation::GrantWithoutAsking, "a total counts the slots"),
        (Mutation::LoseGrants, "a total counts the slots"),
    ];
    for (mutation, expected_failure) in rules {
        let mut failures = (0..SCHEDULES).flat_map(|seed| schedule(seed, Some(mutation)).1);
        assert!(failures.any(|failure| failure.contains(expected_failure)), "{mutation:?} went unnoticed");
    }
}

#[test]
fn shares_follow_measured_speed() {
    let mut simulator = Simulator::new(0, &[0.1, 0.3], 8, Step(6));
    assert!(simulator.run(0.0).is_empty());
    assert_eq!(simulator.planned[&Step(1)], [(A, 4), (B, 4)]);
    assert_eq!(simulator.planned[&Step(6)], [(A, 6), (B, 2)]);
}
