mod ahead;
mod claims;
mod schedules;
mod simulator;
mod worker;

use std::sync::Arc;

use crate::*;

const A: MemberId = MemberId(0);
const B: MemberId = MemberId(1);

fn stamp(epoch: u64, step: u32) -> Stamp {
    Stamp { term: Term(1), epoch: Epoch(epoch), step: Step(step) }
}

fn plan(stamp: Stamp, members: &[MemberId], slots: &[u32]) -> ToMember {
    ToMember::Plan(Plan {
        stamp,
        shares: members.iter().map(|&member| (member, slots.len() as u32)).collect(),
        slots: slots.iter().copied().map(Slot).collect(),
        passes: None,
        wants_sketch: false,
    })
}

fn step_ready(stamp: Stamp, slots: &[u32]) -> ToLeader {
    let slots: Vec<_> = slots.iter().copied().map(Slot).collect();
    ToLeader::StepReady(StepReady {
        stamp,
        loss: slots.len() as f64,
        busy_seconds: 20.0,
        slots,
        sketch: None,
    })
}

/// A report with the sketch of a model that has one weight.
fn step_ready_with(stamp: Stamp, slots: &[u32], weight: f32) -> ToLeader {
    let ToLeader::StepReady(ready) = step_ready(stamp, slots) else { unreachable!() };
    ToLeader::StepReady(StepReady { sketch: Some(Sketch::of(&[weight])), ..ready })
}

fn commit(stamp: Stamp) -> ToMember {
    ToMember::Commit(stamp.term, stamp, Committed::default())
}

fn member(last: u32) -> Member {
    Member::new(Some(stamp(0, 0)), Step(last))
}

/// A share is one pass, so none of it can be claimed.
fn undivided(seconds_per_slot: f64) -> Pace {
    Pace { seconds_per_slot, seconds_per_pass: seconds_per_slot / 10.0, slots_per_pass: 8 }
}

fn config(batch: u32, last: u32) -> LeaderConfig {
    let (sharing, has_outputs) = (Sharing::Fastest, Arc::new(|_| false));
    LeaderConfig { term: Term(1), batch, last: Step(last), sharing, has_outputs, is_local: false }
}

/// Its steps are too long to be planned ahead.
fn leader_of_two() -> Leader {
    let mut leader = Leader::start(config(4, 9), Step(0), [A, B].map(|id| (id, undivided(10.0))));
    assert_eq!(drain(&mut leader).len(), 2);
    leader
}

fn drain(leader: &mut Leader) -> Vec<Action> {
    std::iter::from_fn(|| leader.poll()).collect()
}

#[test]
fn nothing_is_committed_until_every_member_holds_the_total() {
    let mut leader = leader_of_two();
    leader.handle(A, step_ready(stamp(1, 1), &[0, 1]));
    leader.handle(A, step_ready(stamp(1, 1), &[0, 1]));
    assert_eq!(drain(&mut leader), []);

    leader.handle(B, step_ready(stamp(1, 1), &[2, 3]));
    let actions = drain(&mut leader);
    assert!(matches!(actions[0], Action::Send(A, ToMember::Commit(_, at, _)) if at == stamp(1, 1)));
    assert!(matches!(&actions[2], Action::Committed(done) if done.loss == 1.0));
}

#[test]
fn a_slot_counted_twice_fails_the_job() {
    let mut leader = leader_of_two();
    leader.handle(B, step_ready(stamp(1, 1), &[1, 2, 3]));
    assert_eq!(drain(&mut leader), [Action::Ended(Ending::WrongSlots(B))]);
}

#[test]
fn a_report_from_before_a_loss_is_dropped() {
    let mut leader = leader_of_two();
    leader.remove(B);
    assert_eq!(drain(&mut leader), [Action::Send(A, plan(stamp(2, 1), &[A], &[0, 1, 2, 3]))]);
    leader.handle(A, step_ready(stamp(1, 1), &[0, 1]));
    assert_eq!(drain(&mut leader), []);
}

#[test]
fn reductions_that_keep_failing_evict_a_member_with_the_reason() {
    let mut leader = leader_of_two();
    for epoch in 1..=3 {
        leader.handle(A, ToLeader::ReduceFailed { stamp: stamp(epoch, 1), reason: "reset".into() });
    }
    let [.., evicted, planned] = &drain(&mut leader)[..] else { panic!() };
    assert!(matches!(evicted, Action::Expelled(A, reason) if reason.ends_with("3 tries: reset")));
    assert_eq!(*planned, Action::Send(B, plan(stamp(4, 1), &[B], &[0, 1, 2, 3])));
}

#[test]
fn losing_the_last_member_ends_the_run() {
    let mut leader = leader_of_two();
    leader.remove(A);
    leader.remove(B);
    assert_eq!(drain(&mut leader).pop(), Some(Action::Ended(Ending::Deserted)));
}

#[test]
fn a_survivor_computes_only_the_slots_that_it_lacks() {
    let mut member = member(9);
    member.handle(plan(stamp(1, 1), &[A, B], &[0, 1]));
    member.computed(&[Slot(0), Slot(1)], 0.0, 0.0);
    member.handle(plan(stamp(2, 1), &[A], &[0, 1, 2]));
    assert_eq!(member.work(), Work::Compute { step: Step(1), slots: vec![Slot(2)] });
}

#[test]
fn a_sum_with_a_slot_that_went_elsewhere_is_cleared() {
    let mut member = member(9);
    member.handle(plan(stamp(1, 1), &[A, B], &[0]));
    member.computed(&[Slot(0)], 0.0, 0.0);
    member.handle(plan(stamp(2, 1), &[A, B], &[1]));
    assert_eq!(member.work(), Work::Clear);
}

