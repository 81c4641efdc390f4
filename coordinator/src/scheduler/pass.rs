//! One look at the whole queue: who starts, who waits and why, who must make room, and who grows.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use coord_blobs::Digest;
use coord_job::settings::Workers;

use super::fit::suits;
use super::place::{self, place};
use super::reinforce::reinforce;
use super::{Demand, DeviceKey, Offer, Placement, Seat, Team, Tenancy, advice, fairness};

/// A job's log explains this many of the devices that it leaves idle; `coord plan` explains all.
const EXPLAINED_DEVICES: usize = 4;
/// Placing is the slow part, so a pass leaves further jobs to the next.
const PLACINGS: usize = 16;
/// A job chooses among this many of the fastest devices beyond those it must have, and as many of the cheapest.
const SHORTLIST: usize = 24;

#[derive(Clone, Debug)]
pub enum Decision {
    Start(Placement),
    /// It can run on this fleet, when devices come free.
    Wait(Arc<str>),
    /// It can run when the jobs on these devices have left them.
    Preempt(Vec<DeviceKey>),
    /// It cannot, until the fleet or the job changes.
    Stuck(Arc<str>),
}

pub struct Schedule {
    /// One for each waiting job.
    pub decisions: Vec<Decision>,
    /// For each running job, the devices that should join it.
    pub reinforcements: Vec<Vec<Seat>>,
    /// Whether another pass would decide more.
    pub is_partial: bool,
}

/// `queue` and `running` are in the order of submission.
pub fn schedule(queue: &[&Demand], running: &[(&Demand, &Team)], offers: &[Offer]) -> Schedule {
    let mut all: Vec<_> = offers.iter().collect();
    let mut hopeless = HashMap::new();
    let mut verdict = |demand: &&Demand| {
        let explain = |obstacle| Decision::Stuck(advice::explain(demand, &all, &obstacle).into());
        let judge = || place::check(demand, &all, |offers| shortlist(demand, offers)).err().map(explain);
        hopeless.entry(demand.class).or_insert_with(judge).clone()
    };
    let mut decisions: Vec<_> = queue.iter().map(&mut verdict).collect();
    let mut hopeful: Vec<_> = (0..queue.len()).filter(|&job| decisions[job].is_none()).collect();
    hopeful.sort_by_key(|&job| Reverse(queue[job].cluster.priority));
    let turns = fairness::turns(hopeful.iter().map(|&job| queue[job]), fairness::holdings(offers));
    let mut hopeful: Vec<_> = hopeful.into_iter().zip(turns).collect();
    hopeful.sort_by_key(|&(job, turn)| (Reverse(queue[job].cluster.priority), turn));

    all.sort_by(|a, b| b.rough_speed().total_cmp(&a.rough_speed()));
    let (free, busy) = all.into_iter().partition(|offer| offer.tenancy == Tenancy::Free);
    let mut pass = Pass { free, busy, placings: 0, waiting: HashMap::new() };
    for rank in hopeful.chunk_by(|&(a, _), &(b, _)| queue[a].cluster.priority == queue[b].cluster.priority) {
        pass.waiting.clear();
        for (position, &(job, turn)) in rank.iter().enumerate() {
            decisions[job] = Some(pass.decide(queue[job], rank.len() - position, turn));
        }
    }
    let mut by_priority: Vec<_> = running.iter().enumerate().collect();
    by_priority.sort_by_key(|(_, (demand, _))| Reverse(demand.cluster.priority));
    let mut reinforcements = vec![Vec::new(); running.len()];
    for (job, (demand, team)) in by_priority {
        reinforcements[job] = pass.grow(demand, team);
    }
    Schedule {
        decisions: decisions.into_iter().flatten().collect(),
        reinforcements,
        is_partial: pass.is_spent(),
    }
}

/// Of a large fleet, the devices that are worth comparing for a job.
fn shortlist<'a>(demand: &Demand, offers: &[&'a Offer]) -> Vec<&'a Offer> {
    let mut able: Vec<_> = offers.iter().copied().filter(|offer| suits(demand, offer).is_ok()).collect();
    able.sort_by(|a, b| b.rough_speed().total_cmp(&a.rough_speed()));
    let mut others = able.split_off(able.len().min(SHORTLIST + demand.workers_asked()));
    if demand.cluster.max_cost.is_some() {
        let dearness = |offer: &Offer| offer.device.price_per_hour / offer.rough_speed();
        others.sort_by(|a, b| dearness(a).total_cmp(&dearness(b)));
        able.extend(others.into_iter().take(SHORTLIST));
    }
    able
}

