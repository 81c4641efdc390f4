//! Every rental of a cluster, as a state machine that decides which calls to make.
//!
//! Three rules keep a machine from being rented twice or left behind, whenever the coordinator dies:
//!
//! - A rental is stored before its machine is created, and that create is never repeated. If its outcome is unknown, the
//!   machine is looked for by its label.
//! - A job has at most one open rental, and a rental stays open until the provider confirms that its machine is gone.
//! - A listed machine with this cluster's label and no open rental is deleted. No other machine is ever touched.

mod answers;
mod requests;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use requests::{Outlook, Refusal};

use crate::review::{DELETE_SECONDS, Observed, reserve_seconds, review};
use crate::{Activity, Cause, Ending, MachineOffer, Provider, Rental, World};

/// The time between two lists of an account's machines, with open rentals and without.
const LIST_SECONDS: (f64, f64) = (3.0, 60.0);
/// A job that has not taken its new machine within this time is placed anew.
const MOVE_SECONDS: f64 = 5.0;
/// An ended rental is kept as long as its job, and at least this long.
const HISTORY_SECONDS: f64 = 30.0 * 86400.0;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Answer with [`Ledger::listed`].
    List(Provider),
    /// Create this rental's machine, and answer with [`Ledger::created`].
    Create(String),
    /// Answer with [`Ledger::deleted`].
    Delete {
        provider: Provider,
        machine: String,
    },
    /// Tell the agent that its machine is wanted, and paid for this long.
    Renew {
        name: String,
        seconds: f64,
    },
    /// Have the agent's trainers leave their job between two steps.
    Drain(String),
    /// Revoke the token with this hash.
    Revoke(String),
    /// Take the job off its other devices, if it would then start on this rental's.
    Move {
        job: String,
        name: String,
    },
    /// The job has nearly reached its `max_cost`.
    Pause(String),
    Log {
        job: String,
        text: String,
        is_warning: bool,
    },
}

/// Records to write, and actions that must wait for that write. The write also shows that no other coordinator has taken
/// over, so it is needed even without records.
#[derive(Debug, Default)]
pub struct Save {
    /// `None` deletes the record of that name.
    pub records: Vec<(String, Option<Rental>)>,
    pub actions: Vec<Action>,
}

#[derive(Clone, Debug, Default)]
struct Entry {
    rental: Rental,
    observed: Observed,
    has_moved: bool,
    /// When the next deletion may be tried. It is infinite while one is under way.
    next_delete_at: f64,
    /// When the provider last answered a deletion by not knowing the machine.
    not_found_at: Option<f64>,
    delete_error: Option<String>,
}

#[derive(Clone, Debug, Default)]
struct Listing {
    began_at: Option<f64>,
    is_under_way: bool,
    error: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Ledger {
    label_prefix: String,
    entries: BTreeMap<String, Entry>,
    listings: BTreeMap<Provider, Listing>,
    /// Offers that have vanished, and providers that have refused, each until it is tried again.
    gone_offers: Vec<(MachineOffer, f64)>,
    refusals: BTreeMap<Provider, (String, f64)>,
    unsaved: BTreeSet<String>,
    after_save: Vec<Action>,
    actions: Vec<Action>,
}

impl Ledger {
    /// `cluster` must tell this cluster from any other that uses the same accounts.
    pub fn new(cluster: &str, stored: impl IntoIterator<Item = Rental>) -> Self {
        let entry = |rental: Rental| (rental.name.clone(), Entry { rental, ..Default::default() });
        let (listings, gone_offers, refusals, unsaved, after_save, actions) = Default::default();
        let (label_prefix, entries) = (format!("coord-{cluster}-"), stored.into_iter().map(entry).collect());
        Self { label_prefix, entries, listings, gone_offers, refusals, unsaved, after_save, actions }
    }

    pub fn label(&self, name: &str) -> String {
        format!("{}{name}", self.label_prefix)
    }

    pub fn get(&self, name: &str) -> Option<&Rental> {
        self.entries.get(name).map(|entry| &entry.rental)
    }

    pub fn rentals(&self) -> impl Iterator<Item = &Rental> {
        self.entries.values().map(|entry| &entry.rental)
    }

    pub fn open_rentals(&self) -> impl Iterator<Item = &Rental> {
        self.rentals().filter(|rental| rental.is_open())
    }

    pub fn price_per_hour(&self) -> f64 {
        self.open_rentals().fold(0.0, |sum, rental| sum + rental.price_per_hour())
    }

    pub fn cost_of_job(&self, job: &str, now: f64) -> f64 {
        self.rentals().filter(|rental| rental.job == job).fold(0.0, |sum, rental| sum + rental.cost(now))
    }

    /// Why the last attempt to delete a rental's machine has failed.
    pub fn delete_error(&self, name: &str) -> Option<&str> {
        self.entries.get(name)?.delete_error.as_deref()
    }

    /// Why an account's machines could not be listed the last time.
    pub fn list_errors(&self) -> impl Iterator<Item = &str> {
        self.listings.values().filter_map(|listing| listing.error.as_deref())
    }

