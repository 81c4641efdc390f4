//! Which job runs on which devices, and why. Everything here is a pure function of its arguments.

mod advice;
mod demand;
mod fit;
mod observed;
mod offer;
mod place;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use coord_job::settings::Workers;
use coord_proto::v1::{DevicePlan, JobPlan};
pub use demand::Demand;
pub use fit::Fit;
pub use observed::Observed;
pub use offer::{DeviceKey, Offer};
use place::place;
pub use place::{Placement, Seat};

/// A job's log explains this many of the devices that it leaves idle; `coord plan` explains all.
const EXPLAINED_DEVICES: usize = 4;

#[derive(Debug)]
pub enum Decision {
    Start(Placement),
    /// It can run on this fleet, when devices come free.
    Wait(String),
    /// It cannot, until the fleet or the job changes.
    Stuck(String),
}

/// One decision for each job. `queue` is in the order of submission.
pub fn schedule(queue: &[&Demand], offers: &[Offer]) -> Vec<Decision> {
    let all: Vec<_> = offers.iter().collect();
    let mut free: Vec<_> = offers.iter().filter(|offer| offer.device.job.is_empty()).collect();
    let mut order: Vec<_> = (0..queue.len()).collect();
    order.sort_by_key(|&job| Reverse(queue[job].cluster.priority));

    let mut decisions: Vec<_> = order.iter().map(|&job| (job, hopeless(queue[job], &all))).collect();
    for turn in 0..decisions.len() {
        if decisions[turn].1.is_some() {
            continue;
        }
        let demand = queue[decisions[turn].0];
        // Two jobs on two devices waste nothing on exchange, so jobs of one rank split what is free.
        let is_rival = |(job, verdict): &&(usize, Option<Decision>)| {
            verdict.is_none() && queue[*job].cluster.priority == demand.cluster.priority
        };
        let rivals = decisions[turn..].iter().filter(is_rival).take(free.len().max(1)).count();
        decisions[turn].1 = Some(match place(demand, &free, free.len().div_ceil(rivals)) {
            Ok(mut placement) => {
                free.retain(|offer| placement.seats.iter().all(|seat| seat.offer.key != offer.key));
                if rivals == 1 {
                    let idle = free.iter().take(EXPLAINED_DEVICES);
                    let explain =
                        |offer: &&Offer| (offer.name(), advice::why_left_out(demand, &placement, offer));
                    placement.left_out = idle.map(explain).collect();
                }
                Decision::Start(placement)
            }
            Err(_) => match demand.cluster.workers {
                Workers::Auto => Decision::Wait("waiting for a device to come free".into()),
                Workers::Exactly(count) => {
                    // Keep what it could use, or smaller jobs would overtake it for ever.
                    free.retain(|offer| fit::fit(demand, offer).is_err());
                    Decision::Wait(format!("waiting until {} devices are free at once", count.get()))
                }
            },
        });
    }
    decisions.sort_by_key(|(job, _)| *job);
    decisions.into_iter().filter_map(|(_, decision)| decision).collect()
}

/// The reason why a job could not start even with every device to itself.
fn hopeless(demand: &Demand, offers: &[&Offer]) -> Option<Decision> {
    let obstacle = place::check(demand, offers).err()?;
    Some(Decision::Stuck(advice::explain(demand, offers, &obstacle)))
}

/// What would happen to a job that had these devices to itself.
pub fn preview(demand: &Demand, offers: &[Offer]) -> JobPlan {
    let offers: Vec<_> = offers.iter().collect();
    let placed = place(demand, &offers, offers.len());
    let device = |offer: &&Offer| {
        let mut plan = DevicePlan {
            agent: offer.key.agent.clone(),
            device: offer.device.id.clone(),
            usable_bytes: offer.device.usable_bytes,
            ..Default::default()
        };
        let seat =
            placed.iter().flat_map(|placement| &placement.seats).find(|seat| seat.offer.key == offer.key);
        let fit = match seat.map_or_else(|| fit::fit(demand, offer), |seat| Ok(seat.fit.clone())) {
            Ok(fit) => fit,
            Err(misfit) => return DevicePlan { left_out: misfit.to_string(), ..plan },
        };
        plan.precision = fit.precision.name().into();
        plan.micro_batch = fit.ladder[0].micro_batch;
        plan.savers = fit.ladder[0].names().into_iter().map(Into::into).collect();
        plan.predicted_bytes = fit.bytes;
        match (seat, &placed) {
            (Some(seat), _) => plan.share = seat.share,
            (None, Ok(placement)) => plan.left_out = advice::why_left_out(demand, placement, offer),
            (None, Err(_)) => plan.left_out = "the job cannot start yet".into(),
        }
        plan
    };
    let devices = offers.iter().map(device).collect();
    match placed {
        Ok(Placement { estimate, .. }) => JobPlan {
            devices,
            obstacle: String::new(),
            seconds_per_step: estimate.seconds_per_step,
            sync_seconds: estimate.sync_seconds,
            total_seconds: estimate.total_seconds,
            cost: estimate.cost,
        },
        Err(obstacle) => {
            JobPlan { devices, obstacle: advice::explain(demand, &offers, &obstacle), ..Default::default() }
        }
    }
}
