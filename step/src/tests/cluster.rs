//! Drives the real state machines in a random order. A gradient is the name of its slot, so that
//! a total shows exactly what went into it.

use std::collections::{BTreeMap, VecDeque};

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::*;

type Gradients = Vec<(Step, Slot)>;

struct Worker {
    member: Member,
    seconds_per_slot: f64,
    inbox: VecDeque<ToMember>,
    outbox: VecDeque<ToLeader>,
    sum: Gradients,
    total: Gradients,
    applied: Step,
    crashed: bool,
}

pub struct Cluster {
    config: LeaderConfig,
    leader: Leader,
    workers: Vec<Worker>,
    given: BTreeMap<(Stamp, MemberId), Gradients>,
    pub committed: Vec<Committed>,
}

impl Cluster {
    pub fn new(seconds_per_slot: &[f64], batch: u32, last: Step) -> Self {
        let config = LeaderConfig { term: Term(1), batch, applied: Step(0), last, sharing: Sharing::Fastest };
        let ids = (0..seconds_per_slot.len() as u32).map(MemberId);
        let worker = |&seconds_per_slot| Worker {
            member: Member::new(Step(0), last),
            seconds_per_slot,
            inbox: VecDeque::new(),
            outbox: VecDeque::new(),
            sum: Vec::new(),
            total: Vec::new(),
            applied: Step(0),
            crashed: false,
        };
        Self {
            config,
            leader: Leader::new(config, ids.map(|id| (id, Pace::per_slot(1.0)))),
            workers: seconds_per_slot.iter().map(worker).collect(),
            given: BTreeMap::new(),
            committed: Vec::new(),
        }
    }

    pub fn alive(&self) -> usize {
        self.workers.iter().filter(|worker| !worker.crashed).count()
    }

    pub fn run(&mut self, rng: &mut ChaCha8Rng, fault_rate: f64) {
        for _ in 0..100_000 {
            self.obey_leader();
            let last = self.config.last;
            if self.committed.len() as u32 == last.0
                && self.workers.iter().all(|w| w.crashed || w.applied == last)
            {
                return;
            }
            let id = MemberId(rng.random_range(0..self.workers.len() as u32));
            self.act(id, rng, fault_rate);
        }
        panic!("the cluster stopped making progress");
    }

    fn obey_leader(&mut self) {
        while let Some(action) = self.leader.poll() {
            match action {
                Action::Send(to, message) => self.workers[to.0 as usize].inbox.push_back(message),
                Action::Committed(committed) => {
                    assert_eq!(committed.step.0 as usize, self.committed.len() + 1);
                    self.committed.push(committed);
                }
                Action::Finished => {}
                Action::Failed(error) => panic!("{error}"),
            }
        }
    }

    fn act(&mut self, id: MemberId, rng: &mut ChaCha8Rng, fault_rate: f64) {
        let may_crash = self.alive() > 1;
        let worker = &mut self.workers[id.0 as usize];
        let duplicate = rng.random_bool(fault_rate * 10.0);
        match rng.random_range(0..3) {
            0 if worker.crashed => self.leader.remove(id),
            1 => {
                if let Some(message) = take(&mut worker.outbox, duplicate) {
                    self.leader.handle(id, message);
                }
            }
            _ if worker.crashed => {}
            _ if may_crash && rng.random_bool(fault_rate) => worker.crashed = true,
            0 => {
                if let Some(message) = take(&mut worker.inbox, duplicate) {
                    worker.member.handle(message);
                }
            }
            _ => self.work(id, rng.random_bool(fault_rate)),
        }
    }

    fn work(&mut self, id: MemberId, spoil: bool) {
        let worker = &mut self.workers[id.0 as usize];
        match worker.member.work() {
            Work::Compute { step, slots } if !spoil => {
                worker.sum.push((step, slots[0]));
                worker.member.computed(&slots[..1], 1.0, worker.seconds_per_slot);
            }
            Work::Compute { .. } | Work::Clear => {
                worker.sum.clear();
                worker.member.cleared();
            }
            Work::Reduce { stamp, members } => {
                self.given.insert((stamp, id), worker.sum.clone());
                let parts: Option<Vec<_>> = members.iter().map(|&m| self.given.get(&(stamp, m))).collect();
                if let Some(parts) = parts {
                    worker.total = parts.into_iter().flatten().copied().collect();
                    worker.outbox.extend(worker.member.reduced());
                }
            }
            Work::Apply { step, .. } => {
                worker.total.sort_unstable();
                let every_slot: Gradients = (0..self.config.batch).map(|slot| (step, Slot(slot))).collect();
                assert_eq!(worker.total, every_slot);
                assert_eq!(step, worker.applied.next());
                worker.applied = step;
                worker.sum.clear();
                worker.member.applied();
            }
            Work::Wait => {}
        }
    }
}

fn take<T: Clone>(queue: &mut VecDeque<T>, leave_a_copy: bool) -> Option<T> {
    if leave_a_copy { queue.front().cloned() } else { queue.pop_front() }
}
