//! Drives the real state machines through a random schedule of work, deliveries and faults.
//!
//! The simulator replaces their drivers and gives the same guarantees: each connection delivers in order, a
//! silent worker is eventually removed, and a new term begins with whichever workers reconnect.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::worker::{Links, Weights, Worker};
use crate::*;

/// Faults are injected during these ticks. After them, the job must end within `RECOVERY_TICKS`.
const FAULT_TICKS: u32 = 2500;
const RECOVERY_TICKS: u32 = 100_000;
const PACE: Pace = Pace { seconds_per_slot: 0.1, seconds_per_pass: 0.0, slots_per_pass: 2 };

/// Falsifies messages to imitate a state machine that lacks one of its rules, which the checks must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mutation {
    CommitBeforeAllHold,
    ForgetLostSlots,
    ObeyOldLeaders,
    HideHeldTotals,
    EnterBeforeCatchingUp,
    HideUnconfirmed,
    GrantWithoutAsking,
    LoseGrants,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Health {
    Healthy,
    Frozen,
    /// The worker keeps running, but no message passes between it and the leader.
    Partitioned,
    Dead,
}

struct Node {
    worker: Worker,
    health: Health,
    /// Whether the current leader knows the worker and has not been told that it is gone.
    is_attached: bool,
    inbox: VecDeque<ToMember>,
    outbox: VecDeque<ToLeader>,
    /// Messages from earlier leaders that are still in flight.
    stale: VecDeque<ToMember>,
    /// The worker's last shared step and its result, until that step's commit has arrived too.
    applied: Option<(Stamp, Weights)>,
}

pub struct Simulator {
    pub mutation: Option<Mutation>,
    /// The shares in each step's latest plan.
    pub planned: BTreeMap<Step, Vec<(MemberId, u32)>>,
    pub event_counts: BTreeMap<&'static str, u32>,
    rng: ChaCha8Rng,
    config: LeaderConfig,
    leader: Leader,
    nodes: Vec<Node>,
    links: Links,
    /// The weights after each step that was applied by several members, since the last rollback.
    results: BTreeMap<Step, Weights>,
    acknowledged: Step,
    checkpoint: Weights,
    is_finished: bool,
    redone: Vec<String>,
}

impl Simulator {
    pub fn new(seed: u64, seconds_per_slot: &[f64], batch: u32, last: Step) -> Self {
        let has_outputs = Arc::new(move |step: Step| step.0 == 6 && seed.is_multiple_of(3));
        let config = LeaderConfig { has_outputs, ..super::config(batch, last.0) };
        let mut simulator = Self {
            mutation: None,
            planned: BTreeMap::new(),
            event_counts: BTreeMap::new(),
            rng: ChaCha8Rng::seed_from_u64(seed),
            leader: Leader::adopt(config.clone(), []),
            config,
            nodes: Vec::new(),
            links: Links::default(),
            results: BTreeMap::new(),
            acknowledged: Step(0),
            checkpoint: Weights::default(),
            is_finished: false,
            redone: Vec::new(),
        };
        simulator.start_from_checkpoint(seconds_per_slot);
        simulator
    }

    /// Returns every rule that was broken.
    pub fn run(&mut self, fault_rate: f64) -> Vec<String> {
        let fatal = self.run_to_end(fault_rate).err();
        self.redone.drain(..).chain(fatal).collect()
    }

    fn run_to_end(&mut self, fault_rate: f64) -> Result<(), String> {
        for tick in 0..FAULT_TICKS + RECOVERY_TICKS {
            self.run_leader_actions()?;
            let is_done = |node: &Node| node.worker.weights.step == self.config.last;
            if self.is_finished
                && self.attached().all(|(_, node)| node.health != Health::Healthy || is_done(node))
            {
                return Ok(());
            }
            let rate = if tick < FAULT_TICKS { fault_rate } else { 0.0 };
            let at = self.rng.random_range(0..self.nodes.len());
            if self.rng.random_bool(rate) {
                self.inject_fault(at);
            } else {
                self.advance_node(at, rate)?;
            }
        }
        Err(format!("no progress after step {}", self.acknowledged))
    }

    fn count_event(&mut self, what: &'static str) {
        *self.event_counts.entry(what).or_default() += 1;
    }

    fn attached(&self) -> impl Iterator<Item = (MemberId, &Node)> {
        self.nodes.iter().filter(|node| node.is_attached).map(|node| (node.worker.id, node))
    }

    fn paces(&self) -> Vec<(MemberId, Pace)> {
        self.attached().map(|(id, _)| (id, PACE)).collect()
    }

    fn add_node(&mut self, state: Option<Stamp>, seconds_per_slot: f64) -> MemberId {
        let id = MemberId(self.nodes.len() as u32);
        let worker = Worker::new(id, Member::new(state, self.config.last), self.checkpoint, seconds_per_slot);
        let (inbox, outbox, stale, applied) = Default::default();
        self.nodes.push(Node {
            worker,
            health: Health::Healthy,
            is_attached: true,
            inbox,
            outbox,
            stale,
            applied,
        });
        id
    }

