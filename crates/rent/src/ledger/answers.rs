//! Takes the providers' answers into the ledger.

use super::{Action, Entry, Ledger};
use crate::client::MAX_CALL_SECONDS;
use crate::{CallError, Cause, Ending, MAX_UNATTENDED_SECONDS, Machine, Provider};

/// A new machine is assumed to be in the provider's list after this long.
pub(super) const LIST_LAG_SECONDS: f64 = 60.0;
const DELETE_RETRY_SECONDS: f64 = 4.0;
/// How long a vanished offer, and a provider that has refused or is busy, are left alone.
const GONE_SECONDS: f64 = 300.0;
const REFUSED_SECONDS: f64 = 120.0;
const BUSY_SECONDS: f64 = 20.0;
/// An offer whose machine turns out dearer than this is not taken again for a while.
const PRICE_TOLERANCE: f64 = 1.02;
/// A rental's `seen_at` is saved no more often than this.
const SEEN_SECONDS: f64 = 60.0;

impl Ledger {
    pub fn created(&mut self, name: &str, outcome: Result<String, CallError>, now: f64) {
        // A list may have shown the machine already.
        let Some(Entry { rental, .. }) =
            self.entries.get_mut(name).filter(|entry| entry.rental.machine.is_empty())
        else {
            return;
        };
        let error = match outcome {
            // If the rental has been closed, the next list shows its machine as a stray.
            Ok(_) if !rental.is_open() => return,
            Ok(machine) => {
                (rental.machine, rental.seen_at) = (machine, now);
                self.unsaved.insert(name.into());
                return;
            }
            Err(CallError::Uncertain(message)) => {
                let rental = rental.clone();
                let text = format!(
                    "{name} may have been created, so it is looked for before anything else is rented: {message}"
                );
                return self.log(&rental, text, true);
            }
            Err(error) => error,
        };
        let Some(rental) = self.forget(name) else { return };
        self.log(&rental, format!("{name} was not created: {error}"), !matches!(error, CallError::Gone(_)));
        let seconds = match &error {
            CallError::Gone(_) => return self.gone_offers.push((rental.offer, now + GONE_SECONDS)),
            CallError::Busy(_, wait) => {
                wait.map_or(BUSY_SECONDS, |wait| wait.as_secs_f64().min(REFUSED_SECONDS))
            }
            _ => REFUSED_SECONDS,
        };
        self.refusals.insert(rental.offer.provider(), (error.to_string(), now + seconds));
    }

    pub fn deleted(&mut self, provider: Provider, machine: &str, outcome: Result<(), CallError>, now: f64) {
        let is_its = |Entry { rental, .. }: &&mut Entry| {
            rental.is_open() && rental.offer.provider() == provider && rental.machine == machine
        };
        let Some(entry) = self.entries.values_mut().find(is_its) else { return };
        let rental = entry.rental.clone();
        entry.next_delete_at = now + DELETE_RETRY_SECONDS;
        match outcome {
            Ok(()) => self.close(&rental.name, now),
            // A wrong URL gives that answer too, so a list has to confirm it.
            Err(CallError::Gone(_)) => entry.not_found_at = entry.not_found_at.or(Some(now)),
            Err(error) => {
                if entry.delete_error.replace(error.to_string()).is_none() {
                    self.log(
                        &rental,
                        format!("{} is not deleted yet, and is tried again: {error}", rental.name),
                        true,
                    );
                }
            }
        }
    }

    pub fn listed(&mut self, provider: Provider, outcome: Result<Vec<Machine>, CallError>, now: f64) {
        let listing = self.listings.entry(provider).or_default();
        (listing.is_under_way, listing.error) = (false, outcome.as_ref().err().map(ToString::to_string));
        let (Ok(mut machines), Some(began_at)) = (outcome, listing.began_at) else { return };
        machines.retain(|machine| {
            machine.label.starts_with(&self.label_prefix) || self.has_machine(provider, machine)
        });
        let names = self.open_rentals().filter(|rental| rental.offer.provider() == provider);
        for (name, id) in Vec::from_iter(names.map(|rental| (rental.name.clone(), rental.machine.clone()))) {
            // A user may have changed the label, so the id comes first.
            let label = self.label(&name);
            let is_its =
                |machine: &Machine| if id.is_empty() { machine.label == label } else { machine.id == id };
            match machines.iter().position(is_its) {
                Some(position) => self.note_listed(&name, machines.remove(position), now),
                None => self.note_unlisted(&name, began_at, now),
            }
        }
        // A coordinator that has been replaced would take the new one's machines for strays. Its write fails.
        self.after_save
            .extend(machines.into_iter().map(|stray| Action::Delete { provider, machine: stray.id }));
    }

    fn has_machine(&self, provider: Provider, machine: &Machine) -> bool {
        self.open_rentals().any(|rental| rental.offer.provider() == provider && rental.machine == machine.id)
    }

    fn note_listed(&mut self, name: &str, machine: Machine, now: f64) {
        let Some(Entry { rental, observed, not_found_at, .. }) = self.entries.get_mut(name) else { return };
        let before = rental.clone();
        (rental.machine, observed.stopped_as, observed.is_missing, *not_found_at) =
            (machine.id, machine.stopped_as, false, None);
        rental.was_listed = true;
        if now - rental.seen_at >= SEEN_SECONDS {
            rental.seen_at = now;
        }
        // A lower price is not taken, since RunPod's leaves out the disk, and a stopped machine's is zero.
        if let Some(price) = machine.price_per_hour.filter(|&price| price > rental.offer.price_per_hour) {
            (rental.earlier_cost, rental.priced_at) = (rental.cost(now), now);
            rental.offer.price_per_hour = price;
        }
        let (is_changed, price, offered) =
            (*rental != before, rental.offer.price_per_hour, before.offer.price_per_hour);
        if is_changed {
            self.unsaved.insert(name.into());
        }
        if price > PRICE_TOLERANCE * offered {
            self.log(
                &before,
                format!("{name} costs ${price:.3} an hour, and was offered for ${offered:.3}"),
                true,
            );
            self.gone_offers.push((before.offer, now + GONE_SECONDS));
        }
    }

    fn note_unlisted(&mut self, name: &str, began_at: f64, now: f64) {
        let Some(Entry { rental, observed, not_found_at, .. }) = self.entries.get_mut(name) else { return };
        let is_settled = began_at >= rental.requested_at + MAX_CALL_SECONDS + LIST_LAG_SECONDS;
        if rental.machine.is_empty() {
            if is_settled {
                rental.ending.get_or_insert(Ending::new(Cause::Failed, "it was never created", now, 0.0));
                self.close(name, now);
            }
        } else if is_settled || rental.has_joined || rental.was_listed {
            observed.is_missing = true;
            if not_found_at.is_some_and(|at| at <= began_at) {
                // Its agent has probably deleted it, perhaps long ago if no coordinator was running.
                let latest = rental.seen_at + SEEN_SECONDS + 2.0 * MAX_UNATTENDED_SECONDS;
                self.close(name, now.min(latest));
            }
        }
    }

    fn close(&mut self, name: &str, at: f64) {
        let Some(entry) = self.entries.get_mut(name) else { return };
        (entry.rental.ended_at, entry.delete_error) = (Some(at), None);
        let rental = entry.rental.clone();
        self.unsaved.insert(name.into());
        self.actions.push(Action::Revoke(rental.token_hash.clone()));
        let text = match rental.machine.is_empty() {
            true => format!("{name} was never created"),
            false => format!("{name} is deleted; it has cost about ${:.2}", rental.cost(at)),
        };
        self.log(&rental, text, false);
    }
}