struct Pass<'a> {
    /// Both have the fastest first, and lose the devices that jobs are given or promised.
    free: Vec<&'a Offer>,
    busy: Vec<&'a Offer>,
    placings: usize,
    /// The classes of job, at the priority in turn, for which nothing is left.
    waiting: HashMap<Digest, Decision>,
}

impl Pass<'_> {
    fn is_spent(&self) -> bool {
        self.placings >= PLACINGS
    }

    fn take<'s>(&mut self, seats: impl IntoIterator<Item = &'s Seat>) {
        let taken: HashSet<_> = seats.into_iter().map(|seat| &seat.offer.key).collect();
        self.free.retain(|offer| !taken.contains(&offer.key));
        self.busy.retain(|offer| !taken.contains(&offer.key));
        self.placings += 1;
    }

    /// `rivals` counts this job and those of its priority that come after it.
    fn decide(&mut self, demand: &Demand, rivals: usize, turn: usize) -> Decision {
        if let Some(decision) = self.waiting.get(&demand.class) {
            return decision.clone();
        }
        if !self.is_spent()
            && let Some(decision) = self
                .start(demand, rivals)
                .or_else(|| self.preempt(demand))
                .or_else(|| self.reclaim(demand, turn))
        {
            return decision;
        }
        let reason = match demand.least_workers() {
            1 => "waiting for a device to come free".into(),
            count => {
                // Keep what it could use, or smaller jobs would overtake it for ever.
                self.free.retain(|offer| suits(demand, offer).is_err());
                format!("waiting until {count} devices are free at once")
            }
        };
        self.waiting.entry(demand.class).or_insert(Decision::Wait(reason.into())).clone()
    }

    fn start(&mut self, demand: &Demand, rivals: usize) -> Option<Decision> {
        // Two jobs on two devices waste nothing on exchange, so jobs of one rank split what is free.
        let mut placement =
            place(demand, &shortlist(demand, &self.free), self.free.len().div_ceil(rivals)).ok()?;
        self.take(&placement.seats);
        if rivals == 1 {
            let explain = |offer: &&Offer| (offer.name(), advice::why_left_out(demand, &placement, offer));
            placement.left_out = self.free.iter().take(EXPLAINED_DEVICES).map(explain).collect();
        }
        Some(Decision::Start(placement))
    }

    /// Takes as few devices as the job can start with, from the lowest priority that has enough.
    fn preempt(&mut self, demand: &Demand) -> Option<Decision> {
        let own = Tenancy::Held(demand.cluster.priority);
        let lower: BTreeSet<_> =
            self.busy.iter().map(|offer| offer.tenancy).filter(|&held| held < own).collect();
        let placement = lower.into_iter().find_map(|highest| {
            let within = self.free.iter().chain(self.busy.iter().filter(|offer| offer.tenancy <= highest));
            place(demand, &shortlist(demand, &within.copied().collect::<Vec<_>>()), 1).ok()
        })?;
        let held = placement.seats.iter().filter(|seat| seat.offer.tenancy > Tenancy::Vacating);
        let held: Vec<_> = held.map(|seat| seat.offer.key.clone()).collect();
        self.take(&placement.seats);
        // Waiting for a device that is being vacated changes nothing, so no further pass is due.
        self.placings -= usize::from(held.is_empty());
        Some(Decision::Preempt(held))
    }

    fn reclaim(&mut self, demand: &Demand, turn: usize) -> Option<Decision> {
        let taken = fairness::overdrawn(demand, turn, &self.busy)?;
        self.busy.retain(|offer| offer.key != taken.key);
        Some(Decision::Preempt(vec![taken.key.clone()]))
    }

    fn grow(&mut self, demand: &Demand, team: &Team) -> Vec<Seat> {
        let most = match demand.cluster.workers {
            Workers::Auto => demand.most_workers() as u32,
            Workers::Exactly(count) => count.get(),
        };
        let room = (most as usize).saturating_sub(team.len());
        if room == 0 || self.is_spent() {
            return Vec::new();
        }
        let seats = reinforce(demand, team, &self.free, room);
        if !seats.is_empty() {
            self.take(&seats);
        }
        seats
    }
}
