//! Which of the devices that could run a job should.

use bytesize::ByteSize;
use coord_job::settings::Workers;
use coord_step::{compute_seconds, shares};

use super::fit::{Fit, fit};
use super::{Demand, Offer};

/// Every subset of this many of the fastest devices is tried. Any others are added one by one.
const TRIED_IN_FULL: usize = 12;
/// Each further member makes it likelier that a step waits for a straggler.
const STRAGGLING: f64 = 0.03;
/// Copying out of a device, through TLS and loopback, and back.
const LOCAL_BYTES_PER_SECOND: f64 = 1e9;
const HOP_SECONDS: f64 = 2e-4;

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
}

#[derive(Clone, Debug)]
pub struct Estimate {
    pub shares: Vec<u32>,
    pub sync_seconds: f64,
    pub seconds_per_step: f64,
    /// With the time to fetch the model.
    pub total_seconds: f64,
    pub cost: f64,
}

#[derive(Clone, Debug)]
pub struct Placement {
    pub seats: Vec<Seat>,
    pub estimate: Estimate,
    /// Devices that stay idle, each with the reason.
    pub left_out: Vec<(String, String)>,
}

impl Placement {
    pub fn describe(&self) -> impl Iterator<Item = String> {
        let seated = self.seats.iter().map(|Seat { offer, fit, .. }| {
            let [needed, usable] = [fit.bytes, offer.device.usable_bytes].map(ByteSize);
            format!(
                "{}: {}, {}; {needed} of {usable}",
                offer.name(),
                fit.precision.name(),
                fit.ladder[0].describe()
            )
        });
        seated.chain(self.left_out.iter().map(|(name, reason)| format!("{name} is left out: {reason}")))
    }
}

#[derive(Debug)]
pub enum Obstacle {
    TooFew { able: usize, wanted: usize },
    TooDear { least: f64 },
}

pub(super) fn estimate(demand: &Demand, team: &[&Seat]) -> Estimate {
    let paces: Vec<_> = team.iter().map(|seat| seat.fit.pace).collect();
    let shares = shares(&paces, demand.batch, demand.sharing());
    let others = team.len().saturating_sub(1) as f64;
    let sync_seconds = sync_seconds(demand, team);
    let seconds_per_step = compute_seconds(&paces, &shares) * (1.0 + STRAGGLING * others) + sync_seconds;
    let fetching = |seat: &&Seat| {
        let missing = demand.model.iter().filter(|blob| !seat.offer.cached.contains(&blob.sha256));
        missing.map(|blob| blob.size as f64).sum::<f64>() / seat.offer.bytes_per_second()
    };
    let total_seconds =
        team.iter().map(fetching).fold(0.0, f64::max) + f64::from(demand.steps) * seconds_per_step;
    let price: f64 = team.iter().map(|seat| seat.offer.device.price_per_hour).sum();
    Estimate { shares, sync_seconds, seconds_per_step, total_seconds, cost: price * total_seconds / 3600.0 }
}

/// A ring moves 2(n-1)/n of the gradient over its slowest link, and the commit takes a round trip.
fn sync_seconds(demand: &Demand, team: &[&Seat]) -> f64 {
    let [first, _, ..] = team else { return 0.0 };
    let round_trip = team.iter().map(|seat| seat.offer.link.round_trip_seconds).fold(0.0, f64::max);
    let (bytes_per_second, hop) = match team.iter().all(|seat| seat.offer.host == first.offer.host) {
        true => (LOCAL_BYTES_PER_SECOND, HOP_SECONDS),
        false => {
            let slowest =
                team.iter().map(|seat| seat.offer.bytes_per_second()).fold(LOCAL_BYTES_PER_SECOND, f64::min);
            (slowest, HOP_SECONDS + round_trip / 2.0)
        }
    };
    let hops = 2.0 * (team.len() - 1) as f64;
    hops * (demand.needs.gradient_bytes() as f64 / team.len() as f64 / bytes_per_second + hop) + round_trip
}

/// Whether the job could be placed, which is quicker to tell than where.
pub(super) fn check(demand: &Demand, offers: &[&Offer]) -> Result<(), Obstacle> {
    let wanted = least_members(demand);
    if demand.cluster.max_cost.is_some() {
        return place(demand, offers, offers.len()).map(drop);
    }
    let able = offers.iter().filter(|offer| fit(demand, offer).is_ok()).take(wanted).count();
    if able == wanted { Ok(()) } else { Err(Obstacle::TooFew { able, wanted }) }
}

fn least_members(demand: &Demand) -> usize {
    match demand.cluster.workers {
        Workers::Auto => 1,
        Workers::Exactly(count) => count.get() as usize,
    }
}

/// The devices that end the job soonest within its cost cap. Under `auto`, no more than `most`.
pub(super) fn place(demand: &Demand, offers: &[&Offer], most: usize) -> Result<Placement, Obstacle> {
    let mut able: Vec<_> =
        offers.iter().filter_map(|offer| Some(Seat::new(offer, fit(demand, offer).ok()?))).collect();
    let wanted = least_members(demand);
    if able.len() < wanted {
        return Err(Obstacle::TooFew { able: able.len(), wanted });
    }
    able.sort_by(|a, b| a.fit.pace.seconds(demand.batch).total_cmp(&b.fit.pace.seconds(demand.batch)));
    let most =
        if demand.cluster.workers == Workers::Auto { most.clamp(1, demand.batch as usize) } else { wanted };

    let mut search = Search { demand, best: None, least_cost: f64::INFINITY };
    let (tried, others) = able.split_at(able.len().min(TRIED_IN_FULL));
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
        let cost = self.demand.spent + estimate.cost;
        self.least_cost = self.least_cost.min(cost);
        let rank = |estimate: &Estimate| (estimate.total_seconds, estimate.cost);
        if self.demand.cluster.max_cost.is_none_or(|cap| cost <= cap.get())
            && self.best.as_ref().is_none_or(|(_, best)| rank(&estimate) < rank(best))
        {
            self.best = Some((team, estimate));
        }
    }
}
