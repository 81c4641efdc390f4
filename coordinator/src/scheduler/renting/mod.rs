//! Chooses a machine to rent for a job.

mod predict;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use coord_proto::duration;
use coord_rent::MachineOffer;
pub use predict::{Choice, disk_gigabytes};

use super::{Demand, Offer};

/// Without a deadline, a rental must cut the time on the cluster's own devices to this fraction.
const MAX_TIME_RATIO: f64 = 0.9;

/// What the choice depends on, beside the job and the devices.
#[derive(Clone, Debug)]
pub struct Conditions {
    /// The seconds from now.
    pub deadline: Option<f64>,
    /// Whether the job has been accepted. It then takes the fastest choice if none meets its deadline.
    pub is_accepted: bool,
    /// The job's step time on its current devices, if it is running.
    pub seconds_per_step: Option<f64>,
    /// How long a machine takes to start, without the job's downloads.
    pub start_seconds: f64,
    /// The coordinator's rate towards the internet.
    pub uplink_bytes_per_second: f64,
    pub image_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Selection {
    /// The cheapest first, each with why it cannot be chosen.
    pub choices: Vec<(Choice, Option<String>)>,
    /// A position in `choices`.
    pub chosen: Option<usize>,
    pub reason: String,
}

impl Selection {
    pub fn choice(&self) -> Option<&Choice> {
        Some(&self.choices[self.chosen?].0)
    }
}

/// The cheapest choice that meets the deadline. `own` are the cluster's devices that the job has or could have now.
pub fn choose(demand: &Demand, own: &[Offer], offers: &[MachineOffer], conditions: &Conditions) -> Selection {
    let own = predict::OwnDevices::new(demand, own, conditions);
    let (mut choices, mut misfit) = (Vec::from_iter(own.alone.clone()), None);
    for offer in cheapest_of_each_kind(offers) {
        match predict::with_machine(demand, &own, offer, conditions) {
            Ok(choice) => choices.push(choice),
            // The largest GPU comes nearest to fitting.
            Err(cause) => {
                misfit =
                    misfit.max(Some((offer.memory_bytes, format!("as for {}, {cause}", offer.describe()))))
            }
        }
    }
    choices.sort_by(|a, b| a.cost.total_cmp(&b.cost).then(a.total_seconds.total_cmp(&b.total_seconds)));

    let can_afford = |choice: &Choice| demand.can_afford(choice.cost + choice.reserve);
    let is_late =
        |choice: &Choice| conditions.deadline.is_some_and(|deadline| choice.latest_seconds() > deadline);
    let is_useless = |choice: &Choice| {
        let is_slower =
            own.alone.as_ref().is_some_and(|own| choice.total_seconds > MAX_TIME_RATIO * own.total_seconds);
        choice.offer.is_some()
            && (is_slower || own.seconds_left.is_some_and(|left| left <= choice.start_seconds))
    };
    let left_out = |choice: &Choice| match conditions.deadline {
        _ if is_useless(choice) => Some("not clearly faster than your own devices"),
        _ if !can_afford(choice) => Some("over `max_cost`"),
        Some(deadline) if choice.total_seconds > deadline => Some("misses the deadline"),
        _ if is_late(choice) => Some("misses the deadline if it is outbid"),
        _ => None,
    };
    let positions = || 0..choices.len();
    let mut open = positions().filter(|&at| left_out(&choices[at]).is_none());
    // Without a deadline the own devices would always be cheapest, although the user has asked for a rental.
    let best =
        open.clone().find(|&at| conditions.deadline.is_some() || choices[at].offer.is_some()).or(open.next());
    let fastest = positions()
        .filter(|&at| can_afford(&choices[at]) && !is_useless(&choices[at]))
        .min_by(|&a, &b| choices[a].total_seconds.total_cmp(&choices[b].total_seconds));
    let needed =
        |choice: &Choice| (100.0 * (demand.history.spent + choice.cost + choice.reserve)).ceil() / 100.0;
    let cheapest_in_time = choices.iter().find(|choice| !is_late(choice) && !is_useless(choice));

    let (chosen, reason) = match (best, fastest) {
        (Some(at), _) => {
            let why = match (&choices[at].offer, conditions.deadline) {
                (_, Some(_)) => "it is the cheapest choice that meets the deadline",
                (Some(_), None) if own.alone.is_some() => {
                    "it is the cheapest choice that is clearly faster than your own devices"
                }
                (Some(_), None) => "it is the cheapest choice",
                (None, None) => "no offer within `max_cost` is clearly faster",
            };
            (best, format!("{}; {why}", choices[at].describe()))
        }
        (None, Some(at)) if conditions.is_accepted => (
            fastest,
            format!(
                "{}; nothing within `max_cost` meets the deadline, and this is the fastest",
                choices[at].describe()
            ),
        ),
        (None, Some(at)) => {
            let raise = cheapest_in_time.map(|choice| format!(", or a `max_cost` of {:.2}", needed(choice)));
            let least = duration(choices[at].latest_seconds());
            (
                None,
                format!(
                    "nothing within `max_cost` meets the deadline; give it a deadline of {least}{}",
                    raise.unwrap_or_default()
                ),
            )
        }
        (None, None) => (
            None,
            match (cheapest_in_time.or(choices.first()), misfit) {
                (Some(choice), _) if is_useless(choice) => "it would end before a machine had started".into(),
                (Some(choice), _) => {
                    format!("no choice is within its `max_cost`; raise that to {:.2}", needed(choice))
                }
                (None, Some((_, cause))) => format!("no offer can run it: {cause}"),
                (None, None) => "no machine is on offer within the coordinator's --rent-limit; raise that, or try again later".into(),
            },
        ),
    };
    let explained = Vec::from_iter(choices.iter().map(|choice| left_out(choice).map(String::from)));
    Selection { choices: choices.into_iter().zip(explained).collect(), chosen, reason }
}

/// A provider has hundreds of offers, which differ mostly in price.
fn cheapest_of_each_kind(offers: &[MachineOffer]) -> Vec<&MachineOffer> {
    let (mut offers, mut kinds) = (Vec::from_iter(offers), HashSet::new());
    offers.sort_by(|a, b| a.price_per_hour.total_cmp(&b.price_per_hour));
    // These decide whether a large model fits, and how long it takes to arrive, to within a factor of two.
    let rough = |offer: &MachineOffer| {
        let host_memory = offer.host_memory_bytes.map(|bytes| bytes as f64);
        [
            host_memory,
            offer.download_bytes_per_second.map(|rate| rate.min(predict::MAX_DOWNLOAD_BYTES_PER_SECOND)),
        ]
        .map(|figure| figure.map(|figure| figure.log2() as i32))
    };
    offers.retain(|&offer| {
        kinds.insert((
            offer.provider,
            &offer.gpu,
            offer.gpus,
            offer.memory_bytes >> 30,
            offer.bid.is_some(),
            rough(offer),
        ))
    });
    offers
}
