//! `coord rentals`, the options with which a coordinator rents, and showing the offers for a job.

use anyhow::anyhow;
use coord_coordinator::{RentOptions, json};
use coord_proto::v1::{EndRentalRequest, ListJobsRequest, ListRentalsRequest, RentChoice, RentPlan, Rental};
use coord_rent::Account;

use crate::arguments::{self, Access, Rentals, RentalsCommand};
use crate::failure::{Failure, Outcome};
use crate::terminal::{
    duration, print, print_json, print_status, print_table, print_warnings, sanitize, size, speed,
};

/// A table has this many of the cheapest choices, and then only those that are faster than all before them.
const CHEAPEST_SHOWN: usize = 5;

impl arguments::RentOptions {
    /// Takes the providers' keys from the environment.
    pub fn with_accounts(self) -> Outcome<RentOptions> {
        let Some(max_price_per_hour) = self.rent_limit else { return Ok(RentOptions::default()) };
        let accounts = Account::from_environment().map_err(Failure::bad_input)?;
        if accounts.is_empty() {
            return Err(Failure::bad_input(anyhow!(
                "--rent-limit needs an API key in VAST_API_KEY or RUNPOD_API_KEY"
            )));
        } else if self.rent_image.is_none() && max_price_per_hour > 0.0 {
            return Err(Failure::bad_input(anyhow!(
                "--rent-limit needs --rent-image, such as REGISTRY/coord/agent-cuda:{}",
                env!("CARGO_PKG_VERSION")
            )));
        }
        Ok(RentOptions {
            accounts,
            max_price_per_hour,
            image: self.rent_image.unwrap_or_default(),
            users: self.rent_users.iter().map(|name| name.trim().to_owned()).collect(),
            start_seconds: self.rent_start.as_secs_f64(),
            uplink_bytes_per_second: self.rent_uplink * 1e6 / 8.0,
        })
    }
}

pub async fn rentals(Rentals { command, all, listing }: Rentals) -> Outcome {
    if let Some(RentalsCommand::End { names, all, now, access }) = command {
        return end(names, all, now, access).await;
    }
    let list = listing
        .access
        .connect()
        .await?
        .rentals()
        .list_rentals(ListRentalsRequest { all })
        .await?
        .into_inner();
    if listing.json {
        print_json(&json::rentals(&list));
        return Ok(());
    }
    let row = |Rental { name, job, owner, offer, machine, state, reason, seconds, cost, .. }| {
        let offer = offer.unwrap_or_default();
        let [price, cost] = [offer.price_per_hour, cost].map(dollars);
        [name, job, owner, offer.description, machine, state, price, duration(seconds), cost, reason]
    };
    let total = list.rentals.iter().fold(0.0, |sum, rental| sum + rental.cost);
    print_table(
        ["RENTAL", "JOB", "OWNER", "MACHINE", "ID", "STATE", "AN HOUR", "TIME", "COST", ""],
        list.rentals.into_iter().map(row),
    );
    let [total, price, limit] = [total, list.price_per_hour, list.limit_per_hour].map(dollars);
    print_status(format_args!(
        "these have cost about {total}; {price} an hour is being spent, of at most {limit}"
    ));
    print_warnings(&list.warnings);
    Ok(())
}

async fn end(mut names: Vec<String>, all: bool, now: bool, access: Access) -> Outcome {
    let connection = access.connect().await?;
    if all {
        let caller = connection.jobs().list_jobs(ListJobsRequest {}).await?.into_inner();
        let open =
            connection.rentals().list_rentals(ListRentalsRequest { all: false }).await?.into_inner().rentals;
        let is_own = |rental: &Rental| caller.caller_role == "admin" || rental.owner == caller.caller_name;
        names = open.into_iter().filter(is_own).map(|rental| rental.name).collect();
        if names.is_empty() {
            print_status("you have no rented machine");
        }
    }
    // All are ended at once, so that one that is slow or fails does not keep the others billing.
    let calls = names.into_iter().map(|rental| {
        let mut rentals = connection.rentals();
        tokio::spawn(async move { rentals.end_rental(EndRentalRequest { rental, now }).await })
    });
    let mut failure = None;
    for call in Vec::from_iter(calls) {
        match call.await?.map(tonic::Response::into_inner) {
            Ok(ended) => print_status(sanitize(format!(
                "{} is deleted; it has cost about {}",
                ended.name,
                dollars(ended.cost)
            ))),
            Err(status) => drop(failure.replace(Failure::from(status)).map(|earlier| earlier.report())),
        }
    }
    failure.map_or(Ok(()), Err)
}

fn dollars(amount: f64) -> String {
    format!("${amount:.2}")
}

pub fn show_offers(plan: RentPlan) {
    let (count, mut fastest) = (plan.choices.len(), f64::INFINITY);
    let is_shown = |(position, choice): &(usize, RentChoice)| {
        let is_faster = choice.total_seconds < fastest;
        fastest = fastest.min(choice.total_seconds);
        is_faster || choice.chosen || *position < CHEAPEST_SHOWN
    };
    let shown =
        Vec::from_iter(plan.choices.into_iter().enumerate().filter(is_shown).map(|(_, choice)| choice));
    let row = |choice: &RentChoice| {
        let [machine, memory, price, start] = match &choice.offer {
            Some(offer) => [
                offer.description.clone(),
                size(offer.memory_bytes),
                dollars(offer.price_per_hour),
                duration(choice.start_seconds),
            ],
            None => ["none", "-", "-", "-"].map(String::from),
        };
        let own = if choice.own_devices.is_empty() { "-".into() } else { choice.own_devices.join(", ") };
        let verdict = if choice.chosen { "chosen".into() } else { choice.left_out.clone() };
        [
            machine,
            memory,
            price,
            own,
            start,
            speed(choice.seconds_per_step),
            duration(choice.total_seconds),
            dollars(choice.cost),
            verdict,
        ]
    };
    if !shown.is_empty() {
        print_table(
            ["RENT", "MEMORY", "AN HOUR", "OWN DEVICES", "START", "SPEED", "FINISH IN", "COST", ""],
            shown.iter().map(row),
        );
        if shown.len() < count {
            print(format_args!("{} more are dearer and no faster; --json lists them.", count - shown.len()));
        }
        print("");
    }
    print_warnings(&plan.warnings);
    print(format_args!("{} {}", if plan.refused { "It cannot rent:" } else { "The choice:" }, plan.reason));
}