    fn start_from_checkpoint(&mut self, seconds_per_slot: &[f64]) {
        self.nodes.iter_mut().for_each(|node| (node.is_attached, node.health) = (false, Health::Dead));
        self.config.term.0 += 1;
        self.roll_back_to(self.checkpoint.step);
        for &seconds in seconds_per_slot {
            self.add_node(Some(Stamp::start(self.config.term, self.checkpoint.step)), seconds);
        }
        self.leader = Leader::start(self.config.clone(), self.checkpoint.step, self.paces());
    }

    fn roll_back_to(&mut self, step: Step) {
        self.acknowledged = step;
        self.results.retain(|&at, _| at <= step);
    }

    /// Workers that the previous leader had lost may return, and workers that it had may be missing.
    fn change_leader(&mut self) {
        self.config.term.0 += 1;
        self.is_finished = false;
        for node in &mut self.nodes {
            node.stale.append(&mut node.inbox);
            node.is_attached = node.health != Health::Dead
                && self.rng.random_bool(if node.is_attached { 0.85 } else { 0.2 });
            if node.is_attached {
                node.health = Health::Healthy;
            }
        }
        self.leader = Leader::adopt(self.config.clone(), self.paces());
    }

    fn inject_fault(&mut self, at: usize) {
        let node = &mut self.nodes[at];
        let is_healthy = node.health == Health::Healthy;
        let fault = match self.rng.random_range(0..12) {
            0 if is_healthy => {
                node.health = Health::Dead;
                "crash"
            }
            1 | 2 if is_healthy => {
                node.health = Health::Frozen;
                "freeze"
            }
            3 if is_healthy => {
                node.health = Health::Partitioned;
                "partition"
            }
            4 => {
                node.worker.has_drifted = true;
                "drift"
            }
            5 => {
                self.leader.release(node.worker.id);
                "drain"
            }
            6..=8 if !self.is_finished => {
                let joiner = self.add_node(None, 0.1);
                self.leader.join(joiner, PACE);
                "join"
            }
            _ => {
                self.change_leader();
                "leader change"
            }
        };
        self.count_event(fault);
    }

    fn advance_node(&mut self, at: usize, fault_rate: f64) -> Result<(), String> {
        let [duplicates, fails] = [5.0, 0.5].map(|times| self.rng.random_bool(times * fault_rate));
        let node = &mut self.nodes[at];
        let id = node.worker.id;
        match (node.health, self.rng.random_range(0..16)) {
            (Health::Frozen, 0) => node.health = Health::Healthy,
            (Health::Frozen | Health::Partitioned | Health::Dead, 1) if node.is_attached => {
                node.is_attached = false;
                self.leader.remove(id);
            }
            (Health::Healthy | Health::Partitioned, 2) => {
                if let Some(mut message) = node.stale.pop_front() {
                    if let (Some(Mutation::ObeyOldLeaders), ToMember::Plan(plan)) =
                        (self.mutation, &mut message)
                    {
                        plan.stamp = Stamp { term: self.config.term, epoch: Epoch(999), ..plan.stamp };
                    }
                    node.outbox.extend(node.worker.member.handle(message));
                }
            }
            (Health::Healthy, 3..=5) => {
                let message = take(&mut node.inbox, duplicates);
                node.outbox.extend(message.and_then(|message| node.worker.member.handle(message)));
            }
            (Health::Healthy | Health::Frozen | Health::Dead, 6..=8) => {
                take(&mut node.outbox, duplicates)
                    .into_iter()
                    .for_each(|message| self.tell_leader(id, message));
            }
            (Health::Healthy | Health::Partitioned, 9..) => {
                let work = (!node.worker.is_in_pass()).then(|| node.worker.member.work());
                node.outbox.extend(node.worker.work(&mut self.links, self.config.batch, fails)?);
                // A lone member's steps are provisional, so they are checked when others share them.
                if let Some(Work::Apply { stamp, members }) = work {
                    node.applied = (members.len() > 1).then_some((stamp, node.worker.weights));
                    if node.worker.member.confirmed_state().is_none() {
                        self.count_event("applied early");
                    }
                }
            }
            _ => {}
        }
        self.check_result(at)
    }

    fn check_result(&mut self, at: usize) -> Result<(), String> {
        let node = &mut self.nodes[at];
        if let Some((_, weights)) =
            node.applied.take_if(|(stamp, _)| node.worker.member.confirmed_state() == Some(*stamp))
            && node.is_attached
        {
            if *self.results.entry(weights.step).or_insert(weights) != weights {
                return Err(format!("step {} has two results", weights.step));
            }
            if weights.step.0.is_multiple_of(4) && weights.step <= self.acknowledged {
                self.checkpoint = weights;
            }
        }
        Ok(())
    }

