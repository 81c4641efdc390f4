//! Which job runs on which devices, and why. Everything here is a pure function of its arguments.

mod advice;
mod demand;
mod device;
mod fairness;
mod fit;
mod forecast;
mod host_memory;
#[cfg(test)]
mod memory_tests;
mod modes;
mod overlap;
mod pace;
mod pass;
mod place;
mod plan_cache;
mod proposal;
pub mod renting;
mod sampling;
mod scale_up;
mod step_times;
#[cfg(test)]
mod tests;

pub use advice::Unschedulable;
use coord_proto::v1::{DevicePlan, JobPlan};
pub use demand::{Demand, History};
pub use device::{DeviceKey, Occupancy, Offer};
pub use fit::Fit;
pub use forecast::{forecast, topology};
pub use overlap::overlap;
pub use pass::{Decision, Schedule, schedule};
use place::place;
pub use place::{Assignment, Placement};
pub use plan_cache::PlanCache;
pub use scale_up::Team;
pub use step_times::StepTimes;

/// The plan for a job that had these devices to itself, as `coord plan` shows it.
pub fn preview(demand: &Demand, devices: &[Offer]) -> JobPlan {
    let devices: Vec<_> = devices.iter().collect();
    let placed = place(demand, &devices, devices.len());
    let device_plan = |info: &&Offer| {
        let mut plan = DevicePlan {
            agent: info.key.agent.clone(),
            device: info.device.id.clone(),
            usable_bytes: info.device.usable_bytes,
            usable_host_bytes: info.device.usable_host_bytes,
            ..Default::default()
        };
        let assignment = placed
            .iter()
            .flat_map(|placement| &placement.assignments)
            .find(|assignment| assignment.device.key == info.key);
        let fit = match assignment
            .map_or_else(|| fit::fit(demand, info), |assignment| Ok(assignment.fit.clone()))
        {
            Ok(fit) => fit,
            Err(error) => return DevicePlan { left_out: error.to_string(), ..plan },
        };
        plan.precision = fit.precision.name().into();
        plan.micro_batch = fit.memory_plans[0].micro_batch;
        plan.savers = fit.memory_plans[0].names();
        plan.predicted_bytes = fit.bytes;
        plan.predicted_host_bytes = if info.is_cpu() { 0 } else { fit.memory.host + fit.memory.streamed };
        match (assignment, &placed) {
            (Some(assignment), _) => plan.share = assignment.share,
            (None, Ok(placement)) => plan.left_out = advice::why_left_out(demand, placement, info),
            (None, Err(_)) => plan.left_out = "the job cannot start yet".into(),
        }
        plan
    };
    let plans = devices.iter().map(device_plan).collect();
    match placed {
        Ok(Placement { estimate, .. }) => JobPlan {
            devices: plans,
            obstacle: String::new(),
            seconds_per_step: estimate.seconds_per_step,
            sync_seconds: estimate.sync_seconds,
            total_seconds: estimate.total_seconds,
            cost: estimate.cost,
            modes: modes::compare(demand, &devices),
            rent: None,
        },
        Err(error) => JobPlan {
            devices: plans,
            obstacle: advice::explain(demand, &devices, &error).to_string(),
            ..Default::default()
        },
    }
}
