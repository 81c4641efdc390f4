//! The leader's state, and how it commits a step. `planning` assigns the slots, and `membership` has what happens
//! between steps.

mod action;
mod follower;
mod membership;
mod open_step;
mod planning;

pub use planning::MAX_SECONDS_AHEAD;
mod recovery;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

pub use action::{Action, Ending};
use follower::Follower;
use open_step::OpenStep;

use crate::pace::PaceMeter;
use crate::sketch::find_drifted;
use crate::{
    Committed, Epoch, MemberId, MemberStatus, Pace, Sharing, Slot, Stamp, Step, StepReady, Term, ToLeader,
    ToMember,
};

/// A worker is evicted after this many failed transfers to it, or this many failed all-reduces in a row with
/// no member lost.
const MAX_TRIES: u32 = 3;

#[derive(Clone)]
pub struct LeaderConfig {
    pub term: Term,
    pub batch: u32,
    pub last: Step,
    pub sharing: Sharing,
    /// Whether the members write models or samples after a step.
    pub has_outputs: Arc<dyn Fn(Step) -> bool + Send + Sync>,
    /// Whether each slot is a whole optimizer step, as in local SGD, where members overlap the exchange themselves.
    pub is_local: bool,
}

struct ActiveMember {
    meter: PaceMeter,
    /// The slots that the member keeps when the next step is planned, since it may have summed them.
    kept: Vec<Slot>,
    /// The number of slots in its latest plan.
    share: u32,
}

impl ActiveMember {
    fn new(meter: PaceMeter) -> Self {
        Self { meter, kept: Vec::new(), share: 0 }
    }
}

/// Assigns each step's slots, and commits the step once every member holds its total.
pub struct Leader {
    config: LeaderConfig,
    /// The stamp of the last commit. A new leader has none until every member has reported its status.
    state: Option<Stamp>,
    /// The step in progress, and then the one that is planned ahead, if any.
    open: VecDeque<OpenStep>,
    /// The epoch of the members' links; `None` when the next plan must begin a new epoch.
    ring_epoch: Option<Epoch>,
    epochs: u64,
    round_trip_seconds: f64,
    overlaps_exchange: bool,
    /// The halt in progress, and the replies to it so far.
    recovery: Option<(Stamp, BTreeMap<MemberId, MemberStatus>)>,
    members: BTreeMap<MemberId, ActiveMember>,
    followers: BTreeMap<MemberId, Follower>,
    leaving: BTreeSet<MemberId>,
    /// Whether the last commit compared the members' weights. Those that differed are no longer members.
    has_compared: bool,
    is_stopping: bool,
    failed_reduces: u32,
    has_ended: bool,
    actions: VecDeque<Action>,
}

impl Leader {
    /// Leads members that have all just loaded the state after step `applied`.
    pub fn start(
        config: LeaderConfig,
        applied: Step,
        members: impl IntoIterator<Item = (MemberId, Pace)>,
    ) -> Self {
        let mut leader = Self::with_members(config, members);
        leader.state = Some(Stamp::start(leader.config.term, applied));
        leader.advance();
        leader
    }

    /// Takes over the workers of an earlier term's leader, whichever step they have reached.
    pub fn adopt(config: LeaderConfig, members: impl IntoIterator<Item = (MemberId, Pace)>) -> Self {
        let mut leader = Self::with_members(config, members);
        leader.halt();
        leader.advance();
        leader
    }

    fn with_members(config: LeaderConfig, members: impl IntoIterator<Item = (MemberId, Pace)>) -> Self {
        Self {
            config,
            state: None,
            open: VecDeque::new(),
            ring_epoch: None,
            epochs: 0,
            round_trip_seconds: 0.0,
            overlaps_exchange: false,
            recovery: None,
            members: members
                .into_iter()
                .map(|(id, pace)| (id, ActiveMember::new(PaceMeter::new(pace))))
                .collect(),
            followers: BTreeMap::new(),
            leaving: BTreeSet::new(),
            has_compared: false,
            is_stopping: false,
            failed_reduces: 0,
            has_ended: false,
            actions: VecDeque::new(),
        }
    }

    /// What the driver must do next. Call it until it returns `None` after every input.
    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Each member's pace, as measured so far.
    pub fn paces(&self) -> impl Iterator<Item = (MemberId, Pace)> {
        self.members.iter().map(|(&id, active)| (id, active.meter.pace()))
    }

    /// Records the longest round trip to a member, which bounds how short a pass may be and still be claimed.
    pub fn set_round_trip(&mut self, seconds: f64) {
        self.round_trip_seconds = seconds;
    }

