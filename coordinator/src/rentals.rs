//! The cluster's rentals, who may add to them, and the offers that the providers last made.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use coord_proto::worker::Hello;
use coord_proto::{Fingerprint, v1};
use coord_rent::{Account, CallError, Ledger, MachineOffer, Provider, Rental, Search};
use tonic::Status;

use crate::access::{Caller, Role, Secrets};
use crate::store::{Store, key};
use crate::{lock, unix_time};

/// Offers are asked for no more often than this, however many jobs and pages want them.
const OFFERS_LIFETIME: Duration = Duration::from_secs(20);
/// The bytes of the authority's fingerprint that name the cluster in its machines' labels.
const CLUSTER_ID_BYTES: usize = 6;

/// The default rents nothing.
#[derive(Clone, Default)]
pub struct RentOptions {
    pub accounts: Vec<Account>,
    /// For all rentals together.
    pub max_price_per_hour: f64,
    pub image: String,
    /// The names of the user tokens that may rent. Admins always may.
    pub users: Vec<String>,
    pub start_seconds: f64,
    pub uplink_bytes_per_second: f64,
}

struct Answer {
    question: (Provider, Search),
    at: Instant,
    offers: Result<Vec<MachineOffer>, CallError>,
}

pub struct Rentals {
    pub options: RentOptions,
    pub authority: Fingerprint,
    ledger: Mutex<Ledger>,
    answers: tokio::sync::Mutex<Vec<Answer>>,
}

impl Rentals {
    pub async fn load(options: RentOptions, store: &Store, authority: Fingerprint) -> Result<Self> {
        let stored = store.scan::<Rental>(key::RENTALS, key::RENTALS).await?;
        let ledger = Ledger::new(
            &hex::encode(&authority.0[..CLUSTER_ID_BYTES]),
            stored.into_iter().map(|(_, rental)| rental),
        );
        Ok(Self { options, authority, ledger: ledger.into(), answers: Default::default() })
    }

    pub fn restore_tokens(&self, secrets: &Secrets) -> Result<()> {
        let now = unix_time().as_secs_f64();
        for rental in self.ledger().rentals().filter(|rental| rental.has_access(now)) {
            secrets.admit_rental(rental.token_hash.parse()?, &rental.name);
        }
        Ok(())
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub fn account(&self, provider: Provider) -> Option<&Account> {
        self.options.accounts.iter().find(|account| account.provider() == provider)
    }

    pub fn is_on(&self) -> bool {
        !self.options.accounts.is_empty() && self.options.max_price_per_hour > 0.0
    }

    pub fn may_spend(&self, name: &str, role: Role) -> bool {
        role == Role::Admin || self.options.users.iter().any(|user| user == name)
    }

    /// Why someone may not rent.
    pub fn obstacle(&self, name: &str, role: Role) -> Option<String> {
        if !self.is_on() && !self.options.accounts.is_empty() {
            Some("this coordinator's --rent-limit is 0; start it with a higher one".into())
        } else if !self.is_on() {
            Some("this coordinator does not rent; start it with --rent-limit, --rent-image, and VAST_API_KEY or RUNPOD_API_KEY".into())
        } else if !self.may_spend(name, role) {
            Some(format!("{name} may not rent; an admin can add that name to the coordinator's --rent-users"))
        } else {
            None
        }
    }

    pub async fn offers(&self, account: &Account, search: Search) -> Result<Vec<MachineOffer>, CallError> {
        let (question, mut answers) = ((account.provider(), search), self.answers.lock().await);
        answers.retain(|answer| answer.at.elapsed() < OFFERS_LIFETIME);
        if let Some(answer) = answers.iter().find(|answer| answer.question == question) {
            return answer.offers.clone();
        }
        let offers = account.offers(search).await;
        answers.push(Answer { question, at: Instant::now(), offers: offers.clone() });
        offers
    }

    /// Returns the job that an agent was rented for, if any. A rental's token and its name work only together. Its host is
    /// not trusted, so the agent cannot claim a site or a price.
    pub fn admit(&self, hello: &mut Hello, caller: &Caller) -> Result<Option<String>, Status> {
        let (ledger, hash) = (self.ledger(), caller.hash.to_string());
        match ledger.rentals().find(|rental| rental.token_hash == hash) {
            Some(rental) if rental.name == hello.name => {
                hello.site.clear();
                let price = rental.price_per_hour() / f64::from(rental.offer.gpus);
                hello.devices.iter_mut().for_each(|device| device.price_per_hour = price);
                Ok(Some(rental.job.clone()))
            }
            Some(rental) => Err(Status::permission_denied(format!(
                "this token works only for the rented machine {}",
                rental.name
            ))),
            None if ledger.get(&hello.name).is_some() => Err(Status::permission_denied(format!(
                "{} is a rented machine's name; choose another --name",
                hello.name
            ))),
            None => Ok(None),
        }
    }

    pub fn describe(&self, name: &str) -> Option<v1::Rental> {
        let ledger = self.ledger();
        ledger.get(name).map(|rental| describe(&ledger, rental))
    }

    pub fn list(&self, caller: &Caller, with_ended: bool) -> v1::ListRentalsResponse {
        let ledger = self.ledger();
        let mut listed = Vec::from_iter(ledger.rentals().filter(|rental| with_ended || rental.is_open()));
        listed.sort_by(|a, b| a.requested_at.total_cmp(&b.requested_at));
        v1::ListRentalsResponse {
            rentals: listed.into_iter().map(|rental| describe(&ledger, rental)).collect(),
            price_per_hour: ledger.price_per_hour(),
            limit_per_hour: self.options.max_price_per_hour,
            obstacle: self.obstacle(&caller.name, caller.role).unwrap_or_default(),
            warnings: ledger.list_errors().map(Into::into).collect(),
        }
    }
}

fn describe(ledger: &Ledger, rental: &Rental) -> v1::Rental {
    let now = unix_time().as_secs_f64();
    let reasons =
        [rental.ending.as_ref().map(|ending| ending.reason.as_str()), ledger.delete_error(&rental.name)];
    v1::Rental {
        name: rental.name.clone(),
        job: rental.job.clone(),
        owner: rental.owner.clone(),
        offer: Some(describe_offer(&rental.offer)),
        machine: rental.machine.clone(),
        state: rental.state().into(),
        reason: Vec::from_iter(reasons.into_iter().flatten()).join("; "),
        requested_at: rental.requested_at as u64,
        seconds: rental.ended_at.unwrap_or(now) - rental.requested_at,
        cost: rental.cost(now),
    }
}

pub fn describe_offer(offer: &MachineOffer) -> v1::RentOffer {
    v1::RentOffer {
        provider: offer.provider().name().into(),
        description: offer.describe(),
        gpu: offer.gpu.clone(),
        gpus: offer.gpus,
        memory_bytes: offer.memory_bytes,
        price_per_hour: offer.price_per_hour,
        spot: offer.bid.is_some(),
    }
}