    fn tell_leader(&mut self, from: MemberId, mut message: ToLeader) {
        match (self.mutation, &mut message) {
            (Some(Mutation::CommitBeforeAllHold), ToLeader::StepReady(ready)) => {
                let planned = |node: &Node| match node.inbox.back()? {
                    ToMember::Plan(plan) => Some((node.worker.id, plan.slots.clone())),
                    _ => None,
                };
                let pending = |node: &Node| match node.worker.member.work() {
                    Work::Reduce { .. } => Some((node.worker.id, node.worker.slots())),
                    _ => planned(node),
                };
                for (other, slots) in self.nodes.iter().filter_map(pending).collect::<Vec<_>>() {
                    self.leader.handle(other, ToLeader::StepReady(StepReady { slots, ..ready.clone() }));
                }
            }
            (
                Some(Mutation::HideHeldTotals),
                ToLeader::MemberStatus(MemberStatus { pending: Some(pending), .. }),
            ) => {
                pending.holds_total = false;
            }
            (Some(Mutation::HideUnconfirmed), ToLeader::MemberStatus(status)) => status.unconfirmed = None,
            (Some(Mutation::EnterBeforeCatchingUp), ToLeader::Following { state, .. }) => {
                state.step = self.acknowledged;
            }
            _ => {}
        }
        self.leader.handle(from, message);
    }

    fn run_leader_actions(&mut self) -> Result<(), String> {
        while let Some(action) = self.leader.poll() {
            match action {
                Action::Send(to, mut message) => {
                    if let (Some(Mutation::ForgetLostSlots), ToMember::Plan(plan)) =
                        (self.mutation, &mut message)
                        && plan.stamp.epoch > Epoch(1)
                    {
                        plan.slots.truncate(1);
                    }
                    match (self.mutation, message) {
                        (Some(Mutation::GrantWithoutAsking), ToMember::Yield { stamp, slots, .. }) => {
                            self.leader.handle(to, ToLeader::Yielded { stamp, slots, has_more: false });
                        }
                        (Some(Mutation::LoseGrants), ToMember::Grant(..)) => {}
                        (_, message) => {
                            match &message {
                                ToMember::Grant(..) => self.count_event("grant"),
                                ToMember::Plan(plan) => {
                                    drop(self.planned.insert(plan.stamp.step, plan.shares.clone()))
                                }
                                _ => {}
                            }
                            self.nodes[to.0 as usize].inbox.push_back(message);
                        }
                    }
                }
                Action::Committed(committed) => {
                    if committed.step != self.acknowledged.next() {
                        return Err(format!("step {} follows step {}", committed.step, self.acknowledged));
                    }
                    // Every slot's loss is 1.
                    if (committed.loss - 1.0).abs() > 1e-9 {
                        return Err(format!("step {} has the loss {}", committed.step, committed.loss));
                    }
                    self.acknowledged = committed.step;
                    // A step that is committed from the members' statuses is not timed. Like an adopted one, it is
                    // redone if a later leader finds a member of it that lacks the total.
                    if committed.busy_seconds > 0.0 {
                        self.nodes.iter_mut().for_each(|node| node.worker.note_commit(&committed));
                    }
                }
                Action::Adopted { applied, .. } => self.adopt(applied),
                Action::Entered(..) => self.count_event("entry"),
                Action::Healing { .. } => self.count_event("healing"),
                Action::Released(id) | Action::Expelled(id, _) => {
                    let node = &mut self.nodes[id.0 as usize];
                    (node.is_attached, node.health) = (false, Health::Dead);
                }
                Action::Ended(Ending::Finished) => self.is_finished = true,
                Action::Ended(Ending::Stopped | Ending::Deserted) => {
                    self.count_event("restart");
                    self.start_from_checkpoint(&[0.1, 0.2, 0.1]);
                }
                Action::Ended(Ending::WrongSlots(_)) => return Err("a member summed other slots".into()),
            }
        }
        Ok(())
    }

    fn adopt(&mut self, applied: Step) {
        let has_survivor =
            self.attached().any(|(_, node)| node.worker.took_part_in == Some(self.acknowledged));
        if applied < self.acknowledged && has_survivor {
            self.redone
                .push(format!("step {} is redone although one of its members lives", self.acknowledged));
        }
        self.count_event(if applied > self.acknowledged { "steps adopted" } else { "adoption" });
        if applied < self.checkpoint.step {
            self.start_from_checkpoint(&[0.1, 0.1]);
        } else if !has_survivor {
            // The job may now follow another history, so members that return later cannot vouch for a step.
            self.results.clear();
            self.nodes.iter_mut().for_each(|node| node.worker.took_part_in = None);
        }
        self.acknowledged = applied.max(self.checkpoint.step);
    }
}

fn take<T: Clone>(queue: &mut VecDeque<T>, leave_a_copy: bool) -> Option<T> {
    if leave_a_copy { queue.front().cloned() } else { queue.pop_front() }
}
