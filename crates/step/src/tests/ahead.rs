//! Steps that are planned ahead, and applied before their commit.

use super::*;

const C: MemberId = MemberId(2);

fn start(config: LeaderConfig, members: &[MemberId]) -> Leader {
    Leader::start(config, Step(0), members.iter().map(|&id| (id, undivided(0.1))))
}

fn planned_for_a(leader: &mut Leader) -> Vec<u32> {
    let step = |action| match action {
        Action::Send(A, ToMember::Plan(plan)) => Some(plan.stamp.step.0),
        _ => None,
    };
    drain(leader).into_iter().filter_map(step).collect()
}

fn quickly_ready(stamp: Stamp, slot: u32) -> ToLeader {
    let ToLeader::StepReady(ready) = step_ready(stamp, &[slot]) else { unreachable!() };
    ToLeader::StepReady(StepReady { busy_seconds: 0.1, ..ready })
}

fn take_step(leader: &mut Leader, step: u32) -> Vec<u32> {
    [A, B].into_iter().for_each(|id| leader.handle(id, quickly_ready(stamp(1, step), id.0)));
    planned_for_a(leader)
}

/// A member of three that has summed its slot of step 1, and has the plan for step 2.
fn summed_member(id: MemberId, loss: f64) -> Member {
    let mut member = member(9);
    for step in 1..=2 {
        member.handle(plan(stamp(1, step), &[A, B, C], &[id.0]));
    }
    member.computed(&[Slot(id.0)], loss, 0.1);
    member
}

fn status(member: &mut Member, halt: Stamp) -> ToLeader {
    member.handle(ToMember::Halt(halt));
    member.member_status().unwrap()
}

#[test]
fn a_member_with_the_next_plan_does_not_wait_for_the_commit() {
    let mut member = summed_member(A, 1.0);
    member.reduced(0.0, None);
    assert!(matches!(member.work(), Work::Apply { .. }));
    member.applied();
    assert_eq!(member.work(), Work::Compute { step: Step(2), slots: vec![Slot(0)] });

    member.computed(&[Slot(0)], 1.0, 0.1);
    member.reduced(0.0, None);
    assert_eq!(member.work(), Work::Wait, "it is never more than one step ahead of the commits");
}

#[test]
fn nothing_is_planned_ahead_near_outputs_or_beyond_the_last_step() {
    let config = LeaderConfig { has_outputs: Arc::new(|step| step == Step(4)), ..config(2, 8) };
    let mut leader = start(config, &[A, B]);
    assert_eq!(planned_for_a(&mut leader), [1, 2]);
    let planned = Vec::from_iter((1..=7).map(|step| take_step(&mut leader, step)));
    assert_eq!(planned, [&[3][..], &[], &[4], &[5], &[6, 7], &[8], &[]]);
}

#[test]
fn a_stop_waits_for_the_steps_that_are_planned() {
    let mut leader = start(config(2, 9), &[A, B]);
    drain(&mut leader);
    leader.stop();
    assert!(take_step(&mut leader, 1).is_empty());
    [A, B].into_iter().for_each(|id| leader.handle(id, quickly_ready(stamp(1, 2), id.0)));
    assert_eq!(drain(&mut leader).pop(), Some(Action::Ended(Ending::Stopped)));
}

/// What the leader does when C is lost after A has applied step 1.
fn after_losing_c(b_holds_total: bool) -> Vec<Action> {
    let mut leader = start(config(3, 9), &[A, B, C]);
    let (mut a, mut b) = (summed_member(A, 1.0), summed_member(B, 3.0));
    a.reduced(9.0, None);
    a.applied();
    b_holds_total.then(|| b.reduced(9.0, None));
    drain(&mut leader);
    leader.remove(C);
    assert_eq!(drain(&mut leader), [A, B].map(|id| Action::Send(id, ToMember::Halt(stamp(2, 0)))));
    leader.handle(A, status(&mut a, stamp(2, 0)));
    leader.handle(B, status(&mut b, stamp(2, 0)));
    drain(&mut leader)
}

#[test]
fn a_step_whose_total_every_survivor_has_is_committed_with_the_lost_members_loss() {
    let actions = after_losing_c(true);
    assert!(matches!(&actions[0], Action::Committed(done) if (done.step, done.loss) == (Step(1), 3.0)));
}

#[test]
fn a_member_that_alone_applied_a_step_gets_the_state_again() {
    let actions = after_losing_c(false);
    assert_eq!(actions[0], Action::Send(B, plan(stamp(3, 1), &[B], &[0, 1, 2])));
    assert!(matches!(actions.last(), Some(Action::Send(A, ToMember::Follow(Transfer { peer: B, .. })))));
}

#[test]
fn an_unconfirmed_step_gives_way_to_a_later_plan_for_it() {
    let (mut returned, mut stayed) = (summed_member(A, 1.0), summed_member(B, 1.0));
    returned.reduced(0.0, None);
    returned.applied();
    stayed.handle(plan(stamp(3, 1), &[B, C], &[1]));
    stayed.reduced(0.0, None);

    let paces = [A, B].map(|id| (id, undivided(0.1)));
    let mut leader = Leader::adopt(LeaderConfig { term: Term(2), ..config(3, 9) }, paces);
    let halt = Stamp { term: Term(2), ..stamp(1, 0) };
    leader.handle(A, status(&mut returned, halt));
    leader.handle(B, status(&mut stayed, halt));
    let commits = drain(&mut leader).into_iter().filter_map(|action| match action {
        Action::Send(to, ToMember::Commit(_, stamp, _)) => Some((to, stamp)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(commits), [(B, stamp(3, 1))]);
}
