//! Which idle devices should join a job that is running.

use coord_job::settings::Workers;
use coord_step::Pace;

use super::fit::{check_fit, fit};
use super::forecast::forecast;
use super::host_memory::shortage;
use super::{Assignment, Demand, Offer};

/// A running job's devices, each with the pace that was predicted for it.
pub type Team = Vec<(Offer, Pace)>;

/// Under `auto`, a new device must cut the remaining time to this fraction, and by `MIN_SECONDS_SAVED`.
const MAX_TIME_RATIO: f64 = 0.9;
const MIN_SECONDS_SAVED: f64 = 5.0;
/// The search ends after this many devices that would not help.
const MAX_REJECTIONS: usize = 4;

/// `free` must be sorted fastest first.
pub(super) fn scale_up(demand: &Demand, team: &Team, free: &[&Offer], room: usize) -> Vec<Assignment> {
    let mut team: Vec<_> = team.iter().map(|(info, pace)| (info, *pace)).collect();
    let (running, mut assignments, mut rejections) = (team.len(), Vec::new(), 0);
    for info in free.iter().filter(|info| check_fit(demand, info).is_ok()) {
        let Ok(fit) = fit(demand, info) else { continue };
        let without = forecast(demand, &team).total_seconds;
        team.push((info, fit.pace));
        let with = forecast(demand, &team);
        let helps = with.total_seconds <= (MAX_TIME_RATIO * without).min(without - MIN_SECONDS_SAVED);
        let joiner = Assignment::new(info, fit);
        let has_host_memory = || {
            // A member reported its host memory before it began, and the joiners theirs just now.
            let mut members = team[..running]
                .iter()
                .filter_map(|(info, _)| Some(Assignment::new(info, super::fit::fit(demand, info).ok()?)));
            shortage(&Vec::from_iter(assignments.iter().chain([&joiner]))).is_none()
                && members.all(|member| shortage(&[&member]).is_none())
        };
        if (helps || demand.cluster.workers != Workers::Auto)
            && demand.can_afford(with.cost)
            && has_host_memory()
        {
            assignments.push(joiner);
        } else {
            team.pop();
            rejections += 1;
        }
        if assignments.len() == room || rejections == MAX_REJECTIONS {
            break;
        }
    }
    assignments
}