#[test]
fn a_member_applies_on_commit_only_and_once() {
    let mut member = member(9);
    member.handle(plan(stamp(2, 1), &[A, B], &[]));
    member.handle(commit(stamp(2, 1)));
    assert!(matches!(member.work(), Work::Reduce { .. }), "it holds no total yet");
    member.reduced(0.0, None);
    member.handle(commit(stamp(1, 1)));
    assert_eq!(member.work(), Work::Wait);

    member.handle(commit(stamp(2, 1)));
    assert!(matches!(member.work(), Work::Apply { stamp: Stamp { step: Step(1), .. }, .. }));
    member.applied();
    member.handle(commit(stamp(2, 1)));
    member.handle(plan(stamp(2, 1), &[A, B], &[]));
    assert_eq!(member.work(), Work::Wait);
}

#[test]
fn an_earlier_leaders_commit_is_ignored_after_a_halt() {
    let mut member = member(9);
    member.handle(plan(stamp(1, 1), &[A, B], &[]));
    member.reduced(0.0, None);
    member.handle(ToMember::Halt(Stamp { term: Term(2), ..stamp(1, 0) }));
    member.member_status();
    member.handle(commit(stamp(1, 1)));
    assert_eq!(member.work(), Work::Wait);
}

#[test]
fn a_lone_member_runs_to_the_end_without_hearing_from_the_leader() {
    let mut member = member(3);
    member.handle(plan(stamp(1, 1), &[A], &[0]));
    for step in 1..=3 {
        assert_eq!(member.work(), Work::Compute { step: Step(step), slots: vec![Slot(0)] });
        member.computed(&[Slot(0)], 1.0, 20.0);
        assert_eq!(member.reduced(0.0, None), Some(step_ready(stamp(1, step), &[0])));
        member.applied();
    }
    assert_eq!(member.work(), Work::Wait);
}

#[test]
fn a_member_leaves_after_the_step_and_the_last_one_stops_the_job() {
    let mut leader = leader_of_two();
    leader.release(B);
    assert_eq!(drain(&mut leader), []);
    leader.handle(A, step_ready(stamp(1, 1), &[0, 1]));
    leader.handle(B, step_ready(stamp(1, 1), &[2, 3]));
    let alone = Action::Send(A, plan(stamp(2, 2), &[A], &[0, 1, 2, 3]));
    assert_eq!(drain(&mut leader)[3..], [Action::Released(B), alone]);

    leader.release(A);
    assert_eq!(drain(&mut leader), [Action::Send(A, ToMember::Halt(stamp(3, 0)))]);
    leader.handle(A, step_ready(stamp(2, 2), &[0, 1, 2, 3]));
    let (halt, state) = (stamp(3, 0), Some(stamp(2, 2)));
    let status = MemberStatus { halt, state, unconfirmed: None, pending: None, journal: vec![] };
    leader.handle(A, ToLeader::MemberStatus(status));
    assert!(matches!(drain(&mut leader)[..], [Action::Committed(_), Action::Ended(Ending::Stopped)]));
}

#[test]
fn the_others_go_on_while_a_joiner_is_far_behind() {
    let mut leader = leader_of_two();
    let joiner = MemberId(2);
    leader.join(joiner, undivided(10.0));
    let take_step = |leader: &mut Leader, step| {
        leader.handle(A, step_ready_with(stamp(1, step), &[0, 1], 1.0));
        leader.handle(B, step_ready_with(stamp(1, step), &[2, 3], 1.0));
        drain(leader).iter().any(|action| matches!(action, Action::Send(_, ToMember::Plan(_))))
    };
    let reach = |leader: &mut Leader, step| {
        leader.handle(joiner, ToLeader::Following { link: stamp(2, 0), state: stamp(1, step) });
    };
    assert!((1..=4).all(|step| take_step(&mut leader, step)));
    reach(&mut leader, 1);
    assert!(take_step(&mut leader, 5));
    reach(&mut leader, 5);
    assert!(!take_step(&mut leader, 6), "it is near enough to be waited for");
    reach(&mut leader, 6);
    assert!(drain(&mut leader).contains(&Action::Entered(joiner, Step(6))));
}

#[test]
fn a_joiner_gets_no_state_from_a_member_that_disagrees_with_the_others() {
    let [drifted, joiner] = [2, 3].map(MemberId);
    let config = LeaderConfig { sharing: Sharing::Everyone, ..config(3, 9) };
    let mut leader = Leader::start(config, Step(0), [A, B, drifted].map(|id| (id, undivided(10.0))));
    leader.join(joiner, undivided(10.0));
    let donor = |actions: &[Action]| {
        actions.iter().find_map(|action| match action {
            Action::Send(to, ToMember::Follow(transfer)) if *to == joiner => Some(transfer.peer),
            _ => None,
        })
    };
    [A, B, drifted].into_iter().for_each(|id| leader.handle(id, step_ready(stamp(1, 1), &[id.0])));
    let actions = drain(&mut leader);
    assert_eq!(donor(&actions), None);
    assert!(matches!(actions.last(), Some(Action::Send(_, ToMember::Plan(plan))) if plan.wants_sketch));

    for (id, weight) in [(A, 1.0), (B, 1.0), (drifted, 2.0)] {
        leader.handle(id, step_ready_with(stamp(1, 2), &[id.0], weight));
    }
    assert_eq!(donor(&drain(&mut leader)), Some(B));
}
