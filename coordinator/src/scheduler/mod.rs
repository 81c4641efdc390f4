//! Which job runs on which devices, and why. Everything here is a pure function of its arguments.

mod advice;
mod demand;
mod fairness;
mod fit;
mod forecast;
mod modes;
mod observed;
mod offer;
mod pass;
mod place;
mod reckoning;
mod reinforce;
#[cfg(test)]
mod tests;

use coord_proto::v1::{DevicePlan, JobPlan};
pub use demand::{Demand, History};
pub use fit::Fit;
pub use forecast::{forecast, layout};
pub use observed::Observed;
pub use offer::{DeviceKey, Offer, Tenancy};
pub use pass::{Decision, Schedule, schedule};
use place::place;
pub use place::{Placement, Seat};
pub use reckoning::Reckoning;
pub use reinforce::Team;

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
        plan.micro_batch = fit.memory_plans[0].micro_batch;
        plan.savers = fit.memory_plans[0].names().into_iter().map(Into::into).collect();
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
            modes: modes::compare(demand, &offers),
        },
        Err(obstacle) => {
            JobPlan { devices, obstacle: advice::explain(demand, &offers, &obstacle), ..Default::default() }
        }
    }
}
