//! A run's statistics in the job's status: loss, step time, and each worker's share and samples.

use std::collections::VecDeque;

use coord_job::Cadence;
use coord_proto::v1::Worker;
use coord_step::{Committed, MemberId, Pace, Step};

use crate::scheduler::Assignment;
use crate::store::JobRecord;

/// The running means average over about this many steps.
const MEAN_WINDOW_STEPS: u32 = 20;
/// A checkpoint's report may arrive this many steps late, and still get its workers' samples right.
const RECENT_STEPS: usize = 4096;

#[derive(Default)]
pub struct RunStats {
    /// The latest committed steps, oldest first.
    recent: VecDeque<Committed>,
    steps_timed: u32,
}

/// Gives a device the next member id. A device that worked on the job before keeps its row in the status.
pub fn add_member(record: &mut JobRecord, assignment: &Assignment) -> MemberId {
    let workers = &mut record.job.workers;
    let (name, device_index) = (assignment.device.key.agent.clone(), assignment.device.key.index as u32);
    let device = assignment.device.device.id.clone();
    let is_same = |old: &Worker| (&old.name, &old.device, old.device_index) == (&name, &device, device_index);
    let row = workers.iter().position(is_same).unwrap_or(workers.len());
    if row == workers.len() {
        workers.push(Worker { name, device, device_index, ..Default::default() });
    }
    workers[row].predicted_bytes = assignment.fit.bytes;
    record.run.rows.push(row as u32);
    MemberId(record.run.rows.len() as u32 - 1)
}

pub fn worker(record: &mut JobRecord, member: MemberId) -> Option<&mut Worker> {
    record.job.workers.get_mut(*record.run.rows.get(member.0 as usize)? as usize)
}

/// The steps of a round. Under `local` each has the round's mean loss, and one member's whole batch.
pub fn steps_of(round: &Committed, cadence: &Cadence, batch: u32) -> Vec<Committed> {
    if !cadence.is_local() {
        return vec![round.clone()];
    }
    let owners = round.shares.iter().flat_map(|&(member, slots)| std::iter::repeat_n(member, slots as usize));
    let step = |(slot, member)| {
        let step = Step(cadence.step_at(round.step.0, slot)?);
        Some(Committed { step, loss: round.loss, shares: vec![(member, batch)], ..Default::default() })
    };
    (0..cadence.slots()).zip(owners).filter_map(step).collect()
}

/// Records each member's share of a round, and its compute time for each step.
pub fn record_shares(
    record: &mut JobRecord,
    round: &Committed,
    paces: &[(MemberId, Pace)],
    cadence: &Cadence,
) {
    let steps = if cadence.is_local() { cadence.slots() } else { 1 };
    for &(member, share) in &round.shares {
        if let Some((worker, (_, pace))) =
            worker(record, member).zip(paces.iter().find(|(own, _)| *own == member))
        {
            (worker.share, worker.compute_seconds) = (share, pace.seconds(share) / f64::from(steps));
        }
    }
}

impl RunStats {
    /// `seconds` is unknown for a step that no coordinator saw.
    pub fn commit(&mut self, record: &mut JobRecord, step: Committed, seconds: Option<f64>) {
        let blend = |mean: f64, value: f64, count: u32| {
            mean + (value - mean) / f64::from(count.clamp(1, MEAN_WINDOW_STEPS))
        };
        let job = &mut record.job;
        if step.loss.is_finite() {
            job.loss = Some(blend(job.loss.unwrap_or(step.loss), step.loss, step.step.0));
        }
        if let Some(seconds) = seconds {
            self.steps_timed = self.steps_timed.saturating_add(1);
            job.seconds_per_step = blend(job.seconds_per_step, seconds, self.steps_timed);
        }
        job.workers.iter_mut().for_each(|worker| worker.share = 0);
        for &(member, share) in &step.shares {
            if let Some(worker) = worker(record, member) {
                (worker.share, worker.samples) = (share, worker.samples + u64::from(share));
            }
        }
        if self.recent.len() == RECENT_STEPS {
            self.recent.pop_front();
        }
        self.recent.push_back(step);
    }

    /// Rolls back the samples of the steps after `step`.
    pub fn undo(&mut self, record: &mut JobRecord, step: u32) {
        let samples = self.samples_at(record, step);
        record.job.workers.iter_mut().zip(samples).for_each(|(worker, samples)| worker.samples = samples);
        self.recent.retain(|committed| committed.step.0 <= step);
    }

    /// Each worker's samples as they stood after `step`.
    pub fn samples_at(&self, record: &JobRecord, step: u32) -> Vec<u64> {
        let mut samples: Vec<_> = record.job.workers.iter().map(|worker| worker.samples).collect();
        let later = self.recent.iter().rev().take_while(|committed| committed.step.0 > step);
        for &(member, share) in later.flat_map(|committed| &committed.shares) {
            if let Some(count) =
                record.run.rows.get(member.0 as usize).and_then(|&row| samples.get_mut(row as usize))
            {
                *count = count.saturating_sub(share.into());
            }
        }
        samples
    }
}
