//! Which idle devices should join a job that is running.

use coord_job::settings::Workers;
use coord_step::Pace;

use super::fit::{fit, suits};
use super::forecast::forecast;
use super::{Demand, Offer, Seat};

/// A running job's devices, each with the pace that was predicted for it.
pub type Team = Vec<(Offer, Pace)>;

/// Under `auto` a newcomer must leave no more than this part of the job's time, and save these seconds.
const WORTHWHILE: (f64, f64) = (0.9, 5.0);
/// The devices that may be found not to help before the search ends.
const DISAPPOINTMENTS: usize = 4;

/// `free` has the fastest first.
pub(super) fn reinforce(demand: &Demand, team: &Team, free: &[&Offer], room: usize) -> Vec<Seat> {
    let mut team: Vec<_> = team.iter().map(|(offer, pace)| (offer, *pace)).collect();
    let (mut seats, mut disappointments) = (Vec::new(), 0);
    for offer in free.iter().filter(|offer| suits(demand, offer).is_ok()) {
        let Ok(fit) = fit(demand, offer) else { continue };
        let without = forecast(demand, &team).total_seconds;
        team.push((offer, fit.pace));
        let with = forecast(demand, &team);
        let helps = with.total_seconds <= (WORTHWHILE.0 * without).min(without - WORTHWHILE.1);
        if (helps || demand.cluster.workers != Workers::Auto) && demand.can_afford(with.cost) {
            seats.push(Seat::new(offer, fit));
        } else {
            team.pop();
            disappointments += 1;
        }
        if seats.len() == room || disappointments == DISAPPOINTMENTS {
            break;
        }
    }
    seats
}
