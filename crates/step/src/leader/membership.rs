//! Who takes part. A member can be lost at any time; everything else happens between two steps.

use super::follower::Follower;
use super::recovery::{Place, Verdict, resolve};
use super::{Action, Ending, Leader, Seat, TRIES};
use crate::pace::PaceMeter;
use crate::{Committed, MemberId, Pace, Stamp, ToMember, Transfer};

impl Leader {
    /// Has a worker without the state catch up from a member, and then take part.
    pub fn join(&mut self, worker: MemberId, pace: Pace) {
        self.followers.insert(worker, Follower::new(PaceMeter::new(pace)));
        self.advance();
    }

    /// Lets a worker go as soon as that costs no work.
    pub fn release(&mut self, worker: MemberId) {
        if self.seats.contains_key(&worker) {
            self.leaving.insert(worker);
        } else if self.followers.contains_key(&worker) {
            self.forget(worker);
            self.actions.push_back(Action::Released(worker));
        }
        self.advance();
    }

    /// Ends after the step in progress.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.advance();
    }

    /// Goes on without a worker that is gone. The others keep their sums and split its slots.
    pub fn remove(&mut self, worker: MemberId) {
        if !self.has_ended {
            self.forget(worker);
            self.advance();
        }
    }

    pub(super) fn expel(&mut self, worker: MemberId, reason: String) {
        self.actions.push_back(Action::Expelled(worker, reason));
        self.forget(worker);
    }

    fn forget(&mut self, worker: MemberId) {
        self.cut_feed(worker);
        self.followers.remove(&worker);
        self.leaving.remove(&worker);
        self.unseat(worker);
    }

    fn unseat(&mut self, member: MemberId) -> Option<Seat> {
        let seat = self.seats.remove(&member)?;
        for follower in self.followers.values_mut().filter(|follower| follower.is_fed_by(member)) {
            follower.cut_off();
        }
        if let Some((_, standings)) = &mut self.recovery {
            standings.remove(&member);
        }
        self.failed_reduces = 0;
        if !self.seats.is_empty() {
            self.begin_epoch();
        }
        Some(seat)
    }

    pub(super) fn heal(&mut self, member: MemberId, from: MemberId, drift: f64) {
        let Some(seat) = self.unseat(member) else { return };
        self.followers.insert(member, Follower::new(seat.meter));
        self.actions.push_back(Action::Healing { member, from, drift });
        self.transfer(member, from);
    }

    fn transfer(&mut self, worker: MemberId, donor: MemberId) {
        let link = self.new_stamp();
        let Some(follower) = self.followers.get_mut(&worker) else { return };
        follower.transfer = Some(Transfer { link, peer: donor });
        self.send(donor, ToMember::Transfer(Transfer { link, peer: worker }));
        self.send(worker, ToMember::Follow(Transfer { link, peer: donor }));
    }

    fn cut_feed(&mut self, worker: MemberId) {
        if let Some(Transfer { link, peer: donor }) =
            self.followers.get_mut(&worker).and_then(Follower::cut_off)
        {
            self.send(donor, ToMember::EndTransfer(Transfer { link, peer: worker }));
        }
    }

    fn follower_on(&mut self, link: Stamp) -> Option<(MemberId, &mut Follower)> {
        let mut followers = self.followers.iter_mut().map(|(&id, follower)| (id, follower));
        followers.find(|(_, follower)| follower.transfer.is_some_and(|transfer| transfer.link == link))
    }

    pub(super) fn note_following(&mut self, link: Stamp, state: Stamp) {
        let committed = self.state.unwrap_or_default().step;
        if let Some((_, follower)) = self.follower_on(link) {
            follower.has_reached(state, committed);
        }
    }

    pub(super) fn note_broken_feed(&mut self, link: Stamp, reason: String) {
        let Some((worker, follower)) = self.follower_on(link) else { return };
        follower.broken_feeds += 1;
        if follower.broken_feeds < TRIES {
            self.cut_feed(worker);
        } else {
            self.expel(worker, format!("it could not be sent the job's state in {TRIES} tries: {reason}"));
        }
    }

    pub(super) fn halt(&mut self) {
        let halt = self.new_stamp();
        self.recovery = Some((halt, Default::default()));
        self.actions.extend(self.seats.keys().map(|&id| Action::Send(id, ToMember::Halt(halt))));
    }

    /// Does whatever has become possible. Every input ends here.
    pub(super) fn advance(&mut self) {
        if self.has_ended {
            return;
        }
        if let Some((_, standings)) = self.recovery.take_if(|(_, heard)| heard.len() == self.seats.len()) {
            match resolve(&standings) {
                Some(verdict) => self.obey(verdict),
                None => return self.end(Ending::Deserted),
            }
        }
        if self.seats.is_empty() {
            return self.end(Ending::Deserted);
        }
        let Some(state) = self.state.filter(|_| self.recovery.is_none()) else { return };
        let has_business =
            self.is_stopping || !self.leaving.is_empty() || self.followers.values().any(Follower::is_near);
        if self.open.is_none() {
            self.between_steps(state);
        } else if self.seats.len() == 1 && has_business {
            // A lone member never comes to rest by itself.
            self.halt();
        }
        let unfed: Vec<_> =
            self.followers.iter().filter(|(_, one)| one.transfer.is_none()).map(|(&id, _)| id).collect();
        // The first member has the saving to do.
        if let Some(donor) = self.seats.keys().copied().max_by_key(|id| (!self.leaving.contains(id), *id)) {
            unfed.into_iter().for_each(|worker| self.transfer(worker, donor));
        }
    }

    fn obey(&mut self, Verdict { state, journal, places }: Verdict) {
        let last = journal.last().filter(|last| last.step == state.step).cloned();
        let last = last.unwrap_or(Committed { step: state.step, loss: f64::NAN, ..Default::default() });
        (self.open, self.ring) = (None, None);
        if self.state.replace(state).is_none() {
            self.actions.push_back(Action::Adopted { applied: state.step, journal });
        }
        for (member, place) in places {
            match place {
                Place::There(slots) => drop(self.seats.entry(member).and_modify(|seat| seat.slots = slots)),
                Place::OneCommitShort => self.send(member, ToMember::Commit(state, last.clone())),
                Place::Astray => {
                    let seat = self.unseat(member);
                    self.followers.extend(seat.map(|seat| (member, Follower::new(seat.meter))));
                }
            }
        }
    }

    fn between_steps(&mut self, state: Stamp) {
        if state.step >= self.config.last {
            return self.end(Ending::Finished);
        }
        if self.is_stopping {
            return self.end(Ending::Stopped);
        }
        if self.followers.values().any(|follower| follower.is_near() && follower.state != Some(state)) {
            return;
        }
        while let Some((&worker, _)) = self.followers.iter().find(|(_, follower)| follower.is_near()) {
            self.cut_feed(worker);
            let follower = self.followers.remove(&worker);
            self.seats.extend(follower.map(|follower| (worker, Seat::new(follower.meter))));
            self.actions.push_back(Action::Entered(worker, state.step));
            self.ring = None;
        }
        if self.seats.keys().all(|member| self.leaving.contains(member)) {
            return self.end(Ending::Stopped);
        }
        while let Some(member) = self.leaving.pop_first() {
            self.forget(member);
            self.actions.push_back(Action::Released(member));
        }
        self.plan(state.step.next());
    }

    pub(super) fn end(&mut self, ending: Ending) {
        while let Some(&worker) = self.followers.keys().next() {
            self.forget(worker);
            self.actions.push_back(Action::Released(worker));
        }
        self.has_ended = true;
        self.actions.push_back(Action::Ended(ending));
    }
}
