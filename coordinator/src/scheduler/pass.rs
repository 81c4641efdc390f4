//! One scheduling pass over the queue: which jobs start, wait, preempt others or scale up.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use coord_blobs::Digest;
use coord_job::settings::Workers;

use super::fit::check_fit;
use super::place::{self, place};
use super::scale_up::scale_up;
use super::{
    Assignment, Demand, DeviceKey, Occupancy, Offer, Placement, Team, Unschedulable, advice, fairness,
};

/// A job's log explains this many of the devices that it leaves idle; `coord plan` explains all.
const EXPLAINED_DEVICES: usize = 4;
/// Placement is the slow part, so a pass leaves further jobs to the next pass.
const MAX_PLACEMENTS: usize = 16;
/// A job chooses among this many of the fastest devices beyond those it must have, and as many of the cheapest.
const SHORTLIST: usize = 24;

#[derive(Clone, Debug)]
pub enum Decision {
    Start(Placement),
    /// The job can run on this fleet when devices come free.
    Wait(Arc<str>),
    /// The job can run once the jobs on these devices have been evicted.
    Preempt(Vec<DeviceKey>),
    /// The job cannot run until the fleet or the job changes.
    Unschedulable(Arc<Unschedulable>),
}

pub struct Schedule {
    /// One for each waiting job.
    pub decisions: Vec<Decision>,
    /// For each running job, the devices that should join it.
    pub additions: Vec<Vec<Assignment>>,
    /// Whether another pass would decide more.
    pub is_partial: bool,
}

/// `queue` and `running` are in the order of submission.
pub fn schedule(queue: &[&Demand], running: &[(&Demand, &Team)], devices: &[Offer]) -> Schedule {
    let mut all: Vec<_> = devices.iter().collect();
    let mut unschedulable = HashMap::new();
    let mut verdict = |demand: &&Demand| {
        let explain = |error| Decision::Unschedulable(advice::explain(demand, &all, &error).into());
        let judge = || place::check(demand, &all, |devices| shortlist(demand, devices)).err().map(explain);
        unschedulable.entry(demand.class).or_insert_with(judge).clone()
    };
    let mut decisions: Vec<_> = queue.iter().map(&mut verdict).collect();
    let mut schedulable: Vec<_> = (0..queue.len()).filter(|&job| decisions[job].is_none()).collect();
    schedulable.sort_by_key(|&job| Reverse(queue[job].cluster.priority));
    let turns =
        fairness::turns(schedulable.iter().map(|&job| queue[job]), fairness::devices_by_owner(devices));
    let mut schedulable: Vec<_> = schedulable.into_iter().zip(turns).collect();
    schedulable.sort_by_key(|&(job, turn)| (Reverse(queue[job].cluster.priority), turn));

    all.sort_by(|a, b| b.rough_speed().total_cmp(&a.rough_speed()));
    let (free, busy) = all.into_iter().partition(|info| info.occupancy == Occupancy::Free);
    let mut pass = Pass { free, busy, placements: 0, waiting: HashMap::new() };
    for rank in
        schedulable.chunk_by(|&(a, _), &(b, _)| queue[a].cluster.priority == queue[b].cluster.priority)
    {
        pass.waiting.clear();
        for (position, &(job, turn)) in rank.iter().enumerate() {
            decisions[job] = Some(pass.decide(queue[job], rank.len() - position, turn));
        }
    }
    let mut by_priority: Vec<_> = running.iter().enumerate().collect();
    by_priority.sort_by_key(|(_, (demand, _))| Reverse(demand.cluster.priority));
    let mut additions = vec![Vec::new(); running.len()];
    for (job, (demand, team)) in by_priority {
        additions[job] = pass.grow(demand, team);
    }
    Schedule {
        decisions: decisions.into_iter().flatten().collect(),
        additions,
        is_partial: pass.is_over_budget(),
    }
}

/// Narrows a large fleet to the devices that are worth comparing for a job.
fn shortlist<'a>(demand: &Demand, devices: &[&'a Offer]) -> Vec<&'a Offer> {
    let mut eligible: Vec<_> =
        devices.iter().copied().filter(|info| check_fit(demand, info).is_ok()).collect();
    eligible.sort_by(|a, b| b.rough_speed().total_cmp(&a.rough_speed()));
    let mut others = eligible.split_off(eligible.len().min(SHORTLIST + demand.requested_workers()));
    if demand.cluster.max_cost.is_some() {
        let price_per_flop = |info: &Offer| info.device.price_per_hour / info.rough_speed();
        others.sort_by(|a, b| price_per_flop(a).total_cmp(&price_per_flop(b)));
        eligible.extend(others.into_iter().take(SHORTLIST));
    }
    eligible
}

