mod cluster;

use cluster::Cluster;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::*;

const A: MemberId = MemberId(0);
const B: MemberId = MemberId(1);

fn stamp(epoch: u64, step: u32) -> Stamp {
    Stamp { term: Term(1), epoch: Epoch(epoch), step: Step(step) }
}

fn plan(stamp: Stamp, members: &[MemberId], slots: &[u32]) -> ToMember {
    ToMember::Plan(Plan {
        stamp,
        members: members.to_vec(),
        slots: slots.iter().copied().map(Slot).collect(),
    })
}

fn holding(stamp: Stamp, slots: &[u32]) -> ToLeader {
    let slots: Vec<_> = slots.iter().copied().map(Slot).collect();
    ToLeader::Holding(Holding { stamp, loss: slots.len() as f64, busy_seconds: 1.0, slots })
}

fn leader_of_two() -> Leader {
    let config =
        LeaderConfig { term: Term(1), batch: 4, applied: Step(0), last: Step(9), sharing: Sharing::Fastest };
    let mut leader = Leader::new(config, [A, B].map(|id| (id, Pace::per_slot(1.0))));
    assert_eq!(drain(&mut leader).len(), 2);
    leader
}

fn drain(leader: &mut Leader) -> Vec<Action> {
    std::iter::from_fn(|| leader.poll()).collect()
}

#[test]
fn nothing_is_committed_until_every_member_holds_the_total() {
    let mut leader = leader_of_two();
    leader.handle(A, holding(stamp(1, 1), &[0, 1]));
    leader.handle(A, holding(stamp(1, 1), &[0, 1]));
    assert_eq!(drain(&mut leader), []);

    leader.handle(B, holding(stamp(1, 1), &[2, 3]));
    let actions = drain(&mut leader);
    assert_eq!(actions[0], Action::Send(A, ToMember::Commit(stamp(1, 1))));
    assert!(matches!(&actions[2], Action::Committed(done) if done.loss == 1.0));
}

#[test]
fn a_slot_counted_twice_fails_the_job() {
    let mut leader = leader_of_two();
    leader.handle(B, holding(stamp(1, 1), &[1, 2, 3]));
    assert_eq!(drain(&mut leader), [Action::Failed(LeaderError::WrongSlots { member: B, step: Step(1) })]);
}

#[test]
fn a_report_from_before_a_loss_is_dropped() {
    let mut leader = leader_of_two();
    leader.remove(B);
    assert_eq!(drain(&mut leader), [Action::Send(A, plan(stamp(2, 1), &[A], &[0, 1, 2, 3]))]);
    leader.handle(A, holding(stamp(1, 1), &[0, 1]));
    assert_eq!(drain(&mut leader), []);
}

#[test]
fn reductions_that_keep_failing_end_the_job_with_the_reason() {
    let mut leader = leader_of_two();
    for epoch in 1..=3 {
        leader.handle(A, ToLeader::ReduceFailed { stamp: stamp(epoch, 1), reason: "reset".into() });
    }
    assert_eq!(drain(&mut leader).pop(), Some(Action::Failed(LeaderError::Reduce("reset".into()))));
}

#[test]
fn losing_the_last_member_ends_the_run() {
    let mut leader = leader_of_two();
    leader.remove(A);
    leader.remove(B);
    assert_eq!(drain(&mut leader).pop(), Some(Action::Failed(LeaderError::NoMembers)));
}

#[test]
fn a_survivor_computes_only_the_slots_that_it_lacks() {
    let mut member = Member::new(Step(0), Step(9));
    member.handle(plan(stamp(1, 1), &[A, B], &[0, 1]));
    member.computed(&[Slot(0), Slot(1)], 0.0, 0.0);
    member.handle(plan(stamp(2, 1), &[A], &[0, 1, 2]));
    assert_eq!(member.work(), Work::Compute { step: Step(1), slots: vec![Slot(2)] });
}

#[test]
fn a_sum_with_a_slot_that_went_elsewhere_is_cleared() {
    let mut member = Member::new(Step(0), Step(9));
    member.handle(plan(stamp(1, 1), &[A, B], &[0]));
    member.computed(&[Slot(0)], 0.0, 0.0);
    member.handle(plan(stamp(2, 1), &[A, B], &[1]));
    assert_eq!(member.work(), Work::Clear);
}

#[test]
fn a_member_applies_on_commit_only_and_once() {
    let mut member = Member::new(Step(0), Step(9));
    member.handle(plan(stamp(2, 1), &[A, B], &[]));
    member.handle(ToMember::Commit(stamp(2, 1)));
    assert!(matches!(member.work(), Work::Reduce { .. }), "it holds no total yet");
    member.reduced();
    member.handle(ToMember::Commit(stamp(1, 1)));
    assert_eq!(member.work(), Work::Wait);

    member.handle(ToMember::Commit(stamp(2, 1)));
    assert!(matches!(member.work(), Work::Apply { step: Step(1), .. }));
    member.applied();
    member.handle(ToMember::Commit(stamp(2, 1)));
    member.handle(plan(stamp(2, 1), &[A, B], &[]));
    assert_eq!(member.work(), Work::Wait);
}

#[test]
fn a_lone_member_runs_to_the_end_without_hearing_from_the_leader() {
    let mut member = Member::new(Step(0), Step(3));
    member.handle(plan(stamp(1, 1), &[A], &[0]));
    for step in 1..=3 {
        assert_eq!(member.work(), Work::Compute { step: Step(step), slots: vec![Slot(0)] });
        member.computed(&[Slot(0)], 1.0, 1.0);
        assert_eq!(member.reduced(), Some(holding(stamp(1, step), &[0])));
        member.applied();
    }
    assert_eq!(member.work(), Work::Wait);
}

#[test]
fn shares_follow_measured_speed() {
    let mut cluster = Cluster::new(&[1.0, 3.0], 8, Step(6));
    cluster.run(&mut ChaCha8Rng::seed_from_u64(0), 0.0);
    assert_eq!(cluster.committed[0].shares, [(A, 4), (B, 4)]);
    assert_eq!(cluster.committed[5].shares, [(A, 6), (B, 2)]);
}

#[test]
fn every_slot_counts_once_under_random_delays_duplicates_and_crashes() {
    let mut crashes = 0;
    for seed in 0..2000 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let speeds: Vec<f64> = (0..rng.random_range(1..6)).map(|_| rng.random_range(0.1..4.0)).collect();
        let mut cluster = Cluster::new(&speeds, rng.random_range(1..10), Step(5));
        cluster.run(&mut rng, 0.01);
        assert_eq!(cluster.committed.len(), 5, "seed {seed}");
        crashes += speeds.len() - cluster.alive();
    }
    assert!(crashes > 1000, "only {crashes} crashes were tried");
}
