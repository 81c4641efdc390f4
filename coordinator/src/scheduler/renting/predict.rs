//! Predicts a job's time and cost with one rented machine, or without any.

use std::sync::Arc;

use coord_job::settings::{Cluster, SyncMode, Workers};
use coord_proto::duration;
use coord_proto::v1::Precision;
use coord_proto::worker::Link;
use coord_rent::{MachineOffer, reserve_seconds};

use super::Conditions;
use crate::scheduler::fit::fit;
use crate::scheduler::forecast::{Estimate, HUB_BYTES_PER_SECOND};
use crate::scheduler::host_memory::shortage;
use crate::scheduler::place::{estimate, place};
use crate::scheduler::{Assignment, Demand, DeviceKey, Offer};

/// About the agent's image, as it is downloaded and as it is unpacked.
const IMAGE_BYTES: (f64, f64) = (9e9, 20e9);
/// Hosts seldom reach the rate that they advertise, and one download from the hub is no faster than this.
const USUAL_DOWNLOAD_FRACTION: f64 = 0.5;
pub(super) const MAX_DOWNLOAD_BYTES_PER_SECOND: f64 = 100e6;
/// A home connection receives about this many times as fast as it sends.
const DOWNLINK_RATIO: f64 = 4.0;
const ROUND_TRIP_SECONDS: f64 = 0.08;
/// What a driver keeps of a GPU's memory, and a system of its host's.
const USABLE_FRACTION: (f64, f64) = (0.96, 0.85);
/// For each GPU of a machine whose provider does not say.
const ASSUMED_HOST_BYTES: u64 = 24 << 30;
/// A checkpoint with AdamW's two moments, and the model, in multiples of the gradient's size.
const RESULT_SIZE_RATIO: f64 = 4.0;
/// The least time that is allowed for stopping a job.
const MIN_SAVE_SECONDS: f64 = 30.0;
/// Only the fastest of the cluster's own devices are considered, since every subset of them is tried.
const MAX_OWN_DEVICES: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// `None` for the cluster's own devices alone.
    pub offer: Option<MachineOffer>,
    pub own_devices: Vec<String>,
    pub start_seconds: f64,
    pub seconds_per_step: f64,
    pub total_seconds: f64,
    pub cost: f64,
    /// The part of `max_cost` that is kept back for stopping the job and deleting the machine.
    pub reserve: f64,
    /// These three are as in [`coord_rent::Rental`].
    pub save_seconds: f64,
    pub download_cost: f64,
    pub traffic_per_hour: f64,
}

impl Choice {
    /// A spot machine may have to be replaced once.
    pub(super) fn latest_seconds(&self) -> f64 {
        self.total_seconds
            + self.offer.as_ref().and_then(|offer| offer.bid).map_or(0.0, |_| self.start_seconds)
    }

    pub(super) fn describe(&self) -> String {
        let figures = format!("about {} and ${:.2}", duration(self.total_seconds), self.cost);
        let beside = if self.own_devices.is_empty() { "" } else { ", beside your own devices" };
        match &self.offer {
            Some(offer) => {
                format!("{} at ${:.2} an hour{beside}: {figures}", offer.describe(), offer.price_per_hour)
            }
            None => format!("your own devices alone: {figures}"),
        }
    }
}

fn model_bytes(demand: &Demand) -> f64 {
    demand.model.iter().map(|blob| blob.size as f64).sum()
}

fn result_bytes(demand: &Demand) -> f64 {
    RESULT_SIZE_RATIO * demand.plan_cache.estimator.gradient_bytes() as f64
}

/// The disk to rent, and the part of it that the agent's cache may take. Streamed weights are a second copy of the model.
pub fn disk_gigabytes(demand: &Demand, image_bytes: u64) -> [u32; 2] {
    let cache = 2.0 * (model_bytes(demand) + result_bytes(demand) + image_bytes as f64);
    let cache = (cache / 1e10).ceil().min(1e4) as u32 * 10;
    [cache + (IMAGE_BYTES.1 / 1e9) as u32, cache]
}

pub(super) struct OwnDevices {
    /// Those that the job would use without a rental, the fastest first.
    team: Vec<Assignment>,
    /// Absent if they are fewer than the job's `workers`.
    pub alone: Option<Choice>,
    /// The time in which they would finish the job, if it can run on them at all.
    pub seconds_left: Option<f64>,
}

impl OwnDevices {
    pub fn new(demand: &Demand, devices: &[Offer], conditions: &Conditions) -> Self {
        let mut devices = Vec::from_iter(devices.iter().filter(|info| fit(demand, info).is_ok()));
        devices.sort_by(|a, b| b.rough_speed().total_cmp(&a.rough_speed()));
        devices.truncate(MAX_OWN_DEVICES.max(demand.requested_workers()));
        // With too few for its `workers`, the job takes all that there are, and a rental makes up the rest.
        let mut lenient =
            Demand { cluster: Cluster { max_cost: None, ..demand.cluster.clone() }, ..demand.clone() };
        lenient.history.has_started = true;
        let Ok(placement) = place(&lenient, &devices, devices.len()) else {
            return Self { team: Vec::new(), alone: None, seconds_left: None };
        };
        let (team, predicted) = (placement.assignments, placement.estimate);
        let seconds_per_step = conditions.seconds_per_step.unwrap_or(predicted.seconds_per_step);
        let correction =
            f64::from(demand.history.steps_left) * (seconds_per_step - predicted.seconds_per_step);
        let total_seconds = predicted.total_seconds + correction;
        let choice = Choice {
            own_devices: team.iter().map(|member| member.device.name()).collect(),
            seconds_per_step,
            total_seconds,
            cost: price_of(&Vec::from_iter(&team)) * total_seconds / 3600.0,
            ..Default::default()
        };
        let seconds_left = (team.len() >= demand.min_workers()).then_some(total_seconds);
        Self { alone: (team.len() >= demand.requested_workers()).then_some(choice), seconds_left, team }
    }
}

