//! Opens a rental for a job, and ends one for a user.

use super::{Action, Entry, Ledger};
use crate::review::reserve_seconds;
use crate::{Cause, Ending, MachineOffer, Provider, Rental, World};

const MAX_REPLACEMENTS: usize = 3;
/// A job that was outbid this often gets no further spot machine.
const MAX_OUTBIDS: usize = 2;

/// Whether a job may get a machine.
#[derive(Clone, Debug, PartialEq)]
pub enum Outlook {
    MayRent,
    HasRental,
    /// It gets none until it is resumed, for this reason.
    Stopped(String),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the job may not rent now")]
    Unwanted,
    #[error("other rentals use up the coordinator's --rent-limit")]
    OverLimit,
    #[error("too little is left of its `max_cost`")]
    OverBudget,
}

impl Ledger {
    fn endings<'a>(&'a self, job: &'a str, since: f64, cause: Cause) -> Vec<(&'a Rental, &'a Ending)> {
        let all = self.rentals().filter_map(|rental| Some((rental, rental.ending.as_ref()?)));
        let mut endings = Vec::from_iter(all.filter(|(rental, ending)| {
            rental.job == job && ending.cause() == cause && ending.decided_at >= since
        }));
        endings.sort_by(|a, b| a.1.decided_at.total_cmp(&b.1.decided_at));
        endings
    }

    pub fn outlook(&self, job: &str, since: f64) -> Outlook {
        let failures = self.endings(job, since, Cause::Failed);
        if self.open_rentals().any(|rental| rental.job == job) {
            Outlook::HasRental
        } else if let Some((rental, _)) = self.endings(job, since, Cause::Requested).pop() {
            Outlook::Stopped(format!("its rental {} was ended on request", rental.name))
        } else if let Some((_, last)) = failures.last().filter(|_| failures.len() > MAX_REPLACEMENTS) {
            Outlook::Stopped(format!(
                "{} rented machines have failed, the last since {}",
                failures.len(),
                last.reason
            ))
        } else {
            Outlook::MayRent
        }
    }

    /// Removes the offers that have vanished, and those that have gone badly for this job.
    pub fn retain_promising(&self, offers: &mut Vec<MachineOffer>, job: &str, since: f64) {
        let [failed, outbid] = [Cause::Failed, Cause::Outbid].map(|cause| self.endings(job, since, cause));
        offers.retain(|offer| {
            let is_on_its_host = |(rental, _): &(&Rental, _)| {
                !offer.host.is_empty()
                    && (rental.offer.provider, &rental.offer.host) == (offer.provider, &offer.host)
            };
            let would_be_outbid = outbid.len() >= MAX_OUTBIDS || outbid.iter().any(is_on_its_host);
            !(self.gone_offers.iter().any(|(gone, _)| gone.has_stock_of(offer))
                || failed.iter().any(is_on_its_host)
                || offer.bid.is_some() && would_be_outbid)
        });
    }

    /// Why a provider has lately refused to create a machine.
    pub fn refusal(&self, provider: Provider) -> Option<&str> {
        self.refusals.get(&provider).map(|(message, _)| message.as_str())
    }

    /// Records the intent to rent. The machine is created once that is saved. The choice was made a while ago, so all
    /// that limits spending is checked again.
    pub fn request(&mut self, rental: Rental, world: &World) -> Result<(), Refusal> {
        let rental = Rental { requested_at: world.now, priced_at: world.now, seen_at: world.now, ..rental };
        let job = world.jobs.get(&rental.job).filter(|job| job.may_spend && job.activity.wants_devices());
        let download_seconds = 3600.0 * rental.earlier_cost / rental.price_per_hour();
        if job.is_none_or(|job| self.outlook(&rental.job, job.since) != Outlook::MayRent)
            || self.entries.contains_key(&rental.name)
        {
            return Err(Refusal::Unwanted);
        } else if self.price_per_hour() + rental.price_per_hour() > world.max_price_per_hour {
            return Err(Refusal::OverLimit);
        } else if self.paid_seconds(&rental, world) - download_seconds
            <= world.start_seconds + reserve_seconds(rental.save_seconds)
        {
            return Err(Refusal::OverBudget);
        }
        self.unsaved.insert(rental.name.clone());
        self.after_save.push(Action::Create(rental.name.clone()));
        self.entries.insert(rental.name.clone(), Entry { rental, ..Default::default() });
        Ok(())
    }

    /// Ends a rental for a user. Unless `is_urgent`, its job may save a checkpoint first.
    pub fn end(&mut self, name: &str, user: &str, is_urgent: bool, now: f64) {
        let Some(Entry { rental, .. }) = self.entries.get_mut(name).filter(|entry| entry.rental.is_open())
        else {
            return;
        };
        let delay = if is_urgent { 0.0 } else { rental.save_seconds };
        let mut ending = Ending::new(Cause::Requested, format!("{user} has ended it"), now, delay);
        ending.delete_by =
            rental.ending.as_ref().map_or(ending.delete_by, |old| old.delete_by.min(ending.delete_by));
        let (text, job) = (format!("deleting {name}, since {}", ending.reason), rental.job.clone());
        rental.ending = Some(ending);
        self.unsaved.insert(name.into());
        self.actions.push(Action::Log { job, text, is_warning: false });
    }
}
