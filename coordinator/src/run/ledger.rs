//! The figures of a run, as its job's status shows them.

use std::collections::VecDeque;

use coord_proto::v1::{Job, Worker};
use coord_step::{Committed, MemberId};

use crate::scheduler::Seat;

/// The running means follow about this many steps.
const MEMORY_STEPS: u32 = 20;

pub struct Ledger {
    /// Each member's position among the job's workers.
    rows: Vec<usize>,
    /// The steps since the last checkpoint, whose report may arrive many steps late.
    recent: VecDeque<Committed>,
    steps_seen: u32,
}

impl Ledger {
    /// A device that worked in an earlier run keeps its row.
    pub fn new(job: &mut Job, seats: &[Seat]) -> Self {
        let row = |seat: &Seat| {
            let (name, device_index) = (seat.offer.key.agent.clone(), seat.offer.key.index as u32);
            let device = seat.offer.device.id.clone();
            let is_same =
                |old: &Worker| (&old.name, &old.device, old.device_index) == (&name, &device, device_index);
            let row = job.workers.iter().position(is_same).unwrap_or(job.workers.len());
            if row == job.workers.len() {
                job.workers.push(Worker { name, device, device_index, ..Default::default() });
            }
            job.workers[row].predicted_bytes = seat.fit.bytes;
            row
        };
        Self { rows: seats.iter().map(row).collect(), recent: VecDeque::new(), steps_seen: 0 }
    }

    pub fn worker<'a>(&self, job: &'a mut Job, member: MemberId) -> &'a mut Worker {
        &mut job.workers[self.rows[member.0 as usize]]
    }

    pub fn commit(&mut self, job: &mut Job, step: Committed, seconds: f64) {
        self.steps_seen += 1;
        let weight = 1.0 / f64::from(self.steps_seen.min(MEMORY_STEPS));
        let blend = |mean: f64, value: f64| mean + weight * (value - mean);
        job.step = step.step.0;
        job.loss = Some(blend(job.loss.unwrap_or(0.0), step.loss));
        job.seconds_per_step = blend(job.seconds_per_step, seconds);
        job.workers.iter_mut().for_each(|worker| worker.share = 0);
        for &(member, share) in &step.shares {
            let worker = self.worker(job, member);
            worker.share = share;
            worker.samples += u64::from(share);
        }
        self.recent.push_back(step);
    }

    /// Each worker's samples as they stood after `step`.
    pub fn samples_at(&mut self, job: &Job, step: u32) -> Vec<u64> {
        self.recent.retain(|committed| committed.step.0 > step);
        let mut samples: Vec<_> = job.workers.iter().map(|worker| worker.samples).collect();
        for &(member, share) in self.recent.iter().flat_map(|committed| &committed.shares) {
            samples[self.rows[member.0 as usize]] -= u64::from(share);
        }
        samples
    }
}