    /// Call this about once a second, and after each answer. Drains, revocations and pauses are repeated until they have had
    /// their effect.
    pub fn tick(&mut self, world: &World) -> Vec<Action> {
        let mut open = Vec::from_iter(self.open_rentals().cloned());
        open.sort_by(|a, b| a.requested_at.total_cmp(&b.requested_at));
        let mut price = 0.0;
        for rental in open {
            price += rental.ending.as_ref().map_or(rental.price_per_hour(), |_| 0.0);
            self.supervise(&rental, price > world.max_price_per_hour, world);
        }
        for &provider in &world.providers {
            let is_used = self.open_rentals().any(|rental| rental.offer.provider() == provider);
            let period = if is_used { LIST_SECONDS.0 } else { LIST_SECONDS.1 };
            let listing = self.listings.entry(provider).or_default();
            if !listing.is_under_way && listing.began_at.is_none_or(|at| (world.now - at).abs() >= period) {
                (listing.began_at, listing.is_under_way) = (Some(world.now), true);
                self.actions.push(Action::List(provider));
            }
        }
        let is_old = |_: &String, Entry { rental, .. }: &mut Entry| {
            rental.ended_at.is_some_and(|at| world.now - at > HISTORY_SECONDS)
                && !world.jobs.contains_key(&rental.job)
        };
        self.unsaved.extend(self.entries.extract_if(.., is_old).map(|(name, _)| name));
        self.gone_offers.retain(|&(_, until)| world.now < until);
        self.refusals.retain(|_, &mut (_, until)| world.now < until);
        std::mem::take(&mut self.actions)
    }

    /// The seconds until the rental's job reaches its `max_cost`.
    pub fn paid_seconds(&self, rental: &Rental, world: &World) -> f64 {
        world.jobs.get(&rental.job).map_or(0.0, |job| {
            let left = job.max_cost - job.own_cost - self.cost_of_job(&rental.job, world.now);
            3600.0 * left / (rental.price_per_hour() + job.own_price_per_hour)
        })
    }

    fn supervise(&mut self, before: &Rental, is_over_limit: bool, world: &World) {
        let (name, job, now) = (&before.name, &before.job, world.now);
        let (paid_seconds, agent) = (self.paid_seconds(before, world), world.agents.get(name));
        let activity = world.jobs.get(job).map_or(Activity::Ended, |job| job.activity);
        let Some(entry) = self.entries.get_mut(name) else { return };
        let Entry { rental, observed, .. } = entry;
        let mut log =
            |text, is_warning| self.actions.push(Action::Log { job: job.clone(), text, is_warning });
        observed.update(rental, world);
        if agent.is_some() && !std::mem::replace(&mut rental.has_joined, true) {
            log(format!("{name} has joined after {:.0} s", now - rental.requested_at), false);
        }
        let is_unpaid = paid_seconds <= DELETE_SECONDS;
        if rental.ending.is_none() {
            let unpaid = is_unpaid
                .then(|| Ending::new(Cause::Unneeded, "its job has reached its `max_cost`", now, 0.0));
            rental.ending = review(rental, observed, is_over_limit, world).or(unpaid);
            if let Some(ending) = &rental.ending {
                log(format!("deleting {name}, since {}", ending.reason), ending.cause() != Cause::Unneeded);
            }
        }
        if before.has_access(now)
            && activity.wants_devices()
            && paid_seconds <= reserve_seconds(rental.save_seconds)
        {
            self.actions.push(Action::Pause(job.clone()));
        }
        if let Some(ending) =
            rental.ending.as_mut().filter(|_| is_unpaid || agent.is_none_or(|agent| !agent.is_busy))
        {
            ending.delete_by = ending.delete_by.min(now);
        }
        if rental.has_access(now) {
            let seconds = paid_seconds - DELETE_SECONDS;
            self.actions.extend(agent.map(|_| Action::Renew { name: name.clone(), seconds }));
            let is_unused = observed.idle_since.is_some_and(|since| now - since >= MOVE_SECONDS);
            if rental.ending.is_some() {
                self.actions.push(Action::Drain(name.clone()));
            } else if is_unused
                && activity == Activity::Working
                && !std::mem::replace(&mut entry.has_moved, true)
            {
                self.actions.push(Action::Move { job: job.clone(), name: name.clone() });
            }
        } else {
            self.actions.push(Action::Revoke(rental.token_hash.clone()));
            let provider = rental.offer.provider();
            if !world.providers.contains(&provider) {
                let remedy = format!("start it with --rent-limit 0 and {}", provider.key_variable());
                entry.delete_error =
                    Some(format!("the coordinator has no key for {}; {remedy}", provider.title()));
            } else if !rental.machine.is_empty() && now >= entry.next_delete_at {
                entry.next_delete_at = f64::INFINITY;
                self.actions.push(Action::Delete { provider, machine: rental.machine.clone() });
            }
        }
        if rental != before {
            self.unsaved.insert(name.clone());
        }
    }

    /// Returns what has changed since the last call. If the write fails, give it to [`Self::save_failed`].
    pub fn take_unsaved(&mut self) -> Option<Save> {
        let names = std::mem::take(&mut self.unsaved);
        let records = Vec::from_iter(names.into_iter().map(|name| (name.clone(), self.get(&name).cloned())));
        let actions = std::mem::take(&mut self.after_save);
        (!records.is_empty() || !actions.is_empty()).then_some(Save { records, actions })
    }

    pub fn save_failed(&mut self, save: Save) {
        self.unsaved.extend(save.records.into_iter().map(|(name, _)| name));
        for action in save.actions {
            if let Action::Create(name) = action {
                self.forget(&name);
            }
        }
    }

    /// Removes a rental whose machine was certainly never created.
    fn forget(&mut self, name: &str) -> Option<Rental> {
        let Entry { rental, .. } = self.entries.remove(name)?;
        self.unsaved.insert(name.into());
        self.actions.push(Action::Revoke(rental.token_hash.clone()));
        Some(rental)
    }

    fn log(&mut self, rental: &Rental, text: String, is_warning: bool) {
        self.actions.push(Action::Log { job: rental.job.clone(), text, is_warning });
    }
}