struct Pass<'a> {
    /// `free` and `busy` are sorted fastest first, and lose the devices that jobs are given or promised.
    free: Vec<&'a Offer>,
    busy: Vec<&'a Offer>,
    placements: usize,
    /// The classes of job, at the current priority, for which no device is left.
    waiting: HashMap<Digest, Decision>,
}

impl Pass<'_> {
    fn is_over_budget(&self) -> bool {
        self.placements >= MAX_PLACEMENTS
    }

    fn take<'s>(&mut self, assignments: impl IntoIterator<Item = &'s Assignment>) {
        let taken: HashSet<_> = assignments.into_iter().map(|assignment| &assignment.device.key).collect();
        self.free.retain(|info| !taken.contains(&info.key));
        self.busy.retain(|info| !taken.contains(&info.key));
        self.placements += 1;
    }

    /// `competitors` counts this job and those of its priority that come after it.
    fn decide(&mut self, demand: &Demand, competitors: usize, turn: usize) -> Decision {
        if let Some(decision) = self.waiting.get(&demand.class) {
            return decision.clone();
        }
        if !self.is_over_budget()
            && let Some(decision) = self
                .start(demand, competitors)
                .or_else(|| self.preempt(demand))
                .or_else(|| self.rebalance(demand, turn))
        {
            return decision;
        }
        let reason = match demand.min_workers() {
            1 => "waiting for a device to come free".into(),
            count => {
                // Reserve the devices that the job could use, or smaller jobs would starve it.
                self.free.retain(|info| check_fit(demand, info).is_err());
                format!("waiting until {count} devices are free at once")
            }
        };
        self.waiting.entry(demand.class).or_insert(Decision::Wait(reason.into())).clone()
    }

    fn start(&mut self, demand: &Demand, competitors: usize) -> Option<Decision> {
        // Two jobs on two devices spend no time on exchange, so jobs of one priority split the free devices.
        let mut placement =
            place(demand, &shortlist(demand, &self.free), self.free.len().div_ceil(competitors)).ok()?;
        self.take(&placement.assignments);
        if competitors == 1 {
            let explain = |info: &&Offer| (info.name(), advice::why_left_out(demand, &placement, info));
            placement.left_out = self.free.iter().take(EXPLAINED_DEVICES).map(explain).collect();
        }
        Some(Decision::Start(placement))
    }

    /// Takes as few devices as the job can start with, from the lowest priority that has enough.
    fn preempt(&mut self, demand: &Demand) -> Option<Decision> {
        let own = Occupancy::Held(demand.cluster.priority);
        let lower: BTreeSet<_> =
            self.busy.iter().map(|info| info.occupancy).filter(|&held| held < own).collect();
        let placement = lower.into_iter().find_map(|highest| {
            let within = self.free.iter().chain(self.busy.iter().filter(|info| info.occupancy <= highest));
            place(demand, &shortlist(demand, &within.copied().collect::<Vec<_>>()), 1).ok()
        })?;
        let held = placement
            .assignments
            .iter()
            .filter(|assignment| assignment.device.occupancy > Occupancy::Vacating);
        let held: Vec<_> = held.map(|assignment| assignment.device.key.clone()).collect();
        self.take(&placement.assignments);
        // Waiting for a device that is being vacated changes nothing, so no further pass is due.
        self.placements -= usize::from(held.is_empty());
        Some(Decision::Preempt(held))
    }

    fn rebalance(&mut self, demand: &Demand, turn: usize) -> Option<Decision> {
        let taken = fairness::over_fair_share(demand, turn, &self.busy)?;
        self.busy.retain(|info| info.key != taken.key);
        Some(Decision::Preempt(vec![taken.key.clone()]))
    }

    fn grow(&mut self, demand: &Demand, team: &Team) -> Vec<Assignment> {
        let most = match demand.cluster.workers {
            Workers::Auto => demand.max_workers() as u32,
            Workers::Exactly(count) => count.get(),
        };
        let room = (most as usize).saturating_sub(team.len());
        if room == 0 || self.is_over_budget() {
            return Vec::new();
        }
        let assignments = scale_up(demand, team, &self.free, room);
        if !assignments.is_empty() {
            self.take(&assignments);
        }
        assignments
    }
}
