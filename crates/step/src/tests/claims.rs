//! A member that finishes early takes slots that another has not begun.

use super::*;

/// Two members and their leader, with every message delivered at once.
struct Pair {
    leader: Leader,
    members: [Member; 2],
}

impl Pair {
    /// Each pass holds one slot.
    fn new(batch: u32, seconds_per_slot: [f64; 2]) -> Self {
        let paces = [A, B].into_iter().zip(seconds_per_slot.map(Pace::per_slot));
        let mut pair =
            Self { leader: Leader::start(config(batch, 1), Step(0), paces), members: [member(1), member(1)] };
        pair.tell(A, None);
        pair
    }

    fn tell(&mut self, from: MemberId, message: Option<ToLeader>) {
        message.into_iter().for_each(|message| self.leader.handle(from, message));
        while let Some(Action::Send(to, message)) = self.leader.poll() {
            let reply = self.members[to.0 as usize].handle(message);
            self.tell(to, reply);
        }
    }

    fn begin(&mut self, id: MemberId) -> Vec<Slot> {
        let member = &mut self.members[id.0 as usize];
        let Work::Compute { slots, .. } = member.work() else { panic!("it has no slot left") };
        let (count, message) = member.begin(&slots);
        self.tell(id, message);
        slots[..count].into()
    }

    /// Computes and claims until the member must wait or reduce, and returns the slots.
    fn run(&mut self, id: MemberId) -> Vec<u32> {
        let mut summed = Vec::new();
        loop {
            match self.members[id.0 as usize].work() {
                Work::Claim => {
                    let claim = self.members[id.0 as usize].claim();
                    self.tell(id, claim);
                }
                Work::Compute { .. } => {
                    let slots = self.begin(id);
                    self.members[id.0 as usize].computed(&slots, 1.0, 1.0);
                    summed.extend(slots.iter().map(|slot| slot.0));
                }
                _ => return summed,
            }
        }
    }
}

#[test]
fn an_idle_member_takes_all_that_the_other_has_not_begun() {
    let mut pair = Pair::new(8, [1.0, 1.0]);
    let first = pair.begin(B);
    pair.members[1].computed(&first, 1.0, 1.0);
    let second = pair.begin(B);
    assert_eq!(pair.run(A), [0, 1, 2, 3, 7, 6]);
    pair.members[1].computed(&second, 1.0, 1.0);
    assert!(pair.members.iter().all(|member| matches!(member.work(), Work::Reduce { .. })));

    for id in [A, B] {
        pair.leader.handle(id, pair.members[id.0 as usize].reduced(0.0, None).unwrap());
    }
    assert!(
        matches!(&drain(&mut pair.leader)[2], Action::Committed(done) if done.shares == [(A, 6), (B, 2)])
    );
}

#[test]
fn members_that_finish_together_do_not_wait_for_the_leader() {
    let mut pair = Pair::new(4, [1.0, 1.0]);
    for _ in 0..2 {
        let passes = [A, B].map(|id| pair.begin(id));
        pair.members.iter_mut().zip(passes).for_each(|(member, slots)| member.computed(&slots, 1.0, 1.0));
    }
    assert!(pair.members.iter().all(|member| matches!(member.work(), Work::Reduce { .. })));
}

#[test]
fn a_slow_member_takes_no_slot_that_the_fast_one_would_finish_sooner() {
    let mut pair = Pair::new(7, [1.0, 6.0]);
    pair.begin(A);
    assert_eq!(pair.run(B), [6, 5, 4], "A has 5 and then 4 slots to begin, which take as long as one of B's");
    assert!(matches!(pair.members[1].work(), Work::Reduce { .. }));
}