    /// A member can reduce during its last pass only if it knows which that is, so later plans then allow no claims.
    pub fn set_overlap(&mut self, overlaps_exchange: bool) {
        self.overlaps_exchange = overlaps_exchange;
    }

    /// Makes the next step begin a new epoch, so that the members can connect by another route.
    pub fn reroute(&mut self) {
        self.ring_epoch.take_if(|_| self.members.len() > 1);
    }

    pub fn handle(&mut self, from: MemberId, message: ToLeader) {
        let is_current =
            |stamp| self.open.iter().any(|open| open.stamp == stamp && open.parts.contains_key(&from));
        match message {
            _ if self.has_ended => {}
            ToLeader::StepReady(ready) if is_current(ready.stamp) => self.on_step_ready(from, ready),
            ToLeader::ReduceFailed { stamp, reason } if is_current(stamp) => {
                self.failed_reduces += 1;
                if self.failed_reduces < MAX_TRIES {
                    self.begin_epoch();
                } else {
                    self.evict(
                        from,
                        format!("it could not exchange gradients in {MAX_TRIES} tries: {reason}"),
                    );
                }
            }
            ToLeader::StepReady(_) | ToLeader::ReduceFailed { .. } => {}
            ToLeader::Claim(stamp) => self.open_at(stamp).into_iter().for_each(|open| open.on_claim(from)),
            ToLeader::Keeping(stamp) => {
                self.open_at(stamp).into_iter().for_each(|open| open.on_keeping(from))
            }
            ToLeader::Yielded { stamp, slots, has_more } => {
                let grant = self.open_at(stamp).and_then(|open| open.on_yielded(from, slots, has_more));
                grant.into_iter().for_each(|(to, grant)| self.send(to, grant));
            }
            ToLeader::MemberStatus(status) => {
                if let Some((halt, statuses)) = &mut self.recovery
                    && status.halt == *halt
                    && self.members.contains_key(&from)
                {
                    statuses.insert(from, status);
                }
            }
            ToLeader::Following { link, state } => self.on_following(link, state),
            ToLeader::TransferBroken { link, reason } => self.on_transfer_broken(link, reason),
        }
        self.advance();
    }

    fn open_at(&mut self, stamp: Stamp) -> Option<&mut OpenStep> {
        self.open.iter_mut().find(|open| open.stamp == stamp)
    }

    fn on_step_ready(&mut self, from: MemberId, ready: StepReady) {
        match self.open_at(ready.stamp).and_then(|step| step.parts.get_mut(&from)) {
            Some(part) if part.sorted_slots() == ready.slots => part.ready = Some(ready),
            _ => return self.end(Ending::WrongSlots(from)),
        }
        while let Some(step) = self.open.pop_front_if(|step| step.is_ready()) {
            self.commit(step);
        }
    }

    fn commit(&mut self, OpenStep { stamp, parts, .. }: OpenStep) {
        let mut committed = Committed { step: stamp.step, ..Default::default() };
        let (mut sketches, members) = (Vec::new(), parts.len() as f64);
        for (id, ready) in parts.into_iter().filter_map(|(id, part)| Some((id, part.ready?))) {
            let share = ready.slots.len() as u32;
            self.members.entry(id).and_modify(|active| active.meter.record(share, ready.busy_seconds));
            committed.loss += ready.loss / f64::from(self.config.batch);
            committed.busy_seconds = committed.busy_seconds.max(ready.busy_seconds);
            committed.mean_busy_seconds += ready.busy_seconds / members;
            committed.shares.push((id, share));
            sketches.extend(ready.sketch.map(|sketch| (id, sketch)));
        }
        (self.state, self.failed_reduces) = (Some(stamp), 0);
        self.has_compared = sketches.len() == self.members.len();
        let is_shared = self.members.len() > 1;
        if is_shared {
            let commit = |&id| Action::Send(id, ToMember::Commit(stamp.term, stamp, committed.clone()));
            self.actions.extend(self.members.keys().map(commit));
        }
        self.actions.push_back(Action::Committed(committed));
        if !is_shared && stamp.step < self.config.last {
            // A lone member has moved on already, and needs no plan to do so.
            self.open_step(stamp.step.next());
        } else if let Some((reference, drifted)) = find_drifted(&sketches) {
            drifted.into_iter().for_each(|(member, drift)| self.resync(member, reference, drift));
        }
    }

    fn new_stamp(&mut self) -> Stamp {
        self.epochs += 1;
        Stamp { term: self.config.term, epoch: Epoch(self.epochs), step: Step(0) }
    }

    fn send(&mut self, to: MemberId, message: ToMember) {
        self.actions.push_back(Action::Send(to, message));
    }
}