fn price_of(team: &[&Assignment]) -> f64 {
    team.iter().fold(0.0, |sum, member| sum + member.device.device.price_per_hour)
}

/// One GPU of an offered machine, as the scheduler would see it once it has the model. An unknown GPU is taken for a slow one.
fn device_of(offer: &MachineOffer, demand: &Demand, conditions: &Conditions) -> Offer {
    let host_bytes = offer.host_memory_bytes.unwrap_or(u64::from(offer.gpus) * ASSUMED_HOST_BYTES);
    let usable = |bytes: u64, fraction: f64| ((fraction * bytes as f64) as u64).max(1);
    let mut info = Offer::typical_card(
        usable(offer.memory_bytes, USABLE_FRACTION.0),
        usable(host_bytes, USABLE_FRACTION.1),
    );
    for check in info.device.capability.iter_mut().flat_map(|capability| &mut capability.precisions) {
        let flops = if check.precision() == Precision::Fp32 { offer.fp32_flops } else { offer.half_flops };
        check.flops = flops.unwrap_or(check.flops);
        if check.precision() == Precision::Bf16 && !offer.has_bf16 {
            check.failure = "unsupported".into();
        }
    }
    info.device.price_per_hour = offer.price_per_hour / f64::from(offer.gpus);
    Offer {
        key: DeviceKey { agent: offer.describe(), index: 0 },
        host: offer.describe(),
        link: Link {
            bytes_per_second: conditions.uplink_bytes_per_second,
            round_trip_seconds: ROUND_TRIP_SECONDS,
        },
        cached: Arc::new(demand.model.iter().map(|blob| blob.sha256).collect()),
        ..info
    }
}

/// The machine alone or beside the own devices, whichever is faster, since the scheduler will take that one.
pub(super) fn with_machine(
    demand: &Demand,
    own: &OwnDevices,
    offer: &MachineOffer,
    conditions: &Conditions,
) -> Result<Choice, String> {
    let info = device_of(offer, demand, conditions);
    let gpu = Assignment::new(&info, fit(demand, &info).map_err(|error| error.to_string())?);
    let rented = vec![&gpu; offer.gpus as usize];
    if rented.len() > 1 && shortage(&rented).is_some() {
        return Err("it has too little host memory for all its GPUs".into());
    }
    let sizes = match demand.cluster.workers {
        Workers::Auto => 1..=demand.max_workers(),
        Workers::Exactly(count) => count.get() as usize..=count.get() as usize,
    };
    let helpers = own.team.iter().take(sizes.end().saturating_sub(rented.len()));
    let teams = [rented.clone(), rented.iter().copied().chain(helpers).collect()];
    let estimates =
        teams.iter().filter(|team| sizes.contains(&team.len())).map(|team| (team, estimate(demand, team)));
    let (team, estimate) =
        estimates.min_by(|a, b| a.1.total_seconds.total_cmp(&b.1.total_seconds)).ok_or_else(|| {
            format!(
                "its GPUs and your free devices do not make the {} workers that the job asks for",
                sizes.end()
            )
        })?;
    Ok(with_overheads(demand, offer, &team[rented.len()..], &estimate, conditions))
}

/// Adds the start, the downloads, the traffic and the delivery of the results.
fn with_overheads(
    demand: &Demand,
    offer: &MachineOffer,
    own: &[&Assignment],
    estimate: &Estimate,
    conditions: &Conditions,
) -> Choice {
    let (uplink, image_bytes) = (conditions.uplink_bytes_per_second, conditions.image_bytes as f64);
    let advertised = offer
        .download_bytes_per_second
        .map(|rate| USUAL_DOWNLOAD_FRACTION * rate.min(MAX_DOWNLOAD_BYTES_PER_SECOND));
    let model_rate = if demand.is_on_hub { advertised.unwrap_or(HUB_BYTES_PER_SECOND) } else { uplink };
    let start_seconds = conditions.start_seconds + model_bytes(demand) / model_rate + image_bytes / uplink;
    let delivery_seconds = result_bytes(demand) / (DOWNLINK_RATIO * uplink);
    let round_seconds = estimate.seconds_per_step * f64::from(estimate.interval.max(1));
    let save_seconds = MIN_SAVE_SECONDS + 2.0 * (round_seconds + delivery_seconds);

    // Each exchange sends about one gradient each way.
    let compression = if demand.cluster.sync == SyncMode::Compressed { 0.25 } else { 1.0 };
    let exchanged =
        f64::from(!own.is_empty()) * compression * demand.plan_cache.estimator.gradient_bytes() as f64;
    let traffic_per_hour =
        exchanged * (offer.price_per_byte_in + offer.price_per_byte_out) * 3600.0 / round_seconds;
    let download_cost = (IMAGE_BYTES.0 + model_bytes(demand) + image_bytes) * offer.price_per_byte_in
        + result_bytes(demand) * offer.price_per_byte_out;
    let price_per_second = (offer.price_per_hour + traffic_per_hour + price_of(own)) / 3600.0;
    let total_seconds = start_seconds + estimate.total_seconds + delivery_seconds;
    Choice {
        offer: Some(offer.clone()),
        own_devices: own.iter().map(|member| member.device.name()).collect(),
        start_seconds,
        seconds_per_step: estimate.seconds_per_step,
        total_seconds,
        cost: download_cost + price_per_second * total_seconds,
        reserve: price_per_second * reserve_seconds(save_seconds),
        save_seconds,
        download_cost,
        traffic_per_hour,
    }
}
