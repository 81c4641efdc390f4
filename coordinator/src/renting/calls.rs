//! Makes the calls that the ledger asks for, and gives it their answers.

use std::collections::HashMap;
use std::sync::Arc;

use coord_proto::Token;
use coord_rent::{Launch, MAX_UNATTENDED_SECONDS, Provider, Rental};

use crate::cluster::Cluster;
use crate::unix_time;

/// The machines to create once their rentals are stored, by name. Only these hold the agents' secrets.
pub(super) type Launches = HashMap<String, Launch>;

/// The image's entry point must be `coord`.
pub(super) fn launch(
    cluster: &Cluster,
    rental: &Rental,
    token: &Token,
    [disk, cache]: [u32; 2],
    paid_seconds: f64,
) -> Launch {
    let (name, provider, unattended) =
        (&rental.name, rental.offer.provider().name(), paid_seconds.min(MAX_UNATTENDED_SECONDS));
    let line = format!(
        "agent --name {name} --rented {provider} --delete-after {unattended:.0}s --max-cache {cache}GB"
    );
    Launch {
        offer: rental.offer.clone(),
        label: cluster.rentals.ledger().label(name),
        image: cluster.rentals.options.image.clone(),
        disk_gigabytes: disk,
        arguments: line.split(' ').map(Into::into).collect(),
        environment: [("COORD_TOKEN".into(), token.reveal())].into(),
    }
}

pub(super) async fn create(cluster: Arc<Cluster>, name: String, launch: Launch) {
    let Some(account) = cluster.rentals.account(launch.offer.provider()) else { return };
    let outcome = account.create(launch).await;
    cluster.rentals.ledger().created(&name, outcome, unix_time().as_secs_f64());
}

pub(super) async fn list(cluster: Arc<Cluster>, provider: Provider) {
    let Some(account) = cluster.rentals.account(provider) else { return };
    let (outcome, mut ledger) = (account.list().await, cluster.rentals.ledger());
    if let Some(error) =
        outcome.as_ref().err().filter(|error| ledger.list_errors().all(|old| old != error.to_string()))
    {
        tracing::warn!("the rented machines cannot be listed: {error}");
    }
    ledger.listed(provider, outcome, unix_time().as_secs_f64());
}

pub(super) async fn delete(cluster: Arc<Cluster>, provider: Provider, machine: String) {
    let Some(account) = cluster.rentals.account(provider) else { return };
    let (outcome, shown) = (account.delete(&machine).await, coord_proto::printable(&machine));
    match &outcome {
        Ok(()) => tracing::info!("deleted machine {shown} on {}", provider.title()),
        Err(error) => tracing::info!("machine {shown} was not deleted: {error}"),
    }
    cluster.rentals.ledger().deleted(provider, &machine, outcome, unix_time().as_secs_f64());
}
