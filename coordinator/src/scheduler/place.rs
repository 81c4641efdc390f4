//! Chooses the devices for one job.

use bytesize::ByteSize;
use coord_job::settings::Workers;

use super::fit::{Fit, check_fit, fit};
use super::forecast::{Estimate, forecast};
use super::host_memory::{Shortage, shortage};
use super::{Demand, Offer};

/// Every subset of this many of the fastest devices is tried. Any others are added one by one.
const EXHAUSTIVE_DEVICES: usize = 12;
/// The smaller limit for a large fleet, where a pass may have many jobs to place.
const EXHAUSTIVE_DEVICES_IN_LARGE_FLEET: usize = 8;

#[derive(Clone, Debug)]
pub struct Assignment {
    pub device: Offer,
    pub fit: Fit,
    pub share: u32,
}

impl Assignment {
    pub(super) fn new(info: &Offer, fit: Fit) -> Self {
        Self { device: info.clone(), fit, share: 0 }
    }

    pub fn describe(&self) -> String {
        let Self { device: info, fit, .. } = self;
        let [needed, usable] = [fit.bytes, info.device.usable_bytes].map(ByteSize);
        format!(
            "{}: {}, {}; {needed} of {usable}",
            info.name(),
            fit.precision.name(),
            fit.memory_plans[0].describe()
        )
    }
}

#[derive(Clone, Debug)]
pub struct Placement {
    pub assignments: Vec<Assignment>,
    pub estimate: Estimate,
    /// Devices that stay idle, each with the reason.
    pub left_out: Vec<(String, String)>,
}

#[derive(Debug)]
pub enum PlacementError {
    TooFewDevices { eligible: usize, wanted: usize },
    TooExpensive { least: f64 },
    HostMemory(Shortage),
}

pub(super) fn estimate(demand: &Demand, team: &[&Assignment]) -> Estimate {
    forecast(
        demand,
        &team.iter().map(|assignment| (&assignment.device, assignment.fit.pace)).collect::<Vec<_>>(),
    )
}

/// Checks that the job could be placed, which is cheaper than placing it.
pub(super) fn check<'a>(
    demand: &Demand,
    devices: &[&'a Offer],
    shortlist: impl Fn(&[&'a Offer]) -> Vec<&'a Offer>,
) -> Result<(), PlacementError> {
    let wanted = demand.min_workers();
    if demand.cluster.max_cost.is_some() || wanted > 1 {
        // A cost only grows with further members, and so does a machine's need for host memory.
        return place(demand, &shortlist(devices), 1).map(drop);
    }
    let eligible = devices.iter().filter(|info| check_fit(demand, info).is_ok()).take(wanted).count();
    if eligible == wanted { Ok(()) } else { Err(PlacementError::TooFewDevices { eligible, wanted }) }
}

/// The devices that end the job soonest within its cost cap. Under `auto`, no more than `most`.
pub(super) fn place(demand: &Demand, devices: &[&Offer], most: usize) -> Result<Placement, PlacementError> {
    let mut eligible: Vec<_> =
        devices.iter().filter_map(|info| Some(Assignment::new(info, fit(demand, info).ok()?))).collect();
    if eligible.len() < demand.min_workers() {
        return Err(PlacementError::TooFewDevices { eligible: eligible.len(), wanted: demand.min_workers() });
    }
    let wanted = demand.requested_workers().min(eligible.len());
    eligible.sort_by(|a, b| a.fit.pace.seconds(demand.batch).total_cmp(&b.fit.pace.seconds(demand.batch)));
    let most =
        if demand.cluster.workers == Workers::Auto { most.clamp(1, demand.max_workers()) } else { wanted };

    let is_large_fleet = eligible.len() > 2 * EXHAUSTIVE_DEVICES;
    let mut search = Search { demand, best: None, least_cost: f64::INFINITY, shortage: None };
    let (tried, others) = eligible.split_at(eligible.len().min(if is_large_fleet {
        EXHAUSTIVE_DEVICES_IN_LARGE_FLEET
    } else {
        EXHAUSTIVE_DEVICES
    }));
    for members in
        (1..1u32 << tried.len()).filter(|members| (wanted..=most).contains(&(members.count_ones() as usize)))
    {
        search.consider(
            tried
                .iter()
                .zip(0..)
                .filter(|(_, bit)| members >> bit & 1 == 1)
                .map(|(assignment, _)| assignment)
                .collect(),
        );
    }
    search.consider(eligible[..wanted].iter().collect());
    for other in others {
        if wanted == 1 {
            search.consider(vec![other]);
        }
        if let Some((team, _)) = search.best.as_ref().filter(|(team, _)| team.len() < most)
            && team.iter().all(|assignment| assignment.device.key != other.device.key)
        {
            search.consider([&team[..], &[other]].concat());
        }
    }
    let (team, estimate) = search.best.ok_or(match search.shortage {
        Some(shortage) if search.least_cost.is_infinite() => PlacementError::HostMemory(shortage),
        _ => PlacementError::TooExpensive { least: search.least_cost },
    })?;
    let mut assignments: Vec<_> = team
        .into_iter()
        .zip(&estimate.shares)
        .map(|(assignment, &share)| Assignment { share, ..assignment.clone() })
        .collect();
    if let [only] = &mut assignments[..]
        && let Ok(leaner) = fit(&demand.with_one_worker(), &only.device)
    {
        only.fit = leaner;
    }
    Ok(Placement { assignments, estimate, left_out: Vec::new() })
}

struct Search<'a> {
    demand: &'a Demand,
    best: Option<(Vec<&'a Assignment>, Estimate)>,
    least_cost: f64,
    /// Why the last team that lacked host memory was passed over.
    shortage: Option<Shortage>,
}

impl<'a> Search<'a> {
    fn consider(&mut self, team: Vec<&'a Assignment>) {
        if let Some(shortage) = shortage(&team).filter(|_| team.len() > 1) {
            return self.shortage = Some(shortage);
        }
        let estimate = estimate(self.demand, &team);
        self.least_cost = self.least_cost.min(self.demand.history.spent + estimate.cost);
        let rank = |estimate: &Estimate| (estimate.total_seconds, estimate.cost);
        if self.demand.can_afford(estimate.cost)
            && self.best.as_ref().is_none_or(|(_, best)| rank(&estimate) < rank(best))
        {
            self.best = Some((team, estimate));
        }
    }
}
