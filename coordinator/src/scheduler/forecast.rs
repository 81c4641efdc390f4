//! Predicts a job's time and cost on a set of devices.

use coord_collective::{COMPRESSED_BYTES_EACH, RankInfo, Topology, plan_routes};
use coord_job::settings::{Count, SyncMode};
use coord_step::{MAX_SECONDS_AHEAD, Pace, compute_seconds, shares};

use super::{Demand, Offer, overlap};

/// The fraction that each further member adds to a step's compute time, since the step waits for the slowest.
const STRAGGLER_OVERHEAD: f64 = 0.03;
/// The rate at which one core quantizes fp32 values to bytes and back.
const CODEC_BYTES_PER_SECOND: f64 = 1e9;
/// An agent's assumed download rate from the hub, unless its measured link is faster.
pub(super) const HUB_BYTES_PER_SECOND: f64 = 12e6;
/// A round lasts this many times as long as its exchange, which then overlaps the steps that are begun early.
const ROUND_PER_EXCHANGE: f64 = 1.4;
/// The fraction of a round that can be begun early.
const OVERLAP_FRACTION: f64 = 0.85;
/// Fewer steps in a round could not be divided in proportion to speed.
const MIN_STEPS_PER_MEMBER: u32 = 8;
/// Progress that members make separately is partly wasted, so a job gets at least this many rounds.
const MIN_ROUNDS: u32 = 10;

#[derive(Clone, Debug)]
pub struct Estimate {
    /// Each member's share of a step's images or, under `local`, of a round's steps.
    pub shares: Vec<u32>,
    /// Under `local`, the steps in a round; otherwise zero.
    pub interval: u32,
    /// The part of a step in which nobody computes.
    pub sync_seconds: f64,
    pub seconds_per_step: f64,
    /// Includes the time to fetch the model, and to generate the samples.
    pub total_seconds: f64,
    pub cost: f64,
}

/// Plans the all-reduce. `is_relayed` takes two positions in `team`.
pub fn topology(demand: &Demand, team: &[&Offer], is_relayed: impl Fn(usize, usize) -> bool) -> Topology {
    fn rank<'a>(info: &'a Offer, sync: SyncMode) -> RankInfo<'a> {
        // Local rounds are exchanged while the card computes, and a library's kernels would hold that up.
        let capability = info
            .device
            .capability
            .as_ref()
            .filter(|own| own.collective_version > 0 && sync != SyncMode::Local);
        let library = capability.map(|own| (own.collective.as_str(), own.collective_version));
        let (bytes_per_second, round_trip_seconds) = (info.bytes_per_second(), info.link.round_trip_seconds);
        RankInfo { host: &info.host, site: &info.site, library, bytes_per_second, round_trip_seconds }
    }
    let (sync, bytes) = (demand.cluster.sync, demand.plan_cache.estimator.gradient_bytes() as f64);
    let bytes = if sync == SyncMode::Compressed { bytes / 4.0 * COMPRESSED_BYTES_EACH } else { bytes };
    plan_routes(&Vec::from_iter(team.iter().map(|info| rank(info, sync))), bytes, is_relayed)
}

/// The time for the all-reduce, and that for the commit, which takes a round trip.
fn exchange_seconds(demand: &Demand, team: &[&Offer], topology: &Topology) -> [f64; 2] {
    if team.len() < 2 {
        return [0.0; 2];
    }
    let coded = if demand.cluster.sync == SyncMode::Compressed {
        demand.plan_cache.estimator.gradient_bytes()
    } else {
        0
    };
    let round_trip = team.iter().map(|info| info.link.round_trip_seconds).fold(0.0, f64::max);
    [topology.seconds + coded as f64 / CODEC_BYTES_PER_SECOND, round_trip]
}

fn interval(demand: &Demand, paces: &[Pace], exchange: f64) -> u32 {
    let steps_per_second: f64 = paces.iter().map(|pace| pace.seconds(1).recip()).sum();
    let least = MIN_STEPS_PER_MEMBER * paces.len().max(2) as u32;
    let hiding = ((ROUND_PER_EXCHANGE * exchange * steps_per_second).ceil() as u32).max(least);
    let chosen = hiding.min(demand.steps / MIN_ROUNDS).clamp(paces.len().max(2) as u32, 10_000);
    demand.history.interval.or(demand.cluster.sync_every.map(Count::get)).unwrap_or(chosen)
}

/// Prompts are shared evenly, and the job waits for the slowest member.
fn sampling_seconds(demand: &Demand, team: &[(&Offer, Pace)]) -> f64 {
    let slowest = team.iter().map(|(_, pace)| pace.seconds(1)).fold(0.0, f64::max);
    let done = demand.steps.saturating_sub(demand.history.steps_left);
    demand.sampling.images_left(done, demand.steps, team.len()) * slowest / f64::from(demand.images_per_slot)
}

pub fn forecast(demand: &Demand, team: &[(&Offer, Pace)]) -> Estimate {
    let sampling = sampling_seconds(demand, team);
    let (team, paces): (Vec<_>, Vec<_>) =
        team.iter().map(|&(info, pace)| (info, demand.slot_pace(pace))).unzip();
    let topology = topology(demand, &team, |_, _| false);
    let [reducing, committing] = exchange_seconds(demand, &team, &topology);
    let (exchange, is_local) = (reducing + committing, demand.cluster.sync == SyncMode::Local);
    let interval = match &team[..] {
        _ if !is_local => 0,
        // A run keeps its interval, so a lone member allows for a second like itself.
        [only] => interval(
            demand,
            &[paces[0]; 2],
            demand.plan_cache.estimator.gradient_bytes() as f64 / only.bytes_per_second(),
        ),
        _ => interval(demand, &paces, exchange),
    };
    let shares = shares(&paces, if is_local { interval } else { demand.batch }, demand.sharing());
    let computing =
        compute_seconds(&paces, &shares) * (1.0 + STRAGGLER_OVERHEAD * team.len().saturating_sub(1) as f64);
    let waiting = if is_local {
        (exchange - OVERLAP_FRACTION * computing).max(0.0)
    } else {
        // A step that is planned ahead waits for the commit only if that takes longer than the next step.
        let ahead = if computing <= MAX_SECONDS_AHEAD { committing.min(computing + reducing) } else { 0.0 };
        exchange - ahead - overlap(&topology, paces.iter().copied().zip(shares.iter().copied())).1
    };
    let [sync_seconds, seconds_per_step] =
        [waiting, computing + waiting].map(|seconds| seconds / f64::from(interval.max(1)));

    let fetching = |info: &&Offer| {
        let missing = demand.model.iter().filter(|blob| !info.cached.contains(&blob.sha256));
        let rate = info.bytes_per_second().max(if demand.is_on_hub { HUB_BYTES_PER_SECOND } else { 0.0 });
        missing.map(|blob| blob.size as f64).sum::<f64>() / rate
    };
    let total_seconds = team.iter().map(fetching).fold(0.0, f64::max)
        + f64::from(demand.history.steps_left) * seconds_per_step
        + sampling;
    let price: f64 = team.iter().map(|info| info.device.price_per_hour).sum();
    Estimate {
        shares,
        interval,
        sync_seconds,
        seconds_per_step,
        total_seconds,
        cost: price * total_seconds / 3600.0,
    }
}
