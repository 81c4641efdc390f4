//! Which of the devices that could run a job should.

use bytesize::ByteSize;
use coord_job::settings::Workers;

use super::fit::{Fit, fit, suits};
use super::forecast::{Estimate, forecast};
use super::{Demand, Offer};

/// Every subset of this many of the fastest devices is tried. Any others are added one by one.
const TRIED_IN_FULL: usize = 12;
/// The same where many devices compete, and a pass may have many jobs to place.
const TRIED_IN_A_CROWD: usize = 8;

#[derive(Clone, Debug)]
pub struct Seat {
    pub offer: Offer,
    pub fit: Fit,
    pub share: u32,
}

impl Seat {
    pub(super) fn new(offer: &Offer, fit: Fit) -> Self {
        Self { offer: offer.clone(), fit, share: 0 }
    }

    pub fn describe(&self) -> String {
        let Self { offer, fit, .. } = self;
        let [needed, usable] = [fit.bytes, offer.device.usable_bytes].map(ByteSize);
        format!(
            "{}: {}, {}; {needed} of {usable}",
            offer.name(),
            fit.precision.name(),
            fit.memory_plans[0].describe()
        )
    }
}

#[derive(Clone, Debug)]
pub struct Placement {
    pub seats: Vec<Seat>,
    pub estimate: Estimate,
    /// Devices that stay idle, each with the reason.
    pub left_out: Vec<(String, String)>,
}

#[derive(Debug)]
pub enum Obstacle {
    TooFew { able: usize, wanted: usize },
    TooDear { least: f64 },
}

pub(super) fn estimate(demand: &Demand, team: &[&Seat]) -> Estimate {
    forecast(demand, &team.iter().map(|seat| (&seat.offer, seat.fit.pace)).collect::<Vec<_>>())
}

/// Whether the job could be placed, which is quicker to tell than where.
pub(super) fn check<'a>(
    demand: &Demand,
    offers: &[&'a Offer],
    shortlist: impl Fn(&[&'a Offer]) -> Vec<&'a Offer>,
) -> Result<(), Obstacle> {
    let wanted = demand.least_workers();
    if demand.cluster.max_cost.is_some() {
        // A cost only grows with further members.
        return place(demand, &shortlist(offers), 1).map(drop);
    }
    let able = offers.iter().filter(|offer| suits(demand, offer).is_ok()).take(wanted).count();
    if able == wanted { Ok(()) } else { Err(Obstacle::TooFew { able, wanted }) }
}

/// The devices that end the job soonest within its cost cap. Under `auto`, no more than `most`.
pub(super) fn place(demand: &Demand, offers: &[&Offer], most: usize) -> Result<Placement, Obstacle> {
    let mut able: Vec<_> =
        offers.iter().filter_map(|offer| Some(Seat::new(offer, fit(demand, offer).ok()?))).collect();
    if able.len() < demand.least_workers() {
        return Err(Obstacle::TooFew { able: able.len(), wanted: demand.least_workers() });
    }
    let wanted = demand.workers_asked().min(able.len());
    able.sort_by(|a, b| a.fit.pace.seconds(demand.batch).total_cmp(&b.fit.pace.seconds(demand.batch)));
    let most =
        if demand.cluster.workers == Workers::Auto { most.clamp(1, demand.most_workers()) } else { wanted };

    let is_crowd = able.len() > 2 * TRIED_IN_FULL;
    let mut search = Search { demand, best: None, least_cost: f64::INFINITY };
    let (tried, others) =
        able.split_at(able.len().min(if is_crowd { TRIED_IN_A_CROWD } else { TRIED_IN_FULL }));
    for members in
        (1..1u32 << tried.len()).filter(|members| (wanted..=most).contains(&(members.count_ones() as usize)))
    {
        search.consider(
            tried.iter().zip(0..).filter(|(_, bit)| members >> bit & 1 == 1).map(|(seat, _)| seat).collect(),
        );
    }
    search.consider(able[..wanted].iter().collect());
    for other in others {
        if wanted == 1 {
            search.consider(vec![other]);
        }
        if let Some((team, _)) = search.best.as_ref().filter(|(team, _)| team.len() < most)
            && team.iter().all(|seat| seat.offer.key != other.offer.key)
        {
            search.consider([&team[..], &[other]].concat());
        }
    }
    let (team, estimate) = search.best.ok_or(Obstacle::TooDear { least: search.least_cost })?;
    let mut seats: Vec<_> =
        team.into_iter().zip(&estimate.shares).map(|(seat, &share)| Seat { share, ..seat.clone() }).collect();
    if let [only] = &mut seats[..]
        && let Ok(leaner) = fit(&demand.alone(), &only.offer)
    {
        only.fit = leaner;
    }
    Ok(Placement { seats, estimate, left_out: Vec::new() })
}

struct Search<'a> {
    demand: &'a Demand,
    best: Option<(Vec<&'a Seat>, Estimate)>,
    least_cost: f64,
}

impl<'a> Search<'a> {
    fn consider(&mut self, team: Vec<&'a Seat>) {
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
