//! Changes of membership. A member can be lost at any time; every other change happens between two steps.

use super::follower::Follower;
use super::open_step::OpenStep;
use super::recovery::{Position, RecoveryPlan, resolve};
use super::{Action, ActiveMember, Ending, Leader, MAX_TRIES};
use crate::pace::PaceMeter;
use crate::{Committed, MemberId, Pace, Stamp, ToMember, Transfer};

impl Leader {
    /// Adds a worker that lacks the state. It follows a member until it has caught up, and then becomes one.
    pub fn join(&mut self, worker: MemberId, pace: Pace) {
        self.followers.insert(worker, Follower::new(PaceMeter::new(pace)));
        self.advance();
    }

    /// Releases a worker as soon as no work would be lost.
    pub fn release(&mut self, worker: MemberId) {
        if self.members.contains_key(&worker) {
            self.leaving.insert(worker);
        } else if self.followers.contains_key(&worker) {
            self.remove_worker(worker);
            self.actions.push_back(Action::Released(worker));
        }
        self.advance();
    }

    /// Ends after the steps that are planned.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.advance();
    }

    /// Continues without a worker that is gone. The others keep their sums and split its slots.
    pub fn remove(&mut self, worker: MemberId) {
        if !self.has_ended {
            self.remove_worker(worker);
            self.advance();
        }
    }

    pub(super) fn evict(&mut self, worker: MemberId, reason: String) {
        self.actions.push_back(Action::Expelled(worker, reason));
        self.remove_worker(worker);
    }

    fn remove_worker(&mut self, worker: MemberId) {
        self.end_transfer(worker);
        self.followers.remove(&worker);
        self.leaving.remove(&worker);
        self.deactivate(worker);
    }

    fn deactivate(&mut self, member: MemberId) -> Option<ActiveMember> {
        let active = self.members.remove(&member)?;
        for follower in self.followers.values_mut().filter(|follower| follower.receives_from(member)) {
            follower.reset_transfer();
        }
        if let Some((_, statuses)) = &mut self.recovery {
            statuses.remove(&member);
        }
        self.failed_reduces = 0;
        if !self.members.is_empty() {
            self.begin_epoch();
        }
        Some(active)
    }

    pub(super) fn resync(&mut self, member: MemberId, from: MemberId, drift: f64) {
        let Some(active) = self.deactivate(member) else { return };
        self.followers.insert(member, Follower::new(active.meter));
        self.actions.push_back(Action::Healing { member, from, drift });
        self.start_transfer(member, from);
    }

    fn start_transfer(&mut self, worker: MemberId, donor: MemberId) {
        let link = self.new_stamp();
        let Some(follower) = self.followers.get_mut(&worker) else { return };
        follower.transfer = Some(Transfer { link, peer: donor });
        self.send(donor, ToMember::Transfer(Transfer { link, peer: worker }));
        self.send(worker, ToMember::Follow(Transfer { link, peer: donor }));
    }

    fn end_transfer(&mut self, worker: MemberId) {
        if let Some(Transfer { link, peer: donor }) =
            self.followers.get_mut(&worker).and_then(Follower::reset_transfer)
        {
            self.send(donor, ToMember::EndTransfer(Transfer { link, peer: worker }));
        }
    }

    fn follower_on(&mut self, link: Stamp) -> Option<(MemberId, &mut Follower)> {
        let mut followers = self.followers.iter_mut().map(|(&id, follower)| (id, follower));
        followers.find(|(_, follower)| follower.transfer.is_some_and(|transfer| transfer.link == link))
    }

    pub(super) fn on_following(&mut self, link: Stamp, state: Stamp) {
        let committed = self.state.unwrap_or_default().step;
        if let Some((_, follower)) = self.follower_on(link) {
            follower.record_progress(state, committed);
        }
    }

    pub(super) fn on_transfer_broken(&mut self, link: Stamp, reason: String) {
        let Some((worker, follower)) = self.follower_on(link) else { return };
        follower.failed_transfers += 1;
        if follower.failed_transfers < MAX_TRIES {
            self.end_transfer(worker);
        } else {
            self.evict(
                worker,
                format!("it could not be sent the job's state in {MAX_TRIES} tries: {reason}"),
            );
        }
    }

    pub(super) fn halt(&mut self) {
        let halt = self.new_stamp();
        self.recovery = Some((halt, Default::default()));
        self.actions.extend(self.members.keys().map(|&id| Action::Send(id, ToMember::Halt(halt))));
    }

    /// Makes every transition that is now possible. Every input ends with this call.
    pub(super) fn advance(&mut self) {
        if self.has_ended {
            return;
        }
        if let Some((_, statuses)) =
            self.recovery.take_if(|(_, statuses)| statuses.len() == self.members.len())
        {
            match resolve(&statuses) {
                Some(recovery_plan) => self.apply_recovery(recovery_plan),
                None => return self.end(Ending::Deserted),
            }
        }
        if self.members.is_empty() {
            return self.end(Ending::Deserted);
        }
        let Some(state) = self.state.filter(|_| self.recovery.is_none()) else { return };
        let has_pending_change = self.is_stopping
            || !self.leaving.is_empty()
            || self.followers.values().any(Follower::is_nearly_caught_up);
        // A follower that copied drifted weights would make them the majority's.
        let members_agree = std::mem::take(&mut self.has_compared);
        if self.open.is_empty() {
            self.between_steps(state);
        } else if self.members.len() == 1 && has_pending_change {
            // A lone member does not wait between steps, so it must be halted.
            self.halt();
        }
        self.plan_ahead();
        let replies = self.open.iter_mut().flat_map(OpenStep::serve_claims);
        self.actions.extend(replies.map(|(to, message)| Action::Send(to, message)));
        if self.members.len() > 1 && !members_agree {
            return;
        }
        let without_transfer: Vec<_> = self
            .followers
            .iter()
            .filter(|(_, follower)| follower.transfer.is_none())
            .map(|(&id, _)| id)
            .collect();
        // The donor is the last member that is not leaving, since the first is busy writing checkpoints.
        if let Some(donor) = self.members.keys().copied().max_by_key(|id| (!self.leaving.contains(id), *id)) {
            without_transfer.into_iter().for_each(|worker| self.start_transfer(worker, donor));
        }
    }

    fn apply_recovery(&mut self, RecoveryPlan { state, journal, unconfirmed, positions }: RecoveryPlan) {
        let term = self.config.term;
        let commit = |stamp: Stamp| {
            let known = journal.iter().find(|committed| committed.step == stamp.step).cloned();
            let unknown = Committed { step: stamp.step, loss: f64::NAN, ..Default::default() };
            ToMember::Commit(term, stamp, known.unwrap_or(unknown))
        };
        self.open.clear();
        self.ring_epoch = None;
        match self.state.replace(state) {
            None => self.actions.push_back(Action::Adopted { applied: state.step, journal: journal.clone() }),
            Some(known) => {
                let later = journal.iter().filter(|committed| committed.step > known.step);
                self.actions.extend(later.cloned().map(Action::Committed));
            }
        }
        unconfirmed.into_iter().for_each(|(member, stamp)| self.send(member, commit(stamp)));
        for (member, position) in positions {
            match position {
                Position::UpToDate(slots) => {
                    self.members.entry(member).and_modify(|active| active.kept = slots);
                }
                Position::NeedsCommit => self.send(member, commit(state)),
                Position::NeedsState => {
                    let active = self.deactivate(member);
                    self.followers.extend(active.map(|active| (member, Follower::new(active.meter))));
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
        if self
            .followers
            .values()
            .any(|follower| follower.is_nearly_caught_up() && follower.state != Some(state))
        {
            return;
        }
        while let Some((&worker, _)) =
            self.followers.iter().find(|(_, follower)| follower.is_nearly_caught_up())
        {
            self.end_transfer(worker);
            let follower = self.followers.remove(&worker);
            self.members.extend(follower.map(|follower| (worker, ActiveMember::new(follower.meter))));
            self.actions.push_back(Action::Entered(worker, state.step));
            self.ring_epoch = None;
        }
        if self.members.keys().all(|member| self.leaving.contains(member)) {
            return self.end(Ending::Stopped);
        }
        while let Some(member) = self.leaving.pop_first() {
            self.remove_worker(member);
            self.actions.push_back(Action::Released(member));
        }
        self.plan(state.step.next());
    }

    pub(super) fn end(&mut self, ending: Ending) {
        while let Some(&worker) = self.followers.keys().next() {
            self.remove_worker(worker);
            self.actions.push_back(Action::Released(worker));
        }
        self.has_ended = true;
        self.actions.push_back(Action::Ended(ending));
    }
}
